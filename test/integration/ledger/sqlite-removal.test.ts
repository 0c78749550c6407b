// What is left in the SQLite files after trims, redactions and deletions.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { copyFileSync, readdirSync, statSync } from "node:fs";
import { dirname, join } from "node:path";
import { DatabaseSync } from "node:sqlite";
import { expect, onTestFinished, test, vi } from "vitest";
import { systemClock } from "../../../src/platform/clock.ts";
import { selectValue } from "../../../src/platform/sqlite.ts";
import { toEventRecords } from "../../../src/storage/ledger/event-records.ts";
import { EMPTY_HEAD, getSnapshotStream, LedgerConflictError, toHead } from "../../../src/storage/ledger/ledger.ts";
import type { Commit, Head } from "../../../src/storage/ledger/ledger.ts";
import { SqliteLedger } from "../../../src/storage/ledger/sqlite/sqlite-ledger.ts";
import { encodeEvents } from "../../../src/storage/ledger/commit-row.ts";
import { createSeededRandom } from "../../support/seeded-random.ts";
import { executeSql } from "../../support/sqlite.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { appendCommits, buildCommit, buildCommits, buildFormat1Commit, readCommits } from "./conformance.ts";
import { applyRedaction, createRedaction } from "./removal-conformance.ts";

const RELEASED_LEDGER = join(import.meta.dirname, "../../fixtures/first-release/data/ledger.db");

/** Steps do not pause on it. */
const frozenClock = { ...systemClock, monotonicMs: () => 0 };

const createLedgerPath = () => join(createTempDir(), "ledger.db");

function openHandle(path: string, clock = frozenClock) {
  const ledger = new SqliteLedger(path, { clock });
  onTestFinished(() => ledger.close());
  return ledger;
}

/** Reads in another process, because closing a file would release this process's locks on it. */
async function readLedgerFiles(path: string) {
  const files = readdirSync(dirname(path)).map((name) => join(dirname(path), name));
  const chunks = await spawn("cat", files).stdout.toArray();
  return Buffer.concat(chunks).toString("latin1");
}

const findMarkers = (text: string) => new Set(text.match(/<id\d+>/g));
const listRange = (first: number, last: number) =>
  Array.from({ length: last - first + 1 }, (_, index) => first + index);
const buildLargeCommits = (after: Head, count: number) =>
  buildCommits(
    after,
    listRange(1, count).map((index) => [`<id${after.position + index}>`.repeat(1_500)]),
  );

function checkIntegrity(path: string) {
  using database = new DatabaseSync(path, { timeout: 5_000, returnArrays: true });
  expect(selectValue(database, "PRAGMA integrity_check")).toBe("ok");
}

/** Each payload repeats a unique marker, so that a search also finds a fragment of it. */
class RemovalFuzzer {
  readonly streams = new Map<string, { start: Head; commits: Commit[] }>();
  readonly #random;
  #markerCount = 0;

  constructor(seed: number) {
    this.#random = createSeededRandom(seed);
    for (const name of ["a", "b", "c"]) this.streams.set(name, { start: EMPTY_HEAD, commits: [] });
  }

