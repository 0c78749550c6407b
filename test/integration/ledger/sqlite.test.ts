import { existsSync, readdirSync, readFileSync, rmSync, statSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { DatabaseSync } from "node:sqlite";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { openLedger } from "../../../src/storage/open-ledger.ts";
import { EMPTY_HEAD } from "../../../src/storage/ledger/ledger.ts";
import { SqliteAppender } from "../../../src/storage/ledger/sqlite/sqlite-appender.ts";
import { openLedgerFile } from "../../../src/storage/ledger/sqlite/sqlite-file.ts";
import { SqliteLedger } from "../../../src/storage/ledger/sqlite/sqlite-ledger.ts";
import { beginCompaction } from "../../../src/storage/ledger/sqlite/sqlite-schema.ts";
import { SqliteWriter } from "../../../src/storage/ledger/sqlite/sqlite-writer.ts";
import { copyFormat1Fixture } from "../../support/audit-fixtures.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { appendCommits, defineConformanceTests, readCommits } from "./conformance.ts";
import { defineRemovalConformanceTests } from "./removal-conformance.ts";
import { executeSql } from "../../support/sqlite.ts";

const createLedgerPath = () => join(createTempDir(), "ledger.db");

function openHandle(path: string) {
  const ledger = new SqliteLedger(path);
  onTestFinished(() => ledger.close());
  return ledger;
}

describe("conformance", () => {
  async function setUp() {
    const path = createLedgerPath();
    return async () => openHandle(path);
  }
  defineConformanceTests(setUp);
  defineRemovalConformanceTests(setUp);
});

describe("the file", () => {
  test("is readable only by its owner", async () => {
    const path = createLedgerPath();
    await appendCommits(openHandle(path), "p", [1]);
    for (const file of [path, `${path}-wal`]) expect(statSync(file).mode & 0o077).toBe(0);
  });

  test("is the same one where its path has spaces around it", async () => {
    const path = createLedgerPath();
    await (await openLedger(` ${path} `)).close();
    expect([readdirSync(dirname(path)), statSync(path).mode & 0o077]).toEqual([["ledger.db"], 0]);
  });

  test.each([":memory:", ":memory: ", "", " "])("cannot be %j, which is not a file", async (location) => {
    await expect(openLedger(location)).rejects.toThrow(/would lose acknowledged commits/);
  });

  test("is not created by a reader", () => {
    const path = createLedgerPath();
    expect(() => new SqliteLedger(path, { isReadOnly: true })).toThrow(/no ledger at/);
    expect(existsSync(path)).toBe(false);
  });

  test.each([
    ["a text file", /not a Leasehold ledger/, (path: string) => writeFileSync(path, "orders,total\n".repeat(99))],
    ["another database", /not a Leasehold ledger/, (path: string) => executeSql(path, "CREATE TABLE t(a)")],
    [
      "a newer format",
      /has format 99.*upgrade/,
      async (path: string) => {
        await new SqliteLedger(path).close();
        executeSql(path, "PRAGMA user_version = 99");
      },
    ],
  ])("that is %s is rejected and not modified", async (_, message, createFile) => {
    const path = createLedgerPath();
    await Promise.resolve(createFile(path));
    const before = readFileSync(path);
    expect(() => new SqliteLedger(path)).toThrow(message);
    expect(readFileSync(path).equals(before)).toBe(true);
  });

  test("rejects appends once it has been deleted", async () => {
    const path = createLedgerPath();
    const ledger = openHandle(path);
    await appendCommits(ledger, "p", [1]);
    rmSync(path);
    await expect(appendCommits(ledger, "p", [2])).rejects.toThrow(/deleted or replaced/);
  });
});

describe("a format 1 file", () => {
  const copyFixture = () => join(copyFormat1Fixture(), "ledger.db");

  test("is not changed by a reader, which gets the same commits as after the migration", async () => {
    const path = copyFixture();
    const before = readFileSync(path);
    const reader = new SqliteLedger(path, { isReadOnly: true });
    const commits = await readCommits(reader, "etl");
    expect([await reader.listPools(), await reader.readStart("etl")]).toEqual([["etl"], EMPTY_HEAD]);
    await reader.close();
    expect([commits.length > 0, readFileSync(path).equals(before)]).toEqual([true, true]);

    commits.push(...(await appendCommits(openHandle(path), "etl", [1])));
    const laterReader = new SqliteLedger(path, { isReadOnly: true });
    onTestFinished(() => laterReader.close());
    expect(await readCommits(laterReader, "etl")).toEqual(commits);
  });

  test("can be neither read nor extended by a format 1 process that has it open during the migration", async () => {
    const path = copyFixture();
    using database = new DatabaseSync(path, { timeout: 5_000 });
    const statements = [
      "SELECT min(pool) FROM commits WHERE pool > ''",
      "SELECT last, hash FROM commits WHERE pool = 'etl' ORDER BY last DESC LIMIT 1",
      "SELECT first, last, events FROM commits WHERE pool = 'etl' AND last > 0 ORDER BY last LIMIT 1",
      "INSERT INTO commits (pool, first, last, events, hash) VALUES ('new', 1, 1, '', '')",
    ].map((sql) => database.prepare(sql));
    const ledger = openHandle(path);
    for (const statement of statements) expect(() => statement.all()).toThrow(/column.* pool/);
    await ledger.purge();
    for (const statement of statements) expect(() => statement.all()).toThrow(/column.* pool/);
  });

  test.for([0, 1])("is queried by index, without sorting, during compaction %i", async (generation) => {
    const path = copyFixture();
    if (generation === 1) {
      await openHandle(path).purge();
      using writer = openLedgerFile(path, false);
      beginCompaction(writer);
    }
    const prepare = vi.spyOn(DatabaseSync.prototype, "prepare");
    const ledger = openHandle(path);
    await appendCommits(ledger, "p", [1]);
    await expect(ledger.trim("p", EMPTY_HEAD, { signal: AbortSignal.abort() })).rejects.toThrow(/abort/);
    const queries = prepare.mock.calls.map(([sql]) => sql).filter((sql) => sql.includes("live_commits"));
    prepare.mockRestore();
    using database = new DatabaseSync(path, { timeout: 5_000 });
    const plans = queries.flatMap((sql) => database.prepare(`EXPLAIN QUERY PLAN ${sql}`).all());
    expect(plans.map(({ detail }) => detail).join("\n")).toMatch(/SEARCH old_commits USING INDEX/);
    expect(plans.filter(({ detail }) => /SCAN \w*commits|TEMP B-TREE/.test(String(detail)))).toEqual([]);
  });
});

describe("the writer thread", () => {
  test("gets a large commit, but no small one, where an append takes 2 ms", async () => {
    const path = createLedgerPath();
    const database = openLedgerFile(path, false);
    const appender = new SqliteAppender(path, database);
    onTestFinished(() => appender.close().then(() => database.close()));
    let [last, now] = [0, 0];
    const clock = vi.spyOn(performance, "now").mockImplementation(() => (now += 2));
    onTestFinished(() => clock.mockRestore());
    async function isOnThread(bytes: number) {
      const [expected, events] = [last === 0 ? "" : `h${last}`, Buffer.alloc(bytes, "x")];
      const written = appender.append([
        { pool: "p", first: ++last, last, hash: `h${last}`, events, facts: null, expected },
      ]);
      expect(await written).toEqual([true]);
      return written instanceof Promise;
    }
    for (let count = 0; count < 64; count += 1) expect(await isOnThread(100)).toBe(false);
    await vi.waitUntil(() => isOnThread(40_000), { timeout: 20_000 });
    expect(await isOnThread(100)).toBe(false);
  });

  test("keeps the order of appends, reports a conflict and a failure, and finishes them before it closes", async () => {
    const path = createLedgerPath();
    const ledger = openHandle(path);
    const writer = new SqliteWriter(path);
    await expect.poll(() => writer.isReady).toBe(true);
    const append = (last: number, expected: string) =>
      writer.append([
        { pool: "p", first: last, last, hash: `h${last}`, events: Buffer.from("é"), facts: null, expected },
      ]);
    const outcomes = Promise.allSettled([
      append(1, ""),
      append(2, "h1"),
      append(3, "h1"),
      append(1, "h2"),
      append(3, "h2"),
    ]);
    await writer.close();
    expect(
      (await outcomes).map((outcome) =>
        outcome.status === "fulfilled" ? outcome.value.areWritten[0] : outcome.reason.message,
      ),
    ).toEqual([true, true, false, expect.stringMatching(/^UNIQUE constraint failed/), true]);
    expect(await ledger.readHead("p")).toEqual({ position: 3, hash: "h3" });
  });

  test("writes each row of a group with its own events", async () => {
    const path = createLedgerPath();
    openHandle(path);
    const writer = new SqliteWriter(path);
    const createRow = (pool: string, expected = "") => ({
      pool,
      first: 1,
      last: 1,
      hash: "h",
      events: Buffer.from(pool),
      facts: null,
      expected,
    });
    expect((await writer.append([createRow("a"), createRow("bb", "other"), createRow("ccc")])).areWritten).toEqual([
      true,
      false,
      true,
    ]);
    await writer.close();
    const database = new DatabaseSync(path, { timeout: 5_000 });
    onTestFinished(() => database.close());
    expect(database.prepare("SELECT stream, events FROM commits").all().map(Object.values)).toEqual([
      ["a", "a"],
      ["ccc", "ccc"],
    ]);
  });

  test("does not retain written buffers", async () => {
    const path = createLedgerPath();
    openHandle(path);
    const writer = new SqliteWriter(path);
    onTestFinished(() => writer.close());
    const events = Buffer.alloc(200_000, "x");
    const before = process.memoryUsage().arrayBuffers;
    for (let last = 1; last <= 50; last += 1) {
      const expected = last === 1 ? "" : `h${last - 1}`;
      await writer.append([{ pool: "p", first: last, last, hash: `h${last}`, events, facts: null, expected }]);
    }
    expect(process.memoryUsage().arrayBuffers - before).toBeLessThan(5 * events.length);
  });

  test("handles appends only while the disk is slow", async () => {
    const ledger = openHandle(createLedgerPath());
    const threadAppend = vi.spyOn(SqliteWriter.prototype, "append");
    let now = 0;
    const slowDisk = vi.spyOn(performance, "now").mockImplementation(() => (now += 5));
    onTestFinished(() => void vi.restoreAllMocks());
    const commits: unknown[] = [];
    while (threadAppend.mock.calls.length === 0) {
      commits.push(...(await appendCommits(ledger, "p", [commits.length])));
      await new Promise(setImmediate);
    }

    slowDisk.mockReturnValue(0);
    threadAppend.mockRestore();
    const append = Reflect.get(SqliteWriter.prototype, "append");
    const fastAppend = vi.spyOn(SqliteWriter.prototype, "append").mockImplementation(async function (
      this: unknown,
      rows,
    ) {
      return { ...(await append.call(this, rows)), durationMs: 0 };
    });
    commits.push(...(await appendCommits(ledger, "p", ...Array.from({ length: 40 }, (_, index) => [index]))));
    expect(fastAppend.mock.calls.length).toBeLessThan(30);
    expect(await readCommits(ledger, "p")).toEqual(commits);
  });

  test("checkpoints the WAL into the file", async () => {
    const path = createLedgerPath();
    await appendCommits(openHandle(path), "p", ["x".repeat(500_000)]);
    expect(statSync(path).size).toBeLessThan(500_000);
    const writer = new SqliteWriter(path);
    writer.checkpointWal();
    await writer.close();
    expect(statSync(path).size).toBeGreaterThan(500_000);
  });

  test("does not recreate a deleted ledger", async () => {
    const path = createLedgerPath();
    const writer = new SqliteWriter(path);
    await writer.close();
    expect([writer.isReady, existsSync(path)]).toEqual([false, false]);
  });
});
