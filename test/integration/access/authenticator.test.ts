import { fileURLToPath } from "node:url";
import { expect, test } from "vitest";
import { listLossEvents } from "../../support/cluster.ts";
import { startNode } from "../../support/processes.ts";
import { startSecuredPool } from "./secured-broker.ts";

const MEMBER_SCRIPT = fileURLToPath(new URL("authenticated-member.js", import.meta.url));

test.for(["synchronous", "asynchronous"])(
  "a member whose authenticator is %s keeps its first lease while work blocks the event loop",
  async (kind) => {
    const { pool, getConnection } = await startSecuredPool("--process", "etl");
    await pool.configure({ heartbeatMs: 200, memberTimeoutMs: 2_000, maxLostLeases: 1 });
    const ref = await pool.submit({ tenantId: "acme", pipeline: "block", input: { blockMs: 2_500 } });
    const { servers, nkeySeed } = getConnection("process", "etl");

    startNode([MEMBER_SCRIPT, kind], { env: { LEASEHOLD_NATS_URL: servers, SEED: nkeySeed } });

    expect(await pool.result(ref)).toMatchObject({ status: "completed", attempts: 1 });
    expect(await listLossEvents(pool)).toEqual([]);
  },
);
