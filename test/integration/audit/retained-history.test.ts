// `audit verify` and `audit show` on histories with snapshots, trims, expired content and erasures.
import { describe, expect, test, vi } from "vitest";
import { formatHead } from "../../../src/audit/history.ts";
import { verifyPool } from "../../../src/audit/verify-pool.ts";
import { removePayloads } from "../../../src/storage/ledger/chain.ts";
import { getSnapshotStream } from "../../../src/storage/ledger/ledger.ts";
import type { Snapshot } from "../../../src/storage/snapshots/format.ts";
import { readSnapshot } from "../../../src/storage/snapshots/read.ts";
import { writeSnapshot } from "../../../src/storage/snapshots/write.ts";
import { runCli } from "../../support/processes.ts";
import { createPoolWithRemovals, RetainedPool, RETENTION_MS } from "../../support/retained-pool.ts";

const verify = ({ ledger }: RetainedPool, options = {}) => verifyPool(ledger, "etl", options);
const createFailure = (rule: string, position: number, problem: RegExp) => ({
  ok: false,
  rule,
  position,
  problem: expect.stringMatching(problem),
});

/** Writes a changed copy of `snapshot`, with a valid chain. */
async function forgeSnapshot(pool: RetainedPool, snapshot: Snapshot, change: (content: any) => unknown) {
  const chunks = await Array.fromAsync(readSnapshot(pool.ledger, "etl", snapshot));
  const { head, at, ledgerId, restores } = snapshot;
  const content = {
    header: { head, at, ledgerId, restores },
    rows: chunks.flatMap(({ rows }) => rows),
    payloads: chunks.flatMap(({ payloads }) => payloads),
  };
  change(content);
  return writeSnapshot(pool.writeOptions, content);
}

const deleteSnapshot = ({ ledger }: RetainedPool, { snapshotId }: Snapshot) =>
  ledger.deleteStream(getSnapshotStream("etl", snapshotId));

async function removeUnrecorded({ ledger }: RetainedPool, stream: string, text: string) {
  const { position } = await ledger.readHead(stream);
  const rewritePayloads = (commit: any) => removePayloads(commit, ({ payload }) => payload!.includes(text));
  await ledger.redact(stream, { ranges: [[1, position]], rewritePayloads });
}

test("the command verifies a history after each kind of removal, and shows what was removed", async () => {
  const { pool, trimmed } = await createPoolWithRemovals();
  const [{ head }, start] = [pool.driver, trimmed.head.position];
  const runAudit = (...args: string[]) => runCli(["audit", ...args, "--ledger", pool.location]);
  const [whole, continued, passed, shown] = await Promise.all([
    runAudit("verify"),
    runAudit("verify", "--from", formatHead(head), "--json"),
    runAudit("verify", "--head", formatHead(pool.driver.history[4]!)),
    runAudit("show", "--tenant", "zeta", "--execution", "late"),
  ]);
  expect(whole).toMatchObject({ code: 0 });
  expect(whole.stdout).toMatch(
    new RegExp(
      `^etl: ok, ${head.position - start} events after position ${start}, .* 2 snapshots recomputed, 2 payloads removed\n`,
    ),
  );
  expect(JSON.parse(continued.stdout).pools).toMatchObject([{ ok: true, after: { position: head.position - 1 } }]);
  expect(passed).toMatchObject({ code: 1, stdout: expect.stringMatching(/\(trimmed\).*retention has deleted/) });
  expect(shown.stdout).toMatch(/ExecutionQueued .*\(payload removed\)/);
  expect(shown.stderr).toContain(`up to position ${start}`);
});

test("every head from the start on verifies after an erasure and an expiry, and an earlier one is trimmed", async () => {
  const { pool, trimmed } = await createPoolWithRemovals();
  for (const { position, hash } of pool.driver.history) {
    const expected = position < trimmed.head.position ? { ok: false, rule: "trimmed" } : { ok: true };
    for (const isContinued of [false, true])
      expect(await verify(pool, { noted: { position, hash }, isContinued })).toMatchObject(expected);
  }
  for (const { position } of [trimmed.head, pool.driver.head]) {
    const noted = { position, hash: "0".repeat(64) };
    for (const isContinued of [false, true])
      expect(await verify(pool, { noted, isContinued })).toMatchObject({ ok: false, rule: "head", position });
  }
});

