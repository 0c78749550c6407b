// `ledger backup` and `ledger restore` on ledgers that no controller serves.
import { copyFileSync, existsSync, readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { DatabaseSync } from "node:sqlite";
import { describe, expect, test, vi } from "vitest";
import { backUpLedger } from "../../../src/audit/backup.ts";
import { readLedgerHistory, readVerifiedCommits } from "../../../src/audit/history.ts";
import { restoreFile } from "../../../src/audit/restore-file.ts";
import { withLedger } from "../../../src/audit/source.ts";
import { auditHistory } from "../../../src/audit/verify.ts";
import type { UntypedEvent } from "../../../src/storage/ledger/chain.ts";
import { CommitBuilder } from "../../../src/storage/ledger/commit-builder.ts";
import { toEventRecords } from "../../../src/storage/ledger/event-records.ts";
import type { EventRecord } from "../../../src/storage/ledger/event-records.ts";
import { KurrentDbLedger } from "../../../src/storage/ledger/kurrentdb/kurrentdb-ledger.ts";
import { ACCESS_STREAM, toHead } from "../../../src/storage/ledger/ledger.ts";
import type { Ledger } from "../../../src/storage/ledger/ledger.ts";
import { systemRandom } from "../../../src/platform/random.ts";
import { createLedgerFile, createSmallPool, writeHistory } from "../../support/audit-fixtures.ts";
import { createKurrentdbUrl } from "../../support/kurrentdb-server.ts";
import { SERVER_STORES } from "../../support/server-stores.ts";
import { CLI, runCli, startNode } from "../../support/processes.ts";
import { parseRecord } from "../../support/records.ts";
import { createTempDir } from "../../support/temp-dir.ts";

const driver = createSmallPool();
const backupHistory = [...driver.history];
for (const id of ["later-1", "later-2", "later-3"]) driver.submit("acme", id, { input: "x".repeat(100_000) });
const liveHistory = [...driver.history];

const useLedger = <Result>(ledger: string, action: (ledger: Ledger) => Promise<Result>) =>
  withLedger({ data: "", ledger }, action, { isReadOnly: false });
const readEvents = (ledger: string, stream = "etl") =>
  useLedger(ledger, async (opened) =>
    (await Array.fromAsync(readVerifiedCommits(opened, stream))).flatMap(toEventRecords),
  );
const readAccessTypes = async (ledger: string) =>
  (await readEvents(ledger, ACCESS_STREAM)).map((event) => parseRecord(event).type);
const restore = (file: string, ledger: string, replaces?: string) => restoreFile(file, { data: "", ledger, replaces });
const createEmptyPath = async () => join(createTempDir(), "ledger.db");

async function createBackup(ledger: string) {
  const file = join(createTempDir(), "backup.db");
  await useLedger(ledger, (opened) => backUpLedger(opened, file));
  return file;
}

function appendAccess(ledger: string, type: string) {
  return useLedger(ledger, async (opened) => {
    const head = await opened.readHead(ACCESS_STREAM);
    const builder = new CommitBuilder<UntypedEvent>(head, Date.now(), systemRandom);
    builder.add({ type, data: {} }, "c1", { subject: "test" });
    await opened.append(ACCESS_STREAM, builder.seal());
  });
}

async function expectRestored(ledger: string, events: readonly EventRecord[], pool = "etl") {
  const actual = await readEvents(ledger, pool);
  expect(actual.slice(0, -1)).toEqual(events);
  expect(parseRecord(actual.at(-1)!)).toMatchObject({
    type: "LedgerRestored",
    data: { backupHead: toHead(events.at(-1)!) },
  });
}

function replaceBytes(path: string, from: string, to: string) {
  writeFileSync(path, Buffer.from(readFileSync(path, "latin1").replaceAll(from, to), "latin1"));
}

describe.each([["SQLite", createEmptyPath], ...SERVER_STORES])("on %s", (_, createEmptyLedger) => {
  test("a backup holds every stream in one private file, and restores into an empty ledger", async () => {
    const source = await writeHistory(
      await writeHistory(await createEmptyLedger(), liveHistory),
      backupHistory,
      "other",
    );
    await appendAccess(source, "Issued");
    const file = join(createTempDir(), "backup.db");
    const { code, stdout } = await runCli(["ledger", "backup", file, "--ledger", source]);
    expect([code, stdout]).toEqual([0, expect.stringContaining(`etl: backed up ${liveHistory.length} events`)]);

    const target = await createEmptyLedger();
    const restored = await runCli(["ledger", "restore", file, "--ledger", target, "--json"]);
    expect(JSON.parse(restored.stdout)).toMatchObject({
      access: "restored",
      pools: [{ pool: "etl" }, { pool: "other" }],
    });
    await expectRestored(target, liveHistory);
    await expectRestored(target, backupHistory, "other");
    expect(await readEvents(target, ACCESS_STREAM)).toEqual(await readEvents(source, ACCESS_STREAM));
    expect([readdirSync(dirname(file)), statSync(file).mode & 0o777]).toEqual([["backup.db"], 0o600]);
  });

  test("a corrupt backup is rejected before anything is written", async () => {
    const file = await createBackup(await writeHistory(await createLedgerFile(backupHistory), liveHistory, "last"));
    replaceBytes(file, 'xxx"}', 'xxy"}');
    const target = await createEmptyLedger();
    await expect(restore(file, target)).rejects.toThrow(/backup .* is corrupt at position \d+.*nothing was restored/);
    expect(
      await useLedger(target, async (opened) => [await opened.listStreams(), await opened.isImporting("etl")]),
    ).toEqual([[], false]);
  });

  test("a restore into a new ledger takes the revocations of the one that it replaces", async () => {
    const live = await writeHistory(await createEmptyLedger(), backupHistory);
    await appendAccess(live, "Issued");
    const file = await createBackup(live);
    await appendAccess(live, "Revoked");
    const target = await createEmptyLedger();
    expect(await restore(file, target, live)).toMatchObject({ access: "kept", pools: [{ discardedEventCount: 0 }] });
    expect(await readAccessTypes(target)).toEqual(["Issued", "Revoked"]);
  });
});

test("a backup overwrites no file, and a corrupt ledger leaves none", async () => {
  const [ledger, directory] = [await createLedgerFile(liveHistory), createTempDir()];
  const backUp = (name: string) => useLedger(ledger, (opened) => backUpLedger(opened, join(directory, name)));
  writeFileSync(join(directory, "existing.db"), "existing");
  await expect(backUp("existing.db")).rejects.toThrow(/overwrites no file/);
  replaceBytes(ledger, "zeta-secret", "zeta-SECRET");
  await expect(backUp("new.db")).rejects.toThrow(/corrupt at position \d+: the hash of its commit/);
  expect([readdirSync(directory), readFileSync(join(directory, "existing.db"), "utf8")]).toEqual([
    ["existing.db"],
    "existing",
  ]);
});

describe("a restore over a SQLite ledger", () => {
  test("discards the later events, keeps them in a file, and does not change other pools", async () => {
    const file = await createBackup(await createLedgerFile(backupHistory));
    const ledger = await writeHistory(await createLedgerFile(liveHistory), backupHistory, "newer");
    const result = await restore(file, ledger);
    expect(result).toMatchObject({ pools: [{ discardedEventCount: 3 }], otherPools: ["newer"], needsRestart: false });
    await expectRestored(ledger, backupHistory);
    expect(await readEvents(ledger, "newer")).toEqual(backupHistory);
    expect(await readEvents(result.replacedFile!)).toEqual(liveHistory);
    expect(statSync(result.replacedFile!).mode & 0o777).toBe(0o600);

    await restore(await createBackup(result.replacedFile!), ledger);
    await expectRestored(ledger, liveHistory);
    expect(parseRecord((await readEvents(ledger)).at(-1)!).data).toMatchObject({
      sharedPosition: backupHistory.length,
    });
  });

  test("keeps an access stream that continues the backup's, and merges one that has diverged", async () => {
    const [ledger, diverged] = [await createLedgerFile(backupHistory), await createLedgerFile(backupHistory)];
    await appendAccess(ledger, "Issued");
    const file = await createBackup(ledger);
    await appendAccess(ledger, "Revoked");
    const expected = await readEvents(ledger, ACCESS_STREAM);
    expect((await restore(file, ledger)).access).toBe("kept");
    expect(await readEvents(ledger, ACCESS_STREAM)).toEqual(expected);

    await appendAccess(diverged, "TenantRevoked");
    expect((await restore(file, diverged)).access).toBe("merged");
    expect(await readAccessTypes(diverged)).toEqual(["Issued", "TenantRevoked"]);
  });

  test.each<[string, boolean, (path: string) => void]>([
    ["event", false, (path) => replaceBytes(path, "zeta-secret", "zeta-SECRET")],
    [
      "page",
      true,
      (path) => {
        const database = new DatabaseSync(path, { timeout: 5_000 });
        const page = database.prepare("SELECT pageno FROM dbstat WHERE pagetype = 'overflow'").all().at(-3)!
          .pageno as number;
        database.close();
        writeFileSync(path, readFileSync(path).fill(0xff, (page - 1) * 4_096, page * 4_096));
      },
    ],
  ])("repairs a corrupt %s, and keeps the revocations", async (_, needsRestart, corrupt) => {
    const ledger = await createLedgerFile(liveHistory);
    await appendAccess(ledger, "Issued");
    const file = await createBackup(ledger);
    await appendAccess(ledger, "Revoked");
    corrupt(ledger);
    const result = await restore(file, ledger);
    expect([result.needsRestart, existsSync(result.replacedFile!)]).toEqual([needsRestart, true]);
    await expectRestored(ledger, liveHistory);
    expect(await readAccessTypes(ledger)).toEqual(["Issued", "Revoked"]);
  });

  test("rejects a missing file, a foreign file and the ledger itself, and changes nothing", async () => {
    const ledger = await createLedgerFile(liveHistory);
    const foreign = join(createTempDir(), "notes.txt");
    writeFileSync(foreign, "tenant,rows\n");
    await expect(restore(`${foreign}.missing`, ledger)).rejects.toThrow(/there is no ledger/);
    await expect(restore(foreign, ledger)).rejects.toThrow(/not a Leasehold ledger/);
    await expect(restore(ledger, ledger)).rejects.toThrow(/the ledger itself/);
    expect([await readEvents(ledger), readdirSync(dirname(ledger))]).toEqual([liveHistory, ["ledger.db"]]);
  });

  test("is distinguished from tampering by a noted head", async () => {
    const ledger = await createLedgerFile(liveHistory);
    await restoreFile(await createBackup(await createLedgerFile(backupHistory)), { data: "", ledger, actor: "dana" });
    const auditAgainstHead = (notedHead: { position: number | undefined; hash: string }) =>
      useLedger(ledger, (opened) => auditHistory(readLedgerHistory(opened, "etl"), notedHead));
    const restored = {
      ok: false,
      rule: "restored",
      position: backupHistory.length + 1,
      problem: expect.stringContaining('"dana"'),
    };
    expect(await auditAgainstHead(backupHistory.at(-1)!)).toMatchObject({
      ok: true,
      restores: [{ replacedHead: toHead(liveHistory.at(-1)!) }],
    });
    for (const event of liveHistory.slice(backupHistory.length))
      expect(await auditAgainstHead(event)).toMatchObject(restored);
    expect(await auditAgainstHead({ position: undefined, hash: liveHistory.at(-1)!.hash })).toMatchObject(restored);
    for (const position of [3, liveHistory.length, liveHistory.length + 1]) {
      expect(await auditAgainstHead({ position, hash: "0".repeat(64) })).toMatchObject({ ok: false, rule: "head" });
    }
    const { code, stdout } = await runCli(["audit", "verify", "--ledger", ledger]);
    expect([code, stdout]).toEqual([0, expect.stringMatching(/\nLedgerRestored at position \d+.* 3 events up to /)]);
  });
});

describe("a restore on KurrentDB", () => {
  test("rejects a pool that has grown since the backup, and changes nothing", async () => {
    const ledger = await writeHistory(await createKurrentdbUrl(), liveHistory);
    await expect(restore(await createBackup(await createLedgerFile(backupHistory)), ledger)).rejects.toThrow(
      /new streamPrefix/,
    );
    expect(await readEvents(ledger)).toEqual(liveHistory);
  });

  test("can be run again after an interruption at any write, and leaves no partial pool unmarked", async () => {
    const source = await writeHistory(await createLedgerFile(liveHistory), backupHistory, "other");
    await appendAccess(source, "Issued");
    const [file, server] = [await createBackup(source), await createKurrentdbUrl()];
    for (let allowedWrites = 0; ; allowedWrites += 1) {
      const ledger = `${server}${allowedWrites}`;
      let remainingWrites = allowedWrites;
      const spies = (["append", "setImporting"] as const).map((method) => {
        const original: any = KurrentDbLedger.prototype[method];
        return vi.spyOn(KurrentDbLedger.prototype, method).mockImplementation(function (
          this: unknown,
          ...args: unknown[]
        ) {
          return remainingWrites-- > 0 ? original.apply(this, args) : Promise.reject(new Error("interrupted"));
        });
      });
      const error = await restore(file, ledger).then(
        () => undefined,
        (thrown: Error) => thrown.message,
      );
      for (const spy of spies) spy.mockRestore();
      if (error === undefined) return expect(allowedWrites).toBeGreaterThan(8);
      expect(error).toBe("interrupted");
      await useLedger(ledger, async (opened) => {
        const { position } = await opened.readHead("etl");
        expect(position === 0 || position > liveHistory.length || (await opened.isImporting("etl"))).toBe(true);
      });
      await restore(file, ledger);
      await expectRestored(ledger, liveHistory);
      await expectRestored(ledger, backupHistory, "other");
      expect(await readAccessTypes(ledger)).toEqual(["Issued"]);
    }
  });
});

test("SIGKILL in mid-copy leaves no backup file and an unchanged ledger, and both run in a heap smaller than the history", async () => {
  const large = createSmallPool();
  for (let index = 0; index < 200; index += 1) large.submit("acme", `large-${index}`, { input: "x".repeat(400_000) });
  const [source, directory] = [await createLedgerFile(large.history), createTempDir()];
  const [file, target] = [join(directory, "backup.db"), join(createTempDir(), "ledger.db")];
  const startLedgerCommand = (...args: string[]) => startNode(["--max-old-space-size=64", CLI, "ledger", ...args]);
  const killOnceLarge = async (command: ReturnType<typeof startLedgerCommand>, getPath: () => string) => {
    const getSize = () => statSync(getPath(), { throwIfNoEntry: false })?.size ?? 0;
    await expect.poll(getSize, { interval: 1 }).toBeGreaterThan(1_000_000);
    expect(await command.kill()).toBe(null);
  };

  await killOnceLarge(startLedgerCommand("backup", file, "--ledger", source), () =>
    join(directory, readdirSync(directory)[0] ?? "", "ledger.db"),
  );
  expect(existsSync(file)).toBe(false);
  expect(await startLedgerCommand("backup", file, "--ledger", source).exited).toBe(0);

  copyFileSync(await createLedgerFile(liveHistory), target);
  await killOnceLarge(startLedgerCommand("restore", file, "--ledger", target), () => `${target}-wal`);
  expect(await readEvents(target)).toEqual(liveHistory);
  expect(await startLedgerCommand("restore", file, "--ledger", target).exited).toBe(0);
  expect(await useLedger(target, (opened) => opened.readHead("etl"))).toMatchObject({
    position: large.history.length + 1,
  });
});