  #buildCommit(after: Head, build = buildCommit) {
    const { nextInteger, pick } = this.#random;
    const createInput = () =>
      `<id${this.#markerCount++}>`.repeat(1 + nextInteger(pick([1, 15, 40, 40, 110, 110, 110, 1_500])));
    return build(after, ...Array.from({ length: 1 + nextInteger(3) }, createInput));
  }

  /** Adds rows to a format 1 file as its release did, and deletes one pool as an operator could. */
  writeFormat1Rows(path: string) {
    using database = new DatabaseSync(path);
    const insert = database.prepare("INSERT INTO commits VALUES (?, ?, ?, ?, CAST(? AS TEXT))");
    database.exec("BEGIN");
    for (let count = 0; count < 200; count += 1) {
      const name = this.#random.pick([...this.streams.keys(), "deleted"]);
      const commits = this.streams.get(name)?.commits ?? [];
      const commit = this.#buildCommit(commits.at(-1) ?? EMPTY_HEAD, buildFormat1Commit);
      const last = name === "deleted" ? count : commit.position;
      insert.run(name, commit.previous.position + 1, last, commit.hash, encodeEvents(commit));
      commits.push(commit);
    }
    database.exec("COMMIT; DELETE FROM commits WHERE pool = 'deleted'");
  }

  async runOperation(ledger: SqliteLedger) {
    const { nextInteger, pick } = this.#random;
    const [name, stream] = pick([...this.streams]);
    const { commits } = stream;
    const head = commits.at(-1) ?? stream.start;
    // An aborted compaction leaves rows in both tables for the next operations.
    const controller = new AbortController();
    const shouldAbort = nextInteger(2) === 0;
    const task = {
      signal: controller.signal,
      onProgress: (fraction: number) => shouldAbort && fraction > 0.8 && controller.abort("aborted"),
    };
    const ignoreAbort = (error: unknown) => expect(error).toBe("aborted");
    const choice = commits.length < 2 ? 0 : nextInteger(100);
    if (choice < 80) {
      commits.push(this.#buildCommit(head));
      await ledger.append(name, commits.at(-1)!);
    } else if (choice < 93) {
      const positions = listRange(stream.start.position + 1, head.position).filter(() => nextInteger(8) === 0);
      stream.commits = applyRedaction(commits, createRedaction(...positions));
      await ledger.redact(name, createRedaction(...positions), task).catch(ignoreAbort);
    } else if (choice < 97) {
      stream.start = toHead(commits.splice(0, 1 + nextInteger(commits.length >> 1)).at(-1)!);
      await ledger.trim(name, stream.start, task).catch(ignoreAbort);
    } else if (choice < 99) {
      commits.length -= 1 + nextInteger(commits.length >> 1);
      await ledger.transact((transaction) => transaction.truncate(name, commits.at(-1)!.position));
    } else {
      Object.assign(stream, { start: EMPTY_HEAD, commits: [] });
      await ledger.deleteStream(name, task).catch(ignoreAbort);
    }
  }
}

/** REMOVAL_RUNS overrides the number of seeds. An even seed starts from a format 1 file. */
const FUZZ_SEEDS = listRange(1, Number(process.env.REMOVAL_RUNS ?? 6));

test.for(FUZZ_SEEDS)("after a purge no file has a removed payload (seed %i)", async (seed) => {
  const [path, fuzzer] = [createLedgerPath(), new RemovalFuzzer(seed)];
  if (seed % 2 === 0) {
    copyFileSync(RELEASED_LEDGER, path);
    fuzzer.writeFormat1Rows(path);
  }
  const handles = [openHandle(path), openHandle(path)];
  for (let round = 0; round < 6; round += 1) {
    for (let count = 0; count < 120; count += 1) await fuzzer.runOperation(handles[count % 2]!);
    await handles[0]!.purge();
    const payloads = [...fuzzer.streams.values()].flatMap(({ commits }) => commits.flatMap(({ payloads }) => payloads));
    const found = findMarkers(await readLedgerFiles(path));
    expect(found.size).toBeGreaterThan(0);
    expect([...found.difference(findMarkers(payloads.join()))]).toEqual([]);
    for (const [name, { start, commits }] of fuzzer.streams)
      expect(await readCommits(handles[1]!, name, start.position)).toEqual(commits);
  }
  checkIntegrity(path);
});

test("a purge zeroes the pages that were freed in format 1", async () => {
  const path = createLedgerPath();
  copyFileSync(RELEASED_LEDGER, path);
  const row = `'deleted', 1, 1, '', replace(hex(zeroblob(500000)), '00', '<id1>')`;
  executeSql(path, `INSERT INTO commits VALUES (${row}); DELETE FROM commits WHERE pool = 'deleted'`);
  const ledger = openHandle(path);
  const commits = await readCommits(ledger, "etl");
  await appendCommits(ledger, "p", ["<id2>"]);
  expect(findMarkers(await readLedgerFiles(path))).toContain("<id1>");
  await ledger.purge();
  expect(findMarkers(await readLedgerFiles(path))).toEqual(new Set(["<id2>"]));
  expect(await readCommits(ledger, "etl")).toEqual(commits);
});

