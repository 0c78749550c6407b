// The conformance suite for `Ledger`. Each implementation's test file runs it, and `removal-conformance.ts` too.
import { hash, randomUUID } from "node:crypto";
import { expect, test } from "vitest";
import { decodeCommit, decodeUntypedCommit } from "../../../src/storage/ledger/chain.ts";
import { CommitBuilder } from "../../../src/storage/ledger/commit-builder.ts";
import { toEventRecords } from "../../../src/storage/ledger/event-records.ts";
import {
  ACCESS_STREAM,
  EMPTY_HEAD,
  getSnapshotStream,
  LedgerConflictError,
  toHead,
} from "../../../src/storage/ledger/ledger.ts";
import type { Head, Ledger } from "../../../src/storage/ledger/ledger.ts";
import { hasHistory } from "../../../src/storage/ledger/lookups.ts";
import { systemRandom } from "../../../src/platform/random.ts";
import { assembleCommits, readRecords } from "../../support/records.ts";

/** Builds a commit with one event for each of `inputs`. An `undefined` input gives an event without a payload. */
export function buildCommit(after: Head, ...inputs: unknown[]) {
  const builder = new CommitBuilder(after, Date.UTC(2027, 0, 1), systemRandom);
  for (const input of inputs) {
    builder.add(
      {
        type: "ExecutionQueued",
        data: { tenantId: "t", executionId: randomUUID(), pipeline: "p", executionClass: 1, status: "queued" },
        payload: input === undefined ? undefined : JSON.stringify({ input }),
      },
      "c1",
      { subject: "test" },
    );
  }
  return builder.seal();
}

/** Like `buildCommit`, in format 1. */
export function buildFormat1Commit(after: Head, ...inputs: unknown[]) {
  let previousHash = after.hash;
  const records = toEventRecords(buildCommit(after, ...inputs)).map((record) => {
    const body = record.body.replace(',"format":2', "");
    previousHash = hash("sha256", previousHash + body);
    return { ...record, body, hash: previousHash };
  });
  return assembleCommits(records, after)[0]!;
}

export const FORMATS = [
  { format: 1, build: buildFormat1Commit },
  { format: 2, build: buildCommit },
];

/** Builds consecutive commits, one for each of `batches`. */
export function buildCommits(after: Head, batches: unknown[][], build = buildCommit) {
  let head = after;
  return batches.map((inputs) => (head = build(head, ...inputs)));
}

export const readCommits = (ledger: Pick<Ledger, "read">, pool: string, after = 0) =>
  Array.fromAsync(ledger.read(pool, after));

export const createPoolName = () => `pool-${randomUUID()}`;

export async function appendCommits(ledger: Ledger, pool: string, ...batches: unknown[][]) {
  const commits = buildCommits(await ledger.readHead(pool), batches);
  for (const commit of commits) await ledger.append(pool, commit);
  return commits;
}

