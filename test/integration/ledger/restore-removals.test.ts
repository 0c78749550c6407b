// Backup and restore of pools with trimmed history, snapshots, removed payloads and deletion records.
import { copyFileSync, existsSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { describe, expect, test, vi } from "vitest";
import { backUpLedger } from "../../../src/audit/backup.ts";
import { restoreFile } from "../../../src/audit/restore-file.ts";
import { withLedger } from "../../../src/audit/source.ts";
import { removePayloads } from "../../../src/storage/ledger/chain.ts";
import { getSnapshotStream } from "../../../src/storage/ledger/ledger.ts";
import type { Commit, Ledger } from "../../../src/storage/ledger/ledger.ts";
import { getCopyPath } from "../../../src/storage/ledger/sqlite/sqlite-copies.ts";
import { SqliteLedger } from "../../../src/storage/ledger/sqlite/sqlite-ledger.ts";
import { SERVER_STORES } from "../../support/server-stores.ts";
import { runCli } from "../../support/processes.ts";
import { createPoolWithRemovals, RetainedPool } from "../../support/retained-pool.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { keepLedgerInFile } from "../../support/test-ledger.ts";
import { readCommits } from "./conformance.ts";

const createEmptyPath = async () => join(createTempDir(), "ledger.db");
const restore = (file: string, ledger: string, replaces?: string) => restoreFile(file, { data: "", ledger, replaces });

async function createBackup(ledger: Ledger) {
  const file = join(createTempDir(), "backup.db");
  await backUpLedger(ledger, file);
  return file;
}

/** The pool's start, retained commits and snapshots. */
const readPool = (location: string) =>
  withLedger({ data: "", ledger: location }, async (ledger) => {
    const start = await ledger.readStart("etl");
    const snapshots: Record<string, Commit[]> = {};
    for (const id of await ledger.listSnapshotIds("etl"))
      snapshots[id] = await readCommits(ledger, getSnapshotStream("etl", id));
    return { start, commits: await readCommits(ledger, "etl", start.position), snapshots };
  });

async function expectRestored(location: string, file: string) {
  const restored = await readPool(location);
  expect(restored.commits.pop()!.facts).toContain("LedgerRestored");
  expect(restored).toEqual(await readPool(file));
}

describe.each([["SQLite", createEmptyPath], ...SERVER_STORES])("on %s", (_, createEmptyLedger) => {
  test("a pool is restored with its start, its snapshots and its removed payloads, and verifies", async () => {
    const { pool } = await createPoolWithRemovals();
    const [file, target] = [await createBackup(pool.ledger), await createEmptyLedger()];
    expect(await readPool(file)).toEqual(await readPool(pool.location));
    expect(await restore(file, target)).toMatchObject({ pools: [{ erasuresToRepeat: [], areErasuresKnown: false }] });
    await expectRestored(target, file);
    expect(await runCli(["audit", "verify", "--ledger", target])).toMatchObject({
      code: 0,
      stdout: expect.stringContaining("etl: ok"),
    });
    const second = await withLedger({ data: "", ledger: target }, createBackup);
    expect(await readPool(second)).toEqual(await readPool(target));
  });

  test("a restore into a new ledger lists the later erasures of the one that it replaces", async () => {
    const pool = await RetainedPool.create(undefined, await createEmptyLedger());
    const file = await createBackup(pool.ledger);
    await pool.erase("zeta");
    const { pools } = await restore(file, await createEmptyLedger(), pool.location);
    expect(pools).toMatchObject([{ erasuresToRepeat: [{ tenantId: "zeta" }], areErasuresKnown: true }]);
  });
});

const LATER_REMOVALS: Record<string, (pool: RetainedPool) => Promise<unknown>> = {
  "an erasure": (pool) => pool.erase("beta"),
  "an erasure and an expiry": (pool) => pool.erase("beta").then(() => pool.expire()),
  "an erasure and a trim past it": (pool) => pool.erase("beta").then(() => pool.trim()),
};

test.for(Object.keys(LATER_REMOVALS))("a restore undoes %s, and lists only that erasure", async (name) => {
  const { pool } = await createPoolWithRemovals();
  const [file, backupHead] = [await createBackup(pool.ledger), pool.driver.head];
  const requestedAtUtc = new Date(pool.driver.now).toISOString();
  await LATER_REMOVALS[name]!(pool);
  await pool.takeSnapshot();
  expect((await restore(file, pool.location)).pools).toMatchObject([
    {
      discardedEventCount: pool.driver.head.position - backupHead.position,
      erasuresToRepeat: [{ tenantId: "beta", requestedAtUtc }],
      areErasuresKnown: true,
    },
  ]);
  await expectRestored(pool.location, file);
});

test("a restore undoes an erasure that runs between its comparison and its transaction", async () => {
  const pool = await RetainedPool.create();
  const file = await createBackup(pool.ledger);
  const transact = vi.spyOn(SqliteLedger.prototype, "transact").mockImplementation(async function (this: any, action) {
    transact.mockRestore();
    await pool.erase("zeta");
    return this.transact(action);
  });
  expect((await restore(file, pool.location)).pools).toMatchObject([{ erasuresToRepeat: [{ tenantId: "zeta" }] }]);
  await expectRestored(pool.location, file);
});

test.for(Object.keys(LATER_REMOVALS))("%s at any point of a backup is complete in it, or absent", async (name) => {
  let removalCount = 0;
  for (let commitIndex = 0; ; commitIndex += 7) {
    const { pool } = await createPoolWithRemovals();
    const before = await readPool(pool.location);
    const source = new SqliteLedger(pool.location, { isReadOnly: true });
    const read = source.read.bind(source);
    let remainingCommits = commitIndex;
    source.read = async function* (stream, after) {
      for await (const commit of read(stream, after)) {
        if (remainingCommits-- === 0) await LATER_REMOVALS[name]!(pool);
        yield commit;
      }
    };
    const file = await createBackup(source).finally(() => source.close());
    const copy = await readPool(file);
    expect(copy).toEqual(
      copy.commits.at(-1)!.hash === before.commits.at(-1)!.hash ? before : await readPool(pool.location),
    );
    if (remainingCommits >= 0) break;
    removalCount += Number(!readFileSync(file).includes("beta-waiting"));
  }
  expect(removalCount).toBeGreaterThan(2);
});

test.for([
  ["lacks the snapshot at its start", /its snapshot is missing/, (ledger, stream) => ledger.deleteStream(stream)],
  [
    "lacks a snapshot's payload without a record",
    /snapshot .*a payload is missing/,
    (ledger, _, last) =>
      ledger.redact(last, { ranges: [[1, 99]], rewritePayloads: (commit) => removePayloads(commit, () => true) }),
  ],
] satisfies [string, RegExp, (ledger: Ledger, first: string, last: string) => Promise<void>][])(
  "a ledger that %s is neither backed up nor restored",
  async ([, message, corrupt]) => {
    const { pool } = await createPoolWithRemovals();
    const streams = (await pool.ledger.listSnapshotIds("etl")).sort().map((id) => getSnapshotStream("etl", id));
    await corrupt(pool.ledger, streams[0]!, streams.at(-1)!);
    await expect(createBackup(pool.ledger)).rejects.toThrow(message);
    await expect(restore(pool.location, await createEmptyPath())).rejects.toThrow(message);
  },
);

test("a kept copy is deleted only if it may hold the erased content", async () => {
  const { pool } = await createPoolWithRemovals();
  const { replacedFile } = await restore(await createBackup(pool.ledger), pool.location);
  const [corrupt, unreadable, foreign] = ["corrupt-20270101T000000000Z-wal", "replaced-20270101T000000000Z", "notes"];
  for (const suffix of [corrupt, unreadable, foreign]) writeFileSync(`${pool.location}.${suffix}`, "beta-waiting");
  await pool.ledger.deleteCopies!("etl", "zeta");
  await pool.ledger.deleteCopies!("other", "beta");
  await pool.ledger.deleteCopies!("other", undefined);
  const listCopies = () => readdirSync(dirname(pool.location)).filter((name) => name.startsWith("ledger.db."));
  expect([existsSync(replacedFile!), listCopies().length]).toEqual([true, 2]);
  await pool.ledger.deleteCopies!("etl", "beta");
  expect(listCopies()).toEqual(["ledger.db.notes"]);
});

test("retention deletes a kept copy that is older than both its period and a week", async () => {
  keepLedgerInFile();
  const { pool, client, dataDir } = await startRig();
  const [DAY_MS, ledgerPath] = [86_400_000, join(dataDir, "ledger.db")];
  const file = await withLedger({ data: dataDir }, createBackup);
  const copies = [6, 8, 40].map((days) => getCopyPath(ledgerPath, "replaced", new Date(Date.now() - days * DAY_MS)));
  for (const copy of copies) copyFileSync(file, copy);
  const listExistence = () => copies.map((copy) => existsSync(copy));

  await client.pool("absent-from-copies").configure({ retentionMs: 1 });
  for (const each of [client.pool("absent-from-copies"), pool]) await each.compact();
  expect(listExistence()).toEqual([true, true, true]);
  await pool.configure({ retentionMs: 30 * DAY_MS });
  await expect.poll(listExistence).toEqual([true, true, false]);
  await pool.configure({ contentRetentionMs: 1 });
  await pool.compact();
  expect(listExistence()).toEqual([true, false, false]);
});

test("the command lists the erasure and the deletion to repeat, and no file has their content after that", async () => {
  keepLedgerInFile();
  const { pool, client, dataDir } = await startRig();
  const trial = client.pool("trial");
  await trial.configure();
  await trial.submit({ tenantId: "acme", pipeline: "p", input: "secret-of-trial" });
  await pool.submit({ tenantId: "a b", pipeline: "p", input: "secret-of-tenant" });
  const [file, later] = [join(createTempDir(), "backup.db"), join(createTempDir(), "later.db")];
  const runLedger = (...args: string[]) => runCli(["ledger", ...args, "--data", dataDir]);
  await runLedger("backup", file);
  await pool.eraseTenant({ tenantId: "a b" });
  await trial.delete();
  expect(JSON.parse((await runLedger("backup", later, "--json")).stdout).pools).toMatchObject([{ pool: "etl" }]);
  expect(await withLedger({ data: "", ledger: later }, (ledger) => ledger.listStreams())).toContain("@deletions");

  const { stdout } = await runLedger("restore", file);
  expect(stdout).toMatch(/^etl: repeat `tenant erase` for "a b", first requested on 2/m);
  expect(stdout).toMatch(/^trial: repeat `pool delete`, first requested on 2/m);
  // The copy that this restore keeps has the content.
  const second = JSON.parse((await runLedger("restore", file, "--json")).stdout);
  expect([second.deletionsToRepeat, existsSync(second.replacedFile)]).toMatchObject([[{ pool: "trial" }], true]);

  await pool.eraseTenant({ tenantId: "a b" });
  expect(existsSync(second.replacedFile)).toBe(false);
  await vi.waitFor(() => readAllEvents(trial), { timeout: 20_000 });
  await trial.delete();
  const files = readdirSync(dataDir).filter((name) => name.startsWith("ledger.db"));
  expect(files.filter((name) => readFileSync(join(dataDir, name)).includes("secret-of-"))).toEqual([]);
});