describe("a continued check", () => {
  test("reads nothing before the last snapshot that the noted head records", async () => {
    const pool = await RetainedPool.create();
    const base = await pool.takeSnapshot();
    pool.driver.submit("acme", "between");
    const noted = pool.driver.head;
    // It is at the noted position, but its record is later, so no earlier check has seen it.
    await pool.takeSnapshot();
    const read = vi.spyOn(pool.ledger, "read");
    expect(await verify(pool, { noted, isContinued: true })).toMatchObject({ after: base.head, snapshots: 1 });
    const positions = read.mock.calls.filter(([stream]) => stream === "etl").map(([, after]) => after);
    expect(Math.min(...positions)).toBeGreaterThanOrEqual(base.head.position - 1);
  });

  test("accepts a retry of an execution that had finished before it", async () => {
    const pool = await RetainedPool.create();
    pool.driver.submit("acme", "again", { input: 1, delayMs: 1_000 });
    pool.driver.sendRequest("cancel", { tenantId: "acme", executionId: "again" });
    await pool.takeSnapshot();
    const noted = pool.driver.head;
    pool.driver.sendRequest("retry", { tenantId: "acme", executionId: "again" });
    await pool.sync();
    expect(await verify(pool, { noted, isContinued: true })).toMatchObject({ ok: true, after: expect.anything() });
  });
});

describe("a snapshot with a valid chain", () => {
  const findRow = ({ rows }: any, table: string) => rows.find((row: any) => row.table === table);

  test.each<[string, RegExp, (content: any) => unknown]>([
    ["a changed row", /table "progress"/, (content) => (findRow(content, "progress").row.lastToken += 1)],
    ["an omitted last row", /row /, ({ rows }) => rows.pop()],
    ["an added row", /"extra"/, ({ rows }) => rows.push({ table: "extra", key: "k", row: 1 })],
    ["a changed payload", /payload of event/, ({ payloads }) => (payloads[0].text = '{"input":"forged"}')],
    ["an omitted payload", /payload of event/, ({ payloads }) => payloads.pop()],
    ["a removed payload", /refers to is missing/, ({ payloads }) => (payloads.at(-1).text = undefined)],
    ["another time", /its header/, ({ header }) => (header.at += 1)],
  ])("and %s fails, although it is not recorded", async (_, problem, change) => {
    const pool = await RetainedPool.create();
    const snapshot = await pool.takeSnapshot();
    await forgeSnapshot(pool, snapshot, () => {});
    expect(await verify(pool)).toMatchObject({ ok: true, snapshots: 2 });
    await forgeSnapshot(pool, snapshot, change);
    expect(await verify(pool)).toEqual(createFailure("snapshot", snapshot.head.position, problem));
  });

  test("fails on the command's thread too", async () => {
    const pool = await RetainedPool.create();
    await pool.recordSnapshot(await forgeSnapshot(pool, await pool.takeSnapshot(), ({ rows }) => rows.pop()));
    const result = await runCli(["audit", "verify", "--ledger", pool.location]);
    expect(result).toMatchObject({ code: 1, stdout: expect.stringMatching(/\(snapshot\).*differs from the history/) });
  });

  test("fails if its digest is not the recorded one", async () => {
    const pool = await RetainedPool.create();
    const copy = await forgeSnapshot(pool, await pool.takeSnapshot(), () => {});
    await pool.recordSnapshot({ ...copy, digest: "0".repeat(64) });
    expect(await verify(pool)).toEqual(createFailure("snapshot", copy.head.position, /not the one that SnapshotTaken/));
  });

  test.each([false, true])("fails at the position of the base (isContinued: %s)", async (isContinued) => {
    const pool = await RetainedPool.create();
    const base = await (isContinued ? pool.takeSnapshot() : pool.trim());
    await forgeSnapshot(pool, base, (content) => (findRow(content, "progress").row.lastToken += 1));
    expect(await verify(pool, { noted: pool.driver.head, isContinued })).toEqual(
      createFailure("snapshot", base.head.position, /table "progress"/),
    );
  });

  test("does not replace the snapshot at the start", async () => {
    const pool = await RetainedPool.create();
    const snapshot = await pool.trim();
    await forgeSnapshot(pool, snapshot, () => {});
    expect(await verify(pool)).toMatchObject({ ok: true });
    await deleteSnapshot(pool, snapshot);
    expect(await verify(pool)).toEqual(createFailure("retention", snapshot.head.position, /no HistoryTrimmed/));
  });
});

