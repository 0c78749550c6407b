// A poller commits its rows with its cursor. After a restore the cursor must not be ahead of the rows.
import { copyFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { connect } from "leasehold";
import type { ContainerLease } from "leasehold/member";
import { startWorker } from "leasehold/member";
import { expect, onTestFinished, test } from "vitest";
import { startTestBroker } from "../../support/broker.ts";
import { createContainerRef, FAST_HEARTBEATS, readInstanceState } from "../../support/containers.ts";
import { runCli, startServe } from "../../support/processes.ts";
import { readAllEvents } from "../../support/rig.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { keepLedgerInFile } from "../../support/test-ledger.ts";

async function startPollerRig() {
  keepLedgerInFile();
  const [{ env, connection }, dataDir, backup] = [
    await startTestBroker(),
    createTempDir(),
    join(createTempDir(), "backup.db"),
  ];
  let controller = await startServe(env, dataDir);
  const client = await connect(connection);
  onTestFinished(() => client.close());
  const pool = client.pool("etl");
  await pool.configure(FAST_HEARTBEATS);
  await pool.ensureContainer(createContainerRef("poller"));
  const startCursors: number[] = [];
  let rowCount = 0;

  async function run({ state, commit, signal }: ContainerLease) {
    let cursor = Number(await state.get("cursor"));
    startCursors.push(cursor);
    while (!signal.aborted) {
      if (cursor === rowCount) await sleep(10);
      else
        await commit({
          submit: [{ pipeline: "load", executionId: `row-${++cursor}` }],
          state: { cursor: String(cursor) },
        });
    }
  }
  return {
    pool,
    startCursors,
    async startPoller() {
      const worker = await startWorker({ ...connection, pool: "etl", run, closeGraceMs: 200 });
      onTestFinished(() => worker.close());
      return worker;
    },
    async pollUntilRow(row: number) {
      rowCount = row;
      await expect.poll(() => readInstanceState({ pool }, "poller").catch(() => {})).toEqual({ cursor: String(row) });
    },
    listRows: async () => (await pool.executions()).entries.map(({ executionId }) => Number(executionId.slice(4))),
    runLedgerCommand: async (command: string) =>
      expect((await runCli(["ledger", command, backup, "--data", dataDir])).code).toBe(0),
    async replaceManually(hasBackup: boolean) {
      await controller.kill();
      for (const name of ["ledger.db", "ledger.db-wal", "ledger.db-shm", "projections"])
        rmSync(join(dataDir, name), { recursive: true });
      if (hasBackup) copyFileSync(backup, join(dataDir, "ledger.db"));
      return (controller = await startServe(env, dataDir));
    },
  };
}

test.each(["by the command", "manually"])(
  "after a restore %s, a poller restarts from the restored cursor",
  async (method) => {
    const rig = await startPollerRig();
    await rig.startPoller();
    await rig.pollUntilRow(2);
    await rig.runLedgerCommand("backup");
    await rig.pollUntilRow(5);
    await (method === "manually" ? rig.replaceManually(true) : rig.runLedgerCommand("restore"));
    await rig.pollUntilRow(6);
    expect([rig.startCursors, await rig.listRows()]).toEqual([
      [0, 2],
      [1, 2, 3, 4, 5, 6],
    ]);
  },
);

test("a poller restarts if the lost rows were those of its previous owner", async () => {
  const rig = await startPollerRig();
  const previousOwner = await rig.startPoller();
  await rig.pollUntilRow(1);
  await rig.runLedgerCommand("backup");
  await rig.pollUntilRow(3);
  await previousOwner.drain();
  await rig.startPoller();
  await expect.poll(() => rig.startCursors).toEqual([0, 3]);
  await rig.replaceManually(true);
  await expect.poll(() => rig.startCursors).toEqual([0, 3, 1]);
  await expect.poll(rig.listRows).toEqual([1, 2, 3]);
});

test("a poller whose rows are all in the backup is not restarted", async () => {
  const rig = await startPollerRig();
  await rig.startPoller();
  await rig.pollUntilRow(2);
  await rig.runLedgerCommand("backup");
  await rig.pool.ensureContainer(createContainerRef("granted-later"));
  await expect.poll(() => rig.startCursors).toHaveLength(2);
  await rig.pool.removeContainer(createContainerRef("granted-later"));
  await expect.poll(() => rig.pool.containers()).toHaveLength(1);
  await rig.replaceManually(true);
  await rig.pollUntilRow(3);
  expect(await readAllEvents(rig.pool, { types: ["ContainerReclaimed"] })).toHaveLength(1);
  expect([rig.startCursors, await rig.listRows()]).toEqual([
    [0, 0],
    [1, 2, 3],
  ]);
});

test("after an empty ledger a poller continues, and the log and an event name what may be missing", async () => {
  const rig = await startPollerRig();
  await rig.startPoller();
  await rig.pollUntilRow(3);
  const controller = await rig.replaceManually(false);
  const { msg } = JSON.parse(await controller.waitForLine(/submits_missing/));
  expect(msg).toMatch(/container "poller" of tenant "acme".*may be missing: its 3 submissions up to execution "row-3"/);
  await rig.pollUntilRow(4);
  expect(await readAllEvents(rig.pool, { types: ["ContainerReclaimed"] })).toMatchObject([
    { data: { containerId: "poller", missingSubmits: { count: 3, lastExecutionId: "row-3" } } },
  ]);
  expect([rig.startCursors, await rig.listRows()]).toEqual([[0], [4]]);
});
