// A broker, a controller and members, each in a separate process.
import { fileURLToPath } from "node:url";
import { connect } from "leasehold";
import type { PoolConfig } from "leasehold";
import { onTestFinished } from "vitest";
import { startTestBroker } from "../../support/broker.ts";
import { startNode, startServe } from "../../support/processes.ts";
import { createTempDir } from "../../support/temp-dir.ts";

const MEMBER = fileURLToPath(new URL("./paging-member.js", import.meta.url));

export async function startProcesses(config: PoolConfig = {}) {
  const { env, connection } = await startTestBroker();
  const dataDir = createTempDir();
  const startController = () => startServe(env, dataDir);
  const controller = await startController();
  const client = await connect(connection);
  onTestFinished(() => client.close());
  const pool = client.pool("etl");
  await pool.configure(config);
  async function startMember() {
    const member = startNode([MEMBER], { env });
    await member.waitForLine(/^ready$/);
    return member;
  }
  return { env, dataDir, pool, controller, startController, startMember };
}
