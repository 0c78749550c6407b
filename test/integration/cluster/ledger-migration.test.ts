import { join } from "node:path";
import { expect, test } from "vitest";
import { listLossEvents, startCluster, startLoad } from "../../support/cluster.ts";
import { runCli, startServe } from "../../support/processes.ts";
import { readAllEvents } from "../../support/rig.ts";
import { SERVER_STORES } from "../../support/server-stores.ts";
import { createTempDir } from "../../support/temp-dir.ts";

test.for(SERVER_STORES)("a busy pool moves to %s and back, and the ledger commands agree", async ([, createUrl]) => {
  const cluster = await startCluster("SQLite");
  const { connection, dataDir, pool } = cluster;
  const [firstFile, url, lastFile] = [cluster.ledger, await createUrl(), join(createTempDir(), "ledger.db")];
  const createEnv = (ledger: string) => ({
    LEASEHOLD_NATS_URL: connection.servers,
    LEASEHOLD_NATS_TOKEN: connection.token,
    LEASEHOLD_LEDGER: ledger,
    LEASEHOLD_POOL: "etl",
  });
  const runOnLedger = async (ledger: string, command: string, input = "") => {
    const { code, stdout, stderr } = await runCli([...command.split(" "), "--data", dataDir], {
      env: createEnv(ledger),
      input,
    });
    expect(code, `${command}: ${stdout}${stderr}`).toBe(0);
    return stdout;
  };
  let controller = await cluster.addLeader();
  const moveLedger = async (target: string, source: string) => {
    await controller.kill("SIGTERM");
    await runOnLedger(target, "ledger import", await runOnLedger(source, "audit export"));
    controller = await startServe(createEnv(target), dataDir);
  };
  const load = await startLoad(cluster, { isPaced: true });
  await load.waitForProgress();
  const { cursor, position } = (await readAllEvents(pool, { types: ["LeaseReleased"] }))[0]!;

  await moveLedger(url, firstFile);
  await load.waitForProgress();
  await runOnLedger(url, "projections rebuild");
  await load.waitForProgress();
  await load.finish();
  await Promise.all(
    ["projections verify", "projections list", "audit verify"].map((command) => runOnLedger(url, command)),
  );
  await moveLedger(lastFile, url);

  for (const command of ["audit show --tenant a", `queue --at ${position}`]) {
    const [serverOutput, sqliteOutput] = await Promise.all(
      [url, lastFile].map((ledger) => runOnLedger(ledger, command)),
    );
    expect(serverOutput).toBe(sqliteOutput);
  }
  expect(await readAllEvents(pool, { after: cursor, types: ["LedgerImported"] })).toHaveLength(2);
  expect(await pool.result(await pool.submit({ tenantId: "e", pipeline: "count", instance: "i" }))).toMatchObject({
    output: 1,
  });
  expect(await listLossEvents(pool)).toEqual([]);
});