test("a purge waits for a reader of the write-ahead log, while appends continue", async () => {
  const path = createLedgerPath();
  const ledger = openHandle(path);
  await appendCommits(ledger, "p", ["<id1>"], ["<id2>"]);
  using reader = new DatabaseSync(path);
  reader.exec("BEGIN; SELECT * FROM commits");
  await ledger.redact("p", createRedaction(1));
  const onPurged = vi.fn<() => void>();
  const compacted = Promise.withResolvers();
  const purge = ledger.purge({ onProgress: compacted.resolve }).then(onPurged);
  await compacted.promise;
  await appendCommits(ledger, "p", ["<id3>"]);
  expect(findMarkers(await readLedgerFiles(path))).toContain("<id1>");
  expect(onPurged).not.toHaveBeenCalled();

  reader.exec("COMMIT");
  await purge;
  expect(findMarkers(await readLedgerFiles(path))).toEqual(new Set(["<id2>", "<id3>"]));
});

test("a purge fails if a reader never ends its transaction", async () => {
  const path = createLedgerPath();
  let nowMs = 0;
  const ledger = openHandle(path, {
    ...systemClock,
    monotonicMs: () => nowMs,
    setTimer: (_, callback) => ((nowMs += 10_000), systemClock.setTimer(0, callback)),
  });
  await appendCommits(ledger, "p", [1]);
  using reader = new DatabaseSync(path);
  reader.exec("BEGIN; SELECT * FROM commits");
  await expect(ledger.purge()).rejects.toMatchObject({
    code: "ledger_unavailable",
    message: expect.stringMatching(/open transaction/),
  });
});

test("a removal waits for another process's write lock without blocking the event loop", async () => {
  const path = createLedgerPath();
  const ledger = openHandle(path);
  const [first] = await appendCommits(ledger, "p", [1], [2]);
  using lock = new DatabaseSync(path);
  lock.exec("BEGIN IMMEDIATE");
  const trim = ledger.trim("p", first!);
  await new Promise(setImmediate);
  lock.exec("COMMIT");
  await trim;
  expect(await ledger.readStart("p")).toEqual(toHead(first!));
});

test.for(["trim", "redact"] as const)("under steady load with %s, the file stays flat", async (operation) => {
  const path = createLedgerPath();
  const ledger = openHandle(path);
  const [sizes, heads] = [[] as number[], [EMPTY_HEAD]];
  for (let pass = 0; pass < 30; pass += 1) {
    const commits = buildCommits(heads.at(-1)!, Array(10).fill(["x".repeat(30_000)]));
    await ledger.append("p", ...commits);
    heads.push(commits.at(-1)!);
    const expired = heads.at(-5) ?? EMPTY_HEAD;
    if (operation === "trim") await ledger.trim("p", expired);
    else await ledger.redact("p", createRedaction(...listRange(1, expired.position)));
    sizes.push(statSync(path).size);
  }
  expect(Math.max(...sizes.slice(10))).toBeLessThan(1.15 * Math.max(...sizes.slice(0, 10)));
});

test.for([1, 2])("a file that was created in format %i shrinks after most of it is removed", async (format) => {
  const path = createLedgerPath();
  if (format === 1) copyFileSync(RELEASED_LEDGER, path);
  const [ledger, otherHandle] = [openHandle(path), openHandle(path)];
  const commits = buildLargeCommits(EMPTY_HEAD, 400);
  await ledger.append("p", ...commits);
  await ledger.purge();
  const size = statSync(path).size;
  await ledger.trim("p", commits.at(-10)!);
  await ledger.purge();
  expect(statSync(path).size).toBeLessThan(size / 5);

  const appended = buildLargeCommits(commits.at(-1)!, 1);
  await otherHandle.append("p", ...appended);
  expect(await readCommits(otherHandle, "p", commits.at(-10)!.position)).toEqual([...commits.slice(-9), ...appended]);
  await otherHandle.trim("p", commits.at(-1)!);
  await otherHandle.purge();
  expect(findMarkers(await readLedgerFiles(path))).toEqual(new Set(["<id401>"]));
  checkIntegrity(path);
});

