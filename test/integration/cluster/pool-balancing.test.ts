import { join } from "node:path";
import { expect, test } from "vitest";
import { listControllers } from "../../../src/sdk/client/list-controllers.ts";
import { createSystemRuntime } from "../../../src/platform/runtime.ts";
import { connectTransport } from "../../../src/platform/nats/nats.ts";
import { listElectedControllers, startCluster, startLoad, STORES } from "../../support/cluster.ts";
import { runCli, startServe } from "../../support/processes.ts";
import { createTempDir } from "../../support/temp-dir.ts";

test.each(STORES)("pools on %s are balanced across the running controllers without losing work", async (store) => {
  const cluster = await startCluster(store);
  const { addLeader, addController, client, connection } = cluster;
  const first = await addLeader();
  const pools = [cluster.pool, ...["b", "c", "d", "e", "f"].map((name) => client.pool(name))];
  await Promise.all(pools.map((pool) => pool.configure()));
  const countPoolsPerLeader = async () => {
    const leaders = await Promise.all(pools.map(async (pool) => (await listElectedControllers(pool)).at(-1)));
    return [...new Set(leaders)].map((id) => leaders.filter((leader) => leader === id).length);
  };
  const load = await startLoad(cluster);

  const [second] = await Promise.all([addController(), addController()]);
  await expect.poll(countPoolsPerLeader, { interval: 200 }).toEqual([2, 2, 2]);
  await first.kill();
  await expect.poll(countPoolsPerLeader, { interval: 200 }).toEqual([3, 3]);
  await second.kill("SIGTERM");
  await expect.poll(countPoolsPerLeader, { interval: 200 }).toEqual([6]);

  await load.finish();
  const transport = await connectTransport(connection);
  const reports = await listControllers(createSystemRuntime(transport)).finally(() => transport.close());
  expect(reports).toMatchObject([{ leads: 6, follows: 0, problem: null }]);
});

test("a controller on another ledger does not lead the pool, and reports the reason", async () => {
  const { addLeader, pool, connection } = await startCluster("SQLite");
  const first = await addLeader();
  const env = { LEASEHOLD_NATS_URL: connection.servers, LEASEHOLD_NATS_TOKEN: connection.token };
  const misconfigured = await startServe(
    { ...env, LEASEHOLD_LEDGER: join(createTempDir(), "ledger.db") },
    createTempDir(),
  );

  await misconfigured.waitForLine(/from another ledger/);
  const listResult = await runCli(["controllers"], { env });

  expect(listResult).toMatchObject({ code: 1, stdout: expect.stringContaining("from another ledger") });
  expect(await pool.submit({ tenantId: "acme", pipeline: "sync" })).toMatchObject({ duplicate: false });
  expect(await listElectedControllers(pool)).toEqual([first.controllerId]);
});