describe("corruption", () => {
  test("a trim without its record", async () => {
    const pool = await RetainedPool.create();
    const { head } = await pool.takeSnapshot();
    await pool.ledger.trim("etl", head);
    for (const noted of [undefined, pool.driver.history[4]])
      expect(await verify(pool, { noted })).toEqual(createFailure("retention", head.position, /no HistoryTrimmed/));
  });

  test.each(["trimmed", "expired"] as const)("the loss of the snapshot at the %s position", async (name) => {
    const { pool, [name]: snapshot } = await createPoolWithRemovals();
    await deleteSnapshot(pool, snapshot);
    expect(await verify(pool)).toEqual(createFailure("snapshot", snapshot.head.position, /no snapshot|is missing/));
  });

  test("a missing payload after the last removal", async () => {
    const { pool } = await createPoolWithRemovals();
    await removeUnrecorded(pool, "etl", "acme-last");
    expect(await verify(pool)).toMatchObject({ ok: false, rule: "chain", problem: "its payload is missing" });
  });

  test.each(["history", "snapshot"])("an input of unfinished work that the %s lacks before an expiry", async (part) => {
    const { pool, expired } = await createPoolWithRemovals();
    await removeUnrecorded(
      pool,
      part === "history" ? "etl" : getSnapshotStream("etl", expired.snapshotId),
      "beta-waiting",
    );
    expect(await verify(pool)).toEqual(createFailure("snapshot", expired.head.position, /refers to is missing/));
  });

  test("a missing payload of the snapshot at the start", async () => {
    const pool = await RetainedPool.create();
    const { snapshotId, head } = await pool.trim();
    await removeUnrecorded(pool, getSnapshotStream("etl", snapshotId), "acme-cursor");
    expect(await verify(pool)).toEqual(createFailure("snapshot", head.position, /refers to is missing/));
  });
});

describe.each([
  ["HistoryTrimmed", "retentionMs", ({ snapshotId, head }: Snapshot) => ({ snapshotId, start: head })],
  [
    "ContentExpired",
    "contentRetentionMs",
    ({ snapshotId, head }: Snapshot) => ({ snapshotId, throughPosition: head.position }),
  ],
])("%s", (type, setting, createData) => {
  test.each<[string, RegExp | undefined, (pool: RetainedPool, snapshot: any) => unknown]>([
    ["after the period is valid", undefined, ({ driver }) => driver.advanceTime(1)],
    ["1 ms early fails", /is 59999 ms old/, () => {}],
    [
      "without its setting fails",
      /the pool has no/,
      ({ driver }) => driver.sendRequest("configure", { [setting]: null }),
    ],
    ["of an unrecorded snapshot fails", /no snapshot "x"/, (_, snapshot) => (snapshot.snapshotId = "x")],
  ])("%s", async (_, problem, prepare) => {
    const pool = await RetainedPool.create();
    const snapshot = await pool.takeSnapshot();
    pool.driver.advanceTime(RETENTION_MS - 1);
    prepare(pool, snapshot);
    await pool.record(type, createData(snapshot));
    const expected = problem ? createFailure("retention", pool.driver.head.position, problem) : { ok: true };
    expect(await verify(pool)).toMatchObject(expected);
  });
});

test("an execution id can be used again once a trim has passed its outcome, even if the events are still stored", async () => {
  const pool = await RetainedPool.create();
  const { snapshotId, head } = await pool.takeSnapshot();
  pool.driver.advanceTime(RETENTION_MS);
  await pool.record("HistoryTrimmed", { snapshotId, start: head });
  pool.driver.submit("acme", "a1");
  await pool.sync();
  expect(await verify(pool)).toMatchObject({ ok: true, executions: 3 });
});

test.each([
  ["a trim", (pool: RetainedPool) => pool.trim()],
  ["an expiry", (pool: RetainedPool) => pool.expire()],
  ["an erasure", (pool: RetainedPool) => pool.erase("acme")],
])("%s before any read of a running check does not fail it", async (_, remove) => {
  for (let readIndex = 0, isReached = true; isReached; readIndex += 1) {
    const pool = await RetainedPool.create();
    await pool.trim();
    pool.driver.submit("acme", "more", { input: 1 });
    await pool.takeSnapshot();
    let readCount = 0;
    isReached = false;
    const ledger = new Proxy(pool.ledger, {
      get: (target: any, name) =>
        name !== "read"
          ? target[name].bind(target)
          : async function* (stream: string, after: number) {
              if (readCount++ === readIndex) isReached = [await remove(pool)].length > 0;
              yield* target.read(stream, after);
            },
    });
    expect(await verifyPool(ledger, "etl"), `read ${readIndex}`).toMatchObject({ ok: true });
  }
});
