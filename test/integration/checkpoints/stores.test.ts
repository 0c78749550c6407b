// The stored projections are a cache of the ledger: whatever happens to them, query results stay the same.
import { existsSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { crc32 } from "node:zlib";
import { DatabaseSync } from "node:sqlite";
import type { Pool } from "leasehold";
import { describe, expect, test } from "vitest";
import { listStorePaths } from "../../../src/storage/checkpoints/directory.ts";
import { Replica } from "../../../src/storage/checkpoints/replica.ts";
import { SqliteLedger } from "../../../src/storage/ledger/sqlite/sqlite-ledger.ts";
import { submitMany } from "../subscribing/history.ts";
import { getLeaderSubject } from "../../../src/protocol/subjects.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";
import { listElectedControllers, startCluster, startLoad } from "../../support/cluster.ts";
import { createSubmission } from "../../support/gated-work.ts";
import { runCli } from "../../support/processes.ts";
import { startRig } from "../../support/rig.ts";
import { keepLedgerInFile } from "../../support/test-ledger.ts";

async function readResults(pool: Pool) {
  return {
    executions: await pool.executions(),
    failed: await pool.executions({ status: "failed" }),
    single: await pool.execution(createSubmission("done")),
    duplicate: await pool.submit({ ...createSubmission("done"), instance: "shop" }),
    queue: await pool.queue(),
    state: await pool.state({ tenantId: "acme", instance: "shop" }),
    containers: await pool.containers(),
    schedules: await pool.schedules(),
    tenants: await pool.tenants(),
    usage: await pool.usage(),
  };
}

/** Starts a pool with rows in each projection and no registered process. */
async function startPopulatedPool() {
  const rig = await startRig({ tenants: { zeta: { weight: 2 } } });
  const { pool, dataDir } = rig;
  const member = await rig.startMember({ work: ({ state }) => state.set("cursor", "page-42") });
  await pool.result(await pool.submit({ ...createSubmission("done"), instance: "shop" }));
  await pool.result(await pool.submit(createSubmission("without-an-instance")));
  await member.close();
  for (const tenantId of ["zeta", "acme", "mid", "zeta"]) await pool.submit({ tenantId, pipeline: "sync" });
  await pool.pause({ tenantId: "mid" });
  await pool.ensureContainer({ tenantId: "acme", containerId: "poller", metadata: { region: "eu" } });
  await pool.ensureSchedule({ tenantId: "acme", scheduleId: "s", everyMs: 86_400_000, submit: { pipeline: "sync" } });
  const directory = join(dataDir, "projections");
  return { ...rig, directory, expected: await readResults(pool), storePath: listStorePaths(directory, "etl")[0]! };
}

async function runProjections(dataDir: string, ...args: string[]) {
  const { code, stdout, stderr } = await runCli(["projections", ...args, "--data", dataDir, "--json"]);
  return { code, stderr, rows: stdout === "" ? [] : JSON.parse(stdout) };
}

function executeSql(path: string, statement: string) {
  using database = new DatabaseSync(path, { timeout: 5_000 });
  database.function("crc32", (text, seed) => crc32(text as string, seed as number) | 0);
  database.exec(statement);
}
const CHANGE_CURSOR_SQL = "UPDATE payloads SET row = replace(row, 'page-42', 'page-43');";

test("a missing, corrupt or outdated store is rebuilt, and no query result changes", async () => {
  const { pool, directory, storePath, expected, stopController, startController } = await startPopulatedPool();
  const faults = {
    "the directory is deleted": () => rmSync(directory, { recursive: true }),
    "it is a text file": () => writeFileSync(storePath, "no database"),
    "it is truncated": () => writeFileSync(storePath, readFileSync(storePath).subarray(0, 3 * 4096)),
    "its pages are overwritten": () => writeFileSync(storePath, readFileSync(storePath).fill(0xa5, 2 * 4096)),
    "it has another version": () => executeSql(storePath, "PRAGMA user_version = 999"),
    "a table is missing": () => executeSql(storePath, "DROP TABLE executions"),
    "a state value has changed": () => executeSql(storePath, CHANGE_CURSOR_SQL),
    "a finished execution has changed": () =>
      executeSql(storePath, "UPDATE executions SET row = '{}' WHERE id = 'done'"),
    "it belongs to another ledger": () =>
      executeSql(storePath, "UPDATE checkpoint SET hash = 'other'; DELETE FROM rows"),
    "the lock file is corrupt": () => writeFileSync(join(storePath, "../lock"), "no database".repeat(100)),
  };
  for (const [fault, injectFault] of Object.entries(faults)) {
    await stopController();
    injectFault();
    await startController();
    expect([fault, await readResults(pool)]).toEqual([fault, expected]);
  }
});

test("a directory that is deleted under a running controller is recreated, and no query result changes", async () => {
  const { pool, dataDir, directory, storePath, expected } = await startPopulatedPool();
  rmSync(directory, { recursive: true });
  expect(await readResults(pool)).toEqual(expected);
  await expect.poll(() => existsSync(storePath)).toBe(true);
  expect(await readResults(pool)).toEqual(expected);
  expect(await listElectedControllers(pool)).toHaveLength(1);
  expect(await runProjections(dataDir, "verify")).toMatchObject({ code: 0 });
});

test("a restart reads only the events after its checkpoint, however long the history", async () => {
  keepLedgerInFile();
  const { pool, dataDir, storePath, stopController } = await startPopulatedPool();
  await submitMany(pool, 1_000);
  await stopController();
  const ledger = new SqliteLedger(join(dataDir, "ledger.db"), { isReadOnly: true });
  const read = ledger.read.bind(ledger);
  const readPositions: number[] = [];
  ledger.read = (name, after) => (readPositions.push(after), read(name, after));
  const replica = await Replica.load({ ledger, pool: "etl", path: storePath });
  const head = await ledger.readHead("etl");
  replica.close();
  await ledger.close();
  expect(replica.head).toEqual(head);
  expect(Math.min(...readPositions)).toBe(head.position - 1);
});

describe("the projections commands", () => {
  test("show the lag, find an incorrect row that only a replay detects, and fix it", async () => {
    const { pool, dataDir, directory, storePath, expected, stopController, startController } =
      await startPopulatedPool();
    await stopController();
    const olderBytes = readFileSync(storePath);
    await startController();
    const { position } = await pool.info();
    await stopController();
    writeFileSync(storePath, olderBytes);
    const listed = await runProjections(dataDir, "list");
    expect(listed.rows).toContainEqual({
      pool: "etl",
      name: "state",
      store: storePath,
      problem: null,
      position: position - 1,
      head: position,
      lag: 1,
    });

    executeSql(storePath, `${CHANGE_CURSOR_SQL} UPDATE payloads SET crc = crc32(row, position)`);
    expect(await runProjections(dataDir, "verify")).toMatchObject({
      code: 1,
      rows: [
        { problem: expect.stringMatching(/payloads "\d+": text is .*page-43.* in the store, and .*page-42.* in/) },
      ],
    });
    await startController();
    expect(await runProjections(dataDir, "rebuild", "state")).toMatchObject({ code: 0, rows: [{ isSwapped: true }] });
    expect(await readResults(pool)).toEqual(expected);

    await stopController();
    rmSync(directory, { recursive: true });
    expect(await runProjections(dataDir, "verify")).toMatchObject({ code: 1, rows: [{ problem: "missing" }] });
    expect(await runProjections(dataDir, "rebuild")).toMatchObject({
      code: 0,
      rows: [{ store: storePath, isSwapped: true }],
    });
    expect(await runProjections(dataDir, "verify")).toMatchObject({ code: 0, rows: [{ problem: null }] });
    expect(await runProjections(dataDir, "rebuild", "queues")).toMatchObject({
      code: 2,
      stderr: expect.stringMatching(/there are .*state/),
    });
  });

  test("rebuild a leader's store and a standby's, with progress, under load", async () => {
    const cluster = await startCluster("SQLite");
    const { pool, dataDir } = cluster;
    await cluster.addLeader();
    await cluster.addController();
    const load = await startLoad(cluster);
    await load.waitForProgress();

    const rebuilt = await runProjections(dataDir, "rebuild");
    expect(rebuilt).toMatchObject({ code: 0, rows: [{ isSwapped: true }, { isSwapped: true }] });
    expect(rebuilt.stderr).toMatch(/etl \[#+-+\] \d+% \d+\/\d+ events\n.*\[#+\] 100%/s);
    await load.waitForProgress();
    await load.finish();
    expect(await runProjections(dataDir, "verify")).toMatchObject({
      code: 0,
      rows: [{ problem: null }, { problem: null }],
    });
    expect(await listElectedControllers(pool)).toHaveLength(1);
  });

  test("a leader that loads its rebuilt store stays subscribed to its leader subject", async () => {
    const { connection, dataDir, addLeader } = await startCluster("SQLite");
    await addLeader();
    const { nats } = await connectPlainClient(connection);
    let noResponderCount = 0;
    nats.subscribe("no-responders", { callback: () => void (noResponderCount += 1) });
    let isRebuilt = false;
    const rebuilt = runProjections(dataDir, "rebuild").finally(() => (isRebuilt = true));
    do {
      nats.publish(getLeaderSubject("etl"), "{}", { reply: "no-responders" });
      await nats.flush();
    } while (!isRebuilt);
    expect(await rebuilt).toMatchObject({ code: 0, rows: [{ isSwapped: true }] });
    expect(noResponderCount).toBe(0);
  });
});
