// A restore while controllers and their subscribers are running.
import { copyFileSync, existsSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { jetstream } from "@nats-io/jetstream";
import { connect } from "leasehold";
import type { LeaseholdError, Pool } from "leasehold";
import { expect, onTestFinished, test } from "vitest";
import { backUpLedger } from "../../../src/audit/backup.ts";
import { restoreFile } from "../../../src/audit/restore-file.ts";
import { withLedger } from "../../../src/audit/source.ts";
import { loadTimeline } from "../../../src/storage/snapshots/lineage.ts";
import { parseCursor } from "../../../src/protocol/cursor.ts";
import { startTestBroker } from "../../support/broker.ts";
import { runCli, startServe } from "../../support/processes.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { keepLedgerInFile } from "../../support/test-ledger.ts";

const submit = (pool: Pool, executionId: string) => pool.submit({ tenantId: "acme", executionId, pipeline: "sync" });
const getLastCursor = async (pool: Pool) => (await readAllEvents(pool)).at(-1)!.cursor;
const getRejection = (pool: Pool, after: string) =>
  readAllEvents(pool, { after }).then(
    () => expect.unreachable(),
    (error: LeaseholdError) => error,
  );

async function createBackup(data: string) {
  const file = join(createTempDir(), "backup.db");
  await withLedger({ data }, (ledger) => backUpLedger(ledger, file));
  return file;
}

test("two running controllers serve the restored history, and each kind of subscriber resumes without a duplicate", async () => {
  keepLedgerInFile();
  const [broker, data, file] = [await startTestBroker(), createTempDir(), join(createTempDir(), "backup.db")];
  const token = "t".repeat(40);
  const env = { ...broker.env, LEASEHOLD_HTTP_TOKEN: token };
  const first = await startServe(env, data, "--relay", "--port", "0");
  const client = await connect(broker.connection);
  onTestFinished(() => client.close());
  const pool = client.pool("etl");
  await pool.configure();
  await startServe(env, data, "--relay");
  await submit(pool, "shared");
  expect((await runCli(["ledger", "backup", file, "--data", data])).code).toBe(0);
  const sharedCursor = await getLastCursor(pool);
  for (const id of ["lost-1", "lost-2", "lost-3"]) await submit(pool, id);
  const lostCursor = await getLastCursor(pool);

  const types = ["ExecutionQueued"] as const;
  const project = (checkpoint: string, afterRestore?: "resume") =>
    Array.fromAsync(
      pool.project({
        types,
        checkpoint,
        afterRestore,
        initial: (): string[] => [],
        evolve: (ids, event) => [...ids, event.data.executionId],
      }),
    );
  const [rebuilt, resumed] = [join(createTempDir(), "rebuilt"), join(createTempDir(), "resumed")];
  await Promise.all([project(rebuilt), project(resumed, "resume")]);
  const follower = readAllEvents(pool, { after: lostCursor, follow: true }).catch((error: unknown) => error);

  expect(await runCli(["ledger", "restore", file, "--data", data])).toMatchObject({
    code: 0,
    stdout: expect.stringContaining("discarded 3"),
  });
  await submit(pool, "new");
  const expected = { code: "ledger_replaced", resumeCursor: sharedCursor };
  expect(await follower).toMatchObject(expected);
  expect(await readAllEvents(pool, { after: sharedCursor, types })).toMatchObject([{ data: { executionId: "new" } }]);
  expect((await project(rebuilt)).at(-1)!.state).toEqual(["shared", "new"]);
  expect((await project(resumed, "resume")).at(-1)!.state).toEqual(["shared", "lost-1", "lost-2", "lost-3", "new"]);

  const cliResult = await runCli(["events", "--pool", "etl", "--after", lostCursor], { env });
  expect(cliResult).toMatchObject({ code: 1, stderr: expect.stringContaining(`resume after ${sharedCursor}`) });
  const [url] = /http:\/\/[\d.]+:\d+/.exec(await first.waitForLine(/http:\/\/[\d.]+:\d+/))!;
  const headers = { authorization: `Bearer ${token}` };
  const response = await fetch(`${url}/v1/pools/etl/events?after=${lostCursor}`, { headers });
  expect([response.status, await response.json()]).toMatchObject([410, { error: expected }]);

  const restoredEvents = await readAllEvents(pool, { after: sharedCursor });
  const { nats } = await connectPlainClient(broker.connection);
  const relayed = [];
  for await (const message of await (await jetstream(nats).consumers.get("LEASEHOLD_EVENTS_etl")).consume()) {
    relayed.push(message.json<any>().data);
    if (relayed.at(-1).cursor === restoredEvents.at(-1)!.cursor) break;
  }
  expect(relayed.slice(relayed.findIndex(({ cursor }) => cursor === lostCursor) + 1)).toEqual(restoredEvents);
  expect(restoredEvents[0]!.type).toBe("LedgerRestored");
  expect((await runCli(["controllers", "--json"], { env })).stdout.match(/"problem": null/g)).toHaveLength(2);
});

test("after several restores, each cursor resumes where its own history diverged", async () => {
  keepLedgerInFile();
  const rig = await startRig();
  const { pool, dataDir: data } = rig;
  const backUp = async () => ({ file: await createBackup(data), cursor: await getLastCursor(pool) });
  const appendEvents = async (name: string) => {
    await Promise.all([1, 2, 3, 4, 5, 6].map((index) => submit(pool, `${name}-${index}`)));
    return getLastCursor(pool);
  };
  const restore = async (file: string, isLost = false) => {
    await rig.stopController();
    if (isLost) rmSync(data, { recursive: true });
    await restoreFile(file, { data });
    await rig.startController();
  };
  const getResumeCursor = async (after: string) => (await getRejection(pool, after)).resumeCursor;

  const oldest = await backUp();
  await submit(pool, "a");
  const older = await backUp();
  const onRoot = await appendEvents("root");
  await restore(older.file, true);
  const newer = await backUp();
  const onFirstBranch = await appendEvents("first");
  await restore(newer.file, true);
  expect([await getResumeCursor(onRoot), await getResumeCursor(onFirstBranch)]).toEqual([older.cursor, newer.cursor]);

  // A relay that resumes without a cursor finds the branch in the history.
  const { branch: _, ledgerId, ...head } = parseCursor(await getLastCursor(pool));
  const timeline = await withLedger({ data }, (ledger) => loadTimeline(ledger, "etl", ledgerId, head));
  expect(timeline.formatCursor(head)).toBe(await getLastCursor(pool));

  const onSecondBranch = await appendEvents("second");
  await restore(newer.file);
  expect(await getResumeCursor(onSecondBranch)).toBe(newer.cursor);
  await restore(oldest.file);
  expect([await getResumeCursor(onRoot), await getResumeCursor(onFirstBranch)]).toEqual([oldest.cursor, oldest.cursor]);
});

test("a backup and a restore under load keep the pool serving, and its history valid", async () => {
  keepLedgerInFile();
  const { pool, startMember, dataDir } = await startRig({ heartbeatMs: 200 });
  await startMember({
    slots: 2,
    work: async ({ state }) => state.set("count", String(Number(await state.get("count")) + 1)),
  });
  let isBusy = true;
  const tenantIds = ["a", "b", "c"];
  const runExecution = async (tenantId: string) =>
    pool.result(await pool.submit({ tenantId, pipeline: "count", instance: "i" }));
  const load = tenantIds.map(async (tenantId) => {
    // The restore discards the executions that are awaited at that moment.
    while (isBusy) await runExecution(tenantId).catch((error) => expect(error.code).toBe("not_found"));
  });
  const file = join(createTempDir(), "backup.db");
  const outcomes = [];
  for (const command of ["backup", "restore"])
    outcomes.push(await runCli(["ledger", command, file, "--data", dataDir]));
  isBusy = false;
  await Promise.all(load);
  expect(outcomes).toMatchObject([{ code: 0 }, { code: 0, stdout: expect.stringMatching(/discarded [1-9]/) }]);
  for (const tenantId of tenantIds) expect(await runExecution(tenantId)).toMatchObject({ status: "completed" });
  expect(await runCli(["audit", "verify", "--data", dataDir])).toMatchObject({
    code: 0,
    stdout: expect.stringContaining("LedgerRestored"),
  });
});

test("a backup that is copied over the ledger manually is served, and gives no resumeCursor", async () => {
  keepLedgerInFile();
  const rig = await startRig();
  await submit(rig.pool, "shared");
  const file = await createBackup(rig.dataDir);
  await submit(rig.pool, "lost");
  const lostCursor = await getLastCursor(rig.pool);
  await rig.stopController();
  copyFileSync(file, join(rig.dataDir, "ledger.db"));
  await rig.startController();
  expect((await rig.pool.executions()).entries).toMatchObject([{ executionId: "shared" }]);
  const { code, resumeCursor } = await getRejection(rig.pool, lostCursor);
  expect([code, resumeCursor]).toEqual(["ledger_replaced", undefined]);
});

test("a controller does not start on a missing or empty ledger beside projections, until either is resolved", async () => {
  keepLedgerInFile();
  const rig = await startRig();
  const { dataDir: data } = rig;
  await submit(rig.pool, "kept");
  const file = await createBackup(data);
  await rig.stopController();
  const ledger = join(data, "ledger.db");
  rmSync(ledger);
  const { code, stdout, stderr } = await runCli(["serve", "--data", data], { env: rig.broker.env });
  expect([code, stdout + stderr]).toEqual([
    1,
    expect.stringMatching(/is missing.* of etl.*ledger restore.* or delete /),
  ]);
  expect(existsSync(ledger)).toBe(false);
  writeFileSync(ledger, "");
  for (const _ of [1, 2]) await expect(rig.startController()).rejects.toThrow(/is empty/);

  await restoreFile(file, { data });
  await rig.startController();
  expect((await rig.pool.executions()).entries).toMatchObject([{ executionId: "kept" }]);

  await rig.stopController();
  for (const path of [ledger, join(data, "projections")]) rmSync(path, { recursive: true });
  await rig.startController();
  expect(await rig.client.pools()).toEqual([]);
});
