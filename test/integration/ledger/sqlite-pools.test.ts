// Many pools in one SQLite file, whose concurrent calls are grouped.
import { readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { DatabaseSync } from "node:sqlite";
import { expect, onTestFinished, test, vi } from "vitest";
import { EMPTY_HEAD, toHead, LedgerConflictError } from "../../../src/storage/ledger/ledger.ts";
import { SqliteAppender } from "../../../src/storage/ledger/sqlite/sqlite-appender.ts";
import { SqliteLedger } from "../../../src/storage/ledger/sqlite/sqlite-ledger.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { appendCommits, buildCommit, readCommits } from "./conformance.ts";

/** Opens a ledger to which another pool has just appended, and builds a first commit for each of `poolCount` new pools. */
async function setUpPools(poolCount: number, inputChars = 1) {
  const path = join(createTempDir(), "ledger.db");
  const ledger = new SqliteLedger(path);
  onTestFinished(() => ledger.close());
  await appendCommits(ledger, "other", [0]);
  const appendSpy = vi.spyOn(SqliteAppender.prototype, "append");
  onTestFinished(() => appendSpy.mockRestore());
  const pools = Array.from({ length: poolCount }, (_, index) => `p${index}`);
  const commits = pools.map((pool) => buildCommit(EMPTY_HEAD, pool + "é".repeat(inputChars)));
  return {
    path,
    ledger,
    pools,
    commits,
    appendToEachPool: () => Promise.allSettled(pools.map((pool, index) => ledger.append(pool, commits[index]!))),
    getGroupSizes: () => appendSpy.mock.calls.map(([rows]) => rows.length),
  };
}

test.for([
  [20, 1, [20]],
  [300, 1, [256, 44]],
  [5, 100_000, [3, 2]],
] as const)("%i commits of %i characters are written in groups of %j", async ([count, chars, sizes]) => {
  const { ledger, pools, commits, appendToEachPool, getGroupSizes } = await setUpPools(count, chars);
  await appendToEachPool();
  expect(getGroupSizes()).toEqual(sizes);
  expect(await Promise.all(pools.map((pool) => readCommits(ledger, pool)))).toEqual(commits.map((commit) => [commit]));
  expect(await Promise.all(["none", ...pools].map((pool) => ledger.readHead(pool)))).toEqual([
    EMPTY_HEAD,
    ...commits.map(toHead),
  ]);
});

test("the append of the only active pool is not delayed", async () => {
  const { ledger, commits, appendToEachPool, getGroupSizes } = await setUpPools(2);
  await appendToEachPool();
  const [second] = await appendCommits(ledger, "p0", [2]);
  const appended = ledger.append("p0", buildCommit(toHead(second!), 3));
  expect(getGroupSizes()).toEqual([commits.length, 1, 1]);
  await appended;
});

test("one pool's conflict does not fail the other pools' appends", async () => {
  const { path, ledger, pools, commits, appendToEachPool } = await setUpPools(3);
  const otherWriter = new SqliteLedger(path);
  const [conflicting] = await appendCommits(otherWriter, "p1", ["conflicting"]);
  await otherWriter.close();
  const outcomes = (await appendToEachPool()).map((outcome) =>
    outcome.status === "rejected" ? outcome.reason : "written",
  );
  expect(outcomes).toEqual(["written", expect.any(LedgerConflictError), "written"]);
  expect(await Promise.all(pools.map((pool) => readCommits(ledger, pool)))).toEqual([
    [commits[0]],
    [conflicting],
    [commits[2]],
  ]);
});

test("one pool's corrupt page fails no other pool's call", async () => {
  const path = join(createTempDir(), "ledger.db");
  const pools = ["before", "corrupt", "after"];
  const writer = new SqliteLedger(path);
  const heads = [];
  // Each input is large enough to occupy its own page.
  for (const pool of pools)
    heads.push(toHead((await appendCommits(writer, pool, [`${pool}'s input`.padEnd(2_500)]))[0]!));
  await writer.close();
  const bytes = readFileSync(path);
  const pageOffset = Math.floor(bytes.indexOf("corrupt's input") / 4_096) * 4_096;
  writeFileSync(path, bytes.fill(0xff, pageOffset, pageOffset + 4_096));

  const ledger = new SqliteLedger(path);
  onTestFinished(() => ledger.close());
  await appendCommits(ledger, "other", [0]);
  const outcomes = [{ status: "fulfilled" }, { reason: { code: "ledger_damaged" } }, { status: "fulfilled" }];
  expect(await Promise.allSettled(pools.map((pool) => ledger.readHead(pool)))).toMatchObject(outcomes);
  const appends = heads.map((head, index) => ledger.append(pools[index]!, buildCommit(head, 2)));
  expect(await Promise.allSettled(appends)).toMatchObject(outcomes);
  expect([(await ledger.readHead("before")).position, (await ledger.readHead("after")).position]).toEqual([2, 2]);
});

test("a locked file is waited for once, not by each pool, and the next group is written", async () => {
  const { path, ledger, pools, appendToEachPool, getGroupSizes } = await setUpPools(3);
  const lock = new DatabaseSync(path, { timeout: 5_000 });
  lock.exec("BEGIN IMMEDIATE");
  const failed = { reason: { code: "ledger_unavailable" } };
  expect([await appendToEachPool(), getGroupSizes()]).toMatchObject([[failed, failed, failed], [3]]);

  lock.close();
  await appendToEachPool();
  expect(await ledger.listPools()).toEqual(["other", ...pools]);
});

test("deleting the file fails every pending call", async () => {
  const { path, ledger, appendToEachPool } = await setUpPools(2);
  const [appends, heads] = [appendToEachPool(), Promise.allSettled([ledger.readHead("p0"), ledger.readHead("p1")])];
  rmSync(path);
  const failed = { status: "rejected", reason: { code: "ledger_not_found" } };
  expect([...(await appends), ...(await heads)]).toMatchObject([failed, failed, failed, failed]);
});

test("closing finishes the pending calls", async () => {
  const { ledger, appendToEachPool } = await setUpPools(2);
  const [appends, head] = [appendToEachPool(), ledger.readHead("none")];
  await ledger.close();
  expect([await appends, await head]).toMatchObject([[{ status: "fulfilled" }, { status: "fulfilled" }], EMPTY_HEAD]);
});