test("a removal whose record a restore has discarded changes nothing", async () => {
  const ledger = openHandle(createLedgerPath());
  const commits = await appendCommits(ledger, "p", [1], [2], [3]);
  const snapshot = await appendCommits(ledger, getSnapshotStream("p", "1-a"), [1]);
  const replacements = buildCommits(commits[0]!, [[4], [5]]);
  await ledger.transact(async (transaction) => {
    await transaction.truncate("p", 1);
    await transaction.append("p", ...replacements);
  });
  const task = { recordedAt: { pool: "p", head: commits[2]! } };
  const outcomes = await Promise.allSettled([
    ledger.redact("p", createRedaction(1), task),
    ledger.trim("p", commits[0]!, task),
    ledger.trim("p", commits[1]!),
    ledger.deleteStream(getSnapshotStream("p", "1-a"), task),
  ]);
  expect(outcomes).toMatchObject(Array(4).fill({ reason: expect.any(LedgerConflictError) }));
  expect(await readCommits(ledger, "p")).toEqual([commits[0], ...replacements]);
  expect(await readCommits(ledger, getSnapshotStream("p", "1-a"))).toEqual(snapshot);
});

test("a slow reader gets no payload that was removed while it was suspended", async () => {
  let nowMs = 0;
  const ledger = openHandle(createLedgerPath(), { ...systemClock, monotonicMs: () => nowMs });
  await appendCommits(ledger, "p", [1], [2], [3]);
  const payloads = [];
  for await (const commit of ledger.read("p", 0)) {
    payloads.push(toEventRecords(commit)[0]!.payload);
    if (commit.position === 2) await ledger.redact("p", createRedaction(3));
    nowMs += 1_000;
  }
  expect(payloads).toEqual(['{"input":1}', '{"input":2}', undefined]);
});

test("removals that are killed again and again lose nothing else, and finish when they are repeated", async () => {
  const path = createLedgerPath();
  const ledger = openHandle(path);
  const commits = buildLargeCommits(EMPTY_HEAD, 600);
  await ledger.append("p", ...commits);
  await ledger.append("deleted", ...commits.slice(0, 50));
  const redacted = listRange(301, 600).filter((position) => position % 2 === 0);
  const script = `
    import { SqliteLedger } from "#compiled/storage/ledger/sqlite/sqlite-ledger";
    import { removePayloads } from "#compiled/storage/ledger/chain";
    const ledger = new SqliteLedger(${JSON.stringify(path)});
    let stepCount = 0;
    const task = { onProgress: (fraction) => fraction < 1 && ++stepCount === Number(process.argv[1]) && console.log() };
    const rewritePayloads = (commit) => removePayloads(commit, ({ position }) => position % 2 === 0);
    await ledger.deleteStream("deleted", task);
    await ledger.trim("p", ${JSON.stringify(toHead(commits[299]!))}, task);
    await ledger.redact("p", { ranges: [[1, 600]], rewritePayloads }, task);
    await ledger.purge(task);`;
  let [killCount, exitCode] = [-1, null as number | null];
  while (exitCode === null) {
    killCount += 1;
    const child = spawn(process.execPath, ["--input-type=module", "-e", script, String(1 + 3 * killCount)]);
    child.stdout.once("data", () => child.kill("SIGKILL"));
    [exitCode] = await once(child, "exit");
    expect(await ledger.readHead("p")).toEqual(toHead(commits.at(-1)!));
  }
  expect([exitCode, killCount > 0, await ledger.listStreams()]).toEqual([0, true, ["p"]]);
  expect(await readCommits(ledger, "p", 300)).toEqual(applyRedaction(commits.slice(300), createRedaction(...redacted)));
  const kept = listRange(301, 600).filter((position) => position % 2 === 1);
  expect(findMarkers(await readLedgerFiles(path))).toEqual(new Set(kept.map((position) => `<id${position}>`)));
  checkIntegrity(path);
});