/** `setUp` runs inside each test. It returns a function that opens handles on one store, and closes them when the test ends. */
export function defineConformanceTests(setUp: () => Promise<() => Promise<Ledger>>) {
  const openHandle = async () => (await setUp())();

  test("an unknown pool is empty", async () => {
    const [ledger, pool] = [await openHandle(), createPoolName()];
    expect(await ledger.readHead(pool)).toEqual(EMPTY_HEAD);
    expect(await ledger.readStart(pool)).toEqual(EMPTY_HEAD);
    expect(await ledger.listSnapshotIds(pool)).toEqual([]);
    expect(await readCommits(ledger, pool)).toEqual([]);
    expect(await ledger.listPools()).not.toContain(pool);
  });

  test("another handle reads back every byte, commit by commit", async () => {
    const [open, pool] = [await setUp(), createPoolName()];
    const edgeCases = ["\0\t\n\r", "é😀\u2028", "\ud800", JSON.parse('{"__proto__":1,"2":2,"a":1e21}'), null, ""];
    const commits = await appendCommits(await open(), pool, edgeCases, [undefined], [1, undefined, 3]);
    const reader = await open();
    expect(await readCommits(reader, pool)).toEqual(commits);
    expect(await reader.readHead(pool)).toEqual(toHead(commits[2]!));
    const events = (await readCommits(reader, pool)).flatMap((commit) => decodeCommit(commit));
    expect(events.map(({ position }) => position)).toEqual([1, 2, 3, 4, 5, 6, 7, 8, 9, 10]);
  });

  test("a read starts with the whole commit that contains the next position", async () => {
    const [ledger, pool] = [await openHandle(), createPoolName()];
    const commits = await appendCommits(ledger, pool, [1, 2, 3], [4], [5, 6]);
    expect(await readCommits(ledger, pool, 1)).toEqual(commits);
    expect(await readCommits(ledger, pool, 3)).toEqual(commits.slice(1));
    expect(await readCommits(ledger, pool, 5)).toEqual(commits.slice(2));
    expect(await readCommits(ledger, pool, 6)).toEqual([]);
    expect(await readCommits(ledger, pool, 99)).toEqual([]);
  });

  test("a history continues from format 1 in format 2, and is read from any position", async () => {
    const [open, pool] = [await setUp(), createPoolName()];
    const [writer, reader] = [await open(), await open()];
    const commits = buildCommits(EMPTY_HEAD, [[1, undefined, "é\t"], [undefined], [5, 6]], buildFormat1Commit);
    for (const commit of commits) await writer.append(pool, commit);
    commits.push(...(await appendCommits(writer, pool, [7, 8], [9])));
    expect(await readCommits(reader, pool)).toEqual(commits);
    const records = commits.flatMap(toEventRecords);
    for (let after = 0; after <= records.length; after += 1) {
      expect(await readRecords(reader, pool, after)).toEqual(records.slice(after));
      for (const commit of await readCommits(reader, pool, after)) decodeCommit(commit);
    }
    expect(await hasHistory(reader, pool, records[1]!)).toBe(true);
    expect(await hasHistory(reader, pool, { position: 2, hash: records[2]!.hash })).toBe(false);
  });

  test("a long history of small commits is read in order", async () => {
    const [ledger, pool] = [await openHandle(), createPoolName()];
    const commits = buildCommits(
      EMPTY_HEAD,
      Array.from({ length: 700 }, (_, index) => [index]),
    );
    await ledger.append(pool, ...commits);
    expect(await readCommits(ledger, pool)).toEqual(commits);
    expect(await readCommits(ledger, pool, 333)).toEqual(commits.slice(333));
  });

  test.for(FORMATS)("one append takes several commits of format $format, and is idempotent", async ({ build }) => {
    const [ledger, pool] = [await openHandle(), createPoolName()];
    const commits = buildCommits(EMPTY_HEAD, [[1, 2], [3], [undefined, 5]], build);
    await ledger.append(pool, ...commits);
    await ledger.append(pool, ...commits);
    expect(await readCommits(ledger, pool)).toEqual(commits);
  });

  test("an append of several commits writes none if only its first is already stored", async () => {
    const [ledger, pool] = [await openHandle(), createPoolName()];
    const commits = buildCommits(EMPTY_HEAD, [[1], [2], [3]]);
    await ledger.append(pool, commits[0]!);
    await expect(ledger.append(pool, ...commits)).rejects.toThrow(LedgerConflictError);
    expect(await readCommits(ledger, pool)).toEqual(commits.slice(0, 1));
  });

  test("a snapshot's stream is listed only by its pool", async () => {
    const open = await setUp();
    const [writer, reader] = [await open(), await open()];
    await appendCommits(writer, "p", [1]);
    const commits = await appendCommits(writer, getSnapshotStream("p", "0001-a"), [1, 2], [3]);
    await appendCommits(writer, getSnapshotStream("p", "0002-b"), [1]);
    await appendCommits(writer, getSnapshotStream("p-0001", "0003-c"), [1]);
    expect([await reader.listStreams(), await reader.listPools()]).toEqual([["p"], ["p"]]);
    expect((await reader.listSnapshotIds("p")).sort()).toEqual(["0001-a", "0002-b"]);
    expect(await reader.listSnapshotIds("p-0001")).toEqual(["0003-c"]);
    expect(await reader.listSnapshotIds("P")).toEqual([]);
    expect(await readCommits(reader, getSnapshotStream("p", "0001-a"))).toEqual(commits);
  });

  test("an append anywhere but at the head conflicts and writes nothing", async () => {
    const [ledger, pool] = [await openHandle(), createPoolName()];
    const commits = await appendCommits(ledger, pool, [1], [2]);
    for (const expected of [EMPTY_HEAD, toHead(commits[0]!), { position: 7, hash: "0".repeat(64) }]) {
      await expect(ledger.append(pool, buildCommit(expected, 3, 4))).rejects.toThrow(LedgerConflictError);
    }
    expect(await readCommits(ledger, pool)).toEqual(commits);
  });

  test("an append at the head's position but after another hash conflicts", async () => {
    const [ledger, pool] = [await openHandle(), createPoolName()];
    const commits = await appendCommits(ledger, pool, [1, 2]);
    const expected = { position: 2, hash: "0".repeat(64) };
    await expect(ledger.append(pool, buildCommit(expected, 3))).rejects.toThrow(LedgerConflictError);
    expect(await readCommits(ledger, pool)).toEqual(commits);
  });

  test("a writer sees the append of another handle, and conflicts with it", async () => {
    const [open, pool] = [await setUp(), createPoolName()];
    const [first, second, other] = [await open(), await open(), await open()];
    const stale = toHead((await appendCommits(first, pool, [1]))[0]!);
    await appendCommits(second, pool, [2]);
    await expect(first.append(pool, buildCommit(stale, 2))).rejects.toThrow(LedgerConflictError);
    const [latest] = await appendCommits(other, pool, [3]);
    expect(await second.readHead(pool)).toEqual(toHead(latest!));
  });

  test("a payload keeps the digits, key order and escapes that parsing it would change", async () => {
    const [ledger, pool] = [await openHandle(), createPoolName()];
    const builder = new CommitBuilder(EMPTY_HEAD, 0, systemRandom);
    const data = { tenantId: "é😀", executionId: "e", pipeline: "p", executionClass: 1, status: "queued" } as const;
    const payload = '{"input": {"b":9007199254740993,"2":1.0,"1":"\\u00e9","b":-0}}';
    builder.add({ type: "ExecutionQueued", data, payload }, '","payload":"é', { subject: "test" });
    const commit = builder.seal();
    await ledger.append(pool, commit);
    expect(await readCommits(ledger, pool)).toEqual([commit]);
  });

  test("a retried append succeeds without writing, but only while it is the head", async () => {
    const [ledger, pool] = [await openHandle(), createPoolName()];
    const [first] = await appendCommits(ledger, pool, [1, 2]);
    await ledger.append(pool, first!);
    expect(await readCommits(ledger, pool)).toEqual([first]);
    await appendCommits(ledger, pool, [3]);
    await expect(ledger.append(pool, first!)).rejects.toThrow(LedgerConflictError);
  });

  test("exactly one of several concurrent appends succeeds", async () => {
    const [open, pool] = [await setUp(), createPoolName()];
    const ledgers = [await open(), await open(), await open()];
    const commits = ledgers.map((_, index) => buildCommit(EMPTY_HEAD, index, index));
    const results = await Promise.allSettled(ledgers.map((ledger, index) => ledger.append(pool, commits[index]!)));
    const winners = commits.filter((_, index) => results[index]!.status === "fulfilled");
    expect(winners).toHaveLength(1);
    expect(await readCommits(ledgers[0]!, pool)).toEqual(winners);
  });

  test("pools are separate, also where names differ only in case", async () => {
    const [ledger, pool] = [await openHandle(), createPoolName()];
    const upper = pool.toUpperCase();
    const [lowerCommits, upperCommits] = [
      await appendCommits(ledger, pool, [1]),
      await appendCommits(ledger, upper, [2, 3]),
    ];
    expect(await readCommits(ledger, pool)).toEqual(lowerCommits);
    expect(await readCommits(ledger, upper)).toEqual(upperCommits);
    expect((await ledger.listPools()).filter((name) => name.toLowerCase() === pool)).toEqual([upper, pool]);
  });

  test("the access stream has its own event types, and is listed as a stream but not as a pool", async () => {
    const open = await setUp();
    const [writer, reader] = [await open(), await open()];
    const poolCommits = await appendCommits(writer, "access", [1]);
    expect(await reader.listStreams()).toEqual(["access"]);
    const builder = new CommitBuilder<{ type: "Revoked"; data: { id: string } }>(EMPTY_HEAD, 0, systemRandom);
    builder.add({ type: "Revoked", data: { id: "t1" } }, "c1", { subject: "test" });
    const commit = builder.seal();
    await writer.append(ACCESS_STREAM, commit);
    await expect(writer.append(ACCESS_STREAM, buildCommit(EMPTY_HEAD, 1))).rejects.toThrow(LedgerConflictError);

    expect(await reader.listStreams()).toEqual([ACCESS_STREAM, "access"]);
    expect(await reader.listPools()).toEqual(["access"]);
    expect(await reader.readHead(ACCESS_STREAM)).toEqual(toHead(commit));
    expect(await readCommits(reader, ACCESS_STREAM)).toEqual([commit]);
    expect(await readCommits(reader, "access")).toEqual(poolCommits);
    expect(decodeUntypedCommit(commit)).toMatchObject([{ type: "Revoked", data: { id: "t1" } }]);
  });

  test("a commit of 900 KiB is appended, as few events or as many", async () => {
    const [ledger, pool] = [await openHandle(), createPoolName()];
    const commits = await appendCommits(
      ledger,
      pool,
      ["x".repeat(500 * 1024), "y".repeat(398 * 1024)],
      Array(1500).fill(1),
    );
    expect(await readCommits(ledger, pool)).toEqual(commits);
  });

  test("a follower gets the existing commits, then those of another handle, until it aborts", async () => {
    const [open, pool] = [await setUp(), createPoolName()];
    const [writer, reader] = [await open(), await open()];
    const abortController = new AbortController();
    const follower = reader.follow(pool, 0, abortController.signal)[Symbol.asyncIterator]();
    for (const inputs of [[1, 2], [3]]) {
      const next = follower.next();
      const [commit] = await appendCommits(writer, pool, inputs);
      expect((await next).value).toEqual(commit);
    }
    const last = follower.next();
    abortController.abort();
    expect((await last).done).toBe(true);
  });

  test("a history is identified by its hash", async () => {
    const [ledger, pool] = [await openHandle(), createPoolName()];
    const [commit] = await appendCommits(ledger, pool, [1, 2, 3]);
    expect(await hasHistory(ledger, pool, { position: 2, hash: commit!.hash })).toBe(true);
    expect(await hasHistory(ledger, pool, { position: 2, hash: "0".repeat(64) })).toBe(false);
    expect(await hasHistory(ledger, pool, { position: 4, hash: commit!.hash })).toBe(false);
  });

  test("the flag of an unfinished import is visible to other handles", async () => {
    const [open, pool] = [await setUp(), createPoolName()];
    const [writer, reader] = [await open(), await open()];
    expect(await reader.isImporting(pool)).toBe(false);
    await writer.setImporting(pool, true);
    expect(await reader.isImporting(pool)).toBe(true);
    expect(await reader.readHead(pool)).toEqual(EMPTY_HEAD);
    await writer.setImporting(pool, false);
    expect(await reader.isImporting(pool)).toBe(false);
  });
}
