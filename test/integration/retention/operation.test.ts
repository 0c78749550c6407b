// Retention with a real broker and a ledger file: under load, through the CLI and HTTP, and after a fault.
import { cpSync } from "node:fs";
import { join } from "node:path";
import { randomBytes } from "node:crypto";
import { connect } from "leasehold";
import { expect, onTestFinished, test, vi } from "vitest";
import { findFilesContaining } from "../../support/markers.ts";
import { getInboxPrefix, getRequestSubject } from "../../../src/protocol/subjects.ts";
import { removePayloads } from "../../../src/storage/ledger/chain.ts";
import { LedgerError } from "../../../src/storage/ledger/ledger.ts";
import { SqliteLedger } from "../../../src/storage/ledger/sqlite/sqlite-ledger.ts";
import { startTestBroker } from "../../support/broker.ts";
import { startObservedController } from "../../support/observed-controller.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";
import { runCli, startServe } from "../../support/processes.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { keepLedgerInFile } from "../../support/test-ledger.ts";
import { runForJson, runForLines, runInProcess, startCliRig } from "../cli/run-in-process.ts";
import { measureLedgerBytes, withLedger } from "./ledger-files.ts";

const WORK = { tenantId: "acme", pipeline: "sync" };

async function startObservedPool(dataDir?: string) {
  const { connection } = await startTestBroker();
  const controller = await startObservedController({ connection, dataDir });
  const client = await connect({ ...connection, requestTimeoutMs: 2_000 });
  onTestFinished(() => client.close());
  await client.pool("etl").configure();
  return { controller, connection, pool: client.pool("etl") };
}

test("under load the ledger file stays flat, and a follower gets every event or cursor_expired", async () => {
  keepLedgerInFile();
  const rig = await startRig({ retentionMs: 300, contentRetentionMs: 100 });
  const { pool, dataDir } = rig;
  await rig.startMember({ slots: 4, work: () => "done" });
  const following = new AbortController();
  let expiryCount = 0;
  const followed = (async () => {
    for (let after: string | undefined, position = 0; !following.signal.aborted;) {
      try {
        for await (const event of pool.events({ after, payloads: true, follow: true, signal: following.signal })) {
          expect(event.position).toBe((position += 1));
          // Falls behind a trim.
          if (event.position === 1)
            await expect.poll(async () => (await pool.info()).trimmedThrough).toBeGreaterThan(100);
        }
      } catch (error: any) {
        if (error.code !== "cursor_expired") throw error;
        [after, position, expiryCount] = [
          error.resumeCursor,
          Number(error.resumeCursor.split(":")[1]),
          expiryCount + 1,
        ];
      }
    }
  })();

  let [writtenBytes, maxFileBytes, trimmedThrough] = [0, 0, 0];
  for (let trimCount = 0; trimCount < 8;) {
    const input = randomBytes(20_000).toString("base64");
    await pool.result(await pool.submit({ ...WORK, input }));
    writtenBytes += 20_000;
    maxFileBytes = Math.max(maxFileBytes, measureLedgerBytes(dataDir));
    const info = await pool.info();
    if (info.trimmedThrough > trimmedThrough) [trimCount, trimmedThrough] = [trimCount + 1, info.trimmedThrough];
  }
  following.abort();
  await followed;
  expect(expiryCount).toBeGreaterThan(0);
  expect(maxFileBytes).toBeLessThan(writtenBytes * 0.75);
  await rig.stopController();
  expect((await withLedger(dataDir, (ledger) => ledger.listSnapshotIds("etl"))).length).toBeLessThan(6);
  expect(await runCli(["audit", "verify", "--data", dataDir])).toMatchObject({ code: 0, stderr: "" });
});

test("expired content leaves the leader's files before compact resolves, and then a standby's", async () => {
  const { env, connection } = await startTestBroker();
  const [leaderDir, standbyDir] = [createTempDir(), createTempDir()];
  const ledger = join(leaderDir, "ledger.db");
  await startServe(env, leaderDir, "--ledger", ledger);
  const client = await connect(connection);
  onTestFinished(() => client.close());
  const pool = client.pool("etl");
  await pool.configure();
  await startServe(env, standbyDir, "--ledger", ledger);
  const ref = await pool.submit({ ...WORK, input: "expiring-marker" });
  const findContent = (dataDir: string) => findFilesContaining(dataDir, "expiring-marker");
  for (const dataDir of [leaderDir, standbyDir])
    await expect.poll(() => findContent(dataDir)).toContainEqual(expect.stringMatching(/^projections/));

  await pool.cancel(ref);
  await pool.configure({ contentRetentionMs: 1 });
  await pool.compact();
  expect(findContent(leaderDir)).toEqual([]);
  await expect.poll(() => findContent(standbyDir)).toEqual([]);
});

test("the CLI sets the periods, compacts, and names the cursor to resume after", async () => {
  const { pool } = await startCliRig();
  await pool.cancel(await pool.submit(WORK));
  const [{ cursor }] = (await readAllEvents(pool)) as [any];
  expect(await runForLines("ledger compact")).toEqual([
    "etl: history has no limit; none has been removed",
    "to set a limit: leasehold pool set etl --retention 90d",
  ]);
  const { settings } = await runForJson("pool set etl --retention 90d --content-retention 12h");
  expect(settings).toMatchObject({ retentionMs: 90 * 86_400_000, contentRetentionMs: 12 * 3_600_000 });

  await runForJson("pool set etl --retention 1ms --content-retention default");
  expect(await runForLines("ledger compact --pool etl")).toEqual([
    expect.stringMatching(/^etl: history is kept for 1ms; removed through event \d+$/),
  ]);
  await runForJson("pool set etl --retention default");
  await pool.compact();
  const { code, stderr } = await runInProcess("events --after", cursor);
  expect([code, stderr]).toEqual([1, expect.stringContaining("retention has deleted")]);
  const [firstLine] = await runForLines("events --json --after", /resume after (\S+)/.exec(stderr)![1]!);
  expect(JSON.parse(firstLine!).position).toBe((await pool.info()).trimmedThrough + 1);
});

test("HTTP compacts, never counts back from the future, and rejects an expired cursor with 410", async () => {
  const { controller, pool } = await startObservedPool();
  await pool.submit(WORK);
  const [{ cursor }] = (await readAllEvents(pool)) as [any];
  const compact = async (fields: object) => (await controller.postPath("/v1/pools/etl/compact", fields)).json();
  await pool.configure({ retentionMs: 3_600_000 });
  expect(await compact({ asOfUtc: "2999-01-01", waitMs: 20_000 })).toMatchObject({ isDone: true, trimmedThrough: 0 });

  await pool.configure({ retentionMs: 1 });
  expect(await compact({})).toMatchObject({ isDone: true, progress: null });
  await pool.configure({ retentionMs: null });
  await pool.compact();
  const { position, trimmedThrough } = await pool.info();
  for (const accept of ["application/json", "text/event-stream"]) {
    const response = await controller.getPath(`/v1/pools/etl/events?after=${cursor}`, { accept });
    const error = { code: "cursor_expired", resumeCursor: expect.stringContaining(`:${trimmedThrough}:`) };
    expect([response.status, await response.json()]).toMatchObject([410, { error }]);
  }
  expect(await controller.scrapeMetrics()).toMatchObject({
    'retained_events{pool="etl"}': position - trimmedThrough,
    'pending_removals{pool="etl"}': 0,
  });
});

test.each(["after a cursor", "without a cursor"])("a trim that overtakes a page leaves no gap %s", async (mode) => {
  const { pool } = await startObservedPool();
  await pool.submit(WORK);
  const after = mode === "after a cursor" ? (await readAllEvents(pool))[0]!.cursor : undefined;
  const { read } = SqliteLedger.prototype;
  const spy = vi.spyOn(SqliteLedger.prototype, "read");
  onTestFinished(() => spy.mockRestore());
  // An erasure makes the feed bypass its cache. The page's read then pauses after its first commit.
  await pool.eraseTenant({ tenantId: "acme" });
  spy.mockImplementationOnce(async function* (this: SqliteLedger, stream, position) {
    const [commit] = await Array.fromAsync(read.call(this, stream, position));
    yield commit!;
    for (const retentionMs of [1, null]) await pool.configure({ retentionMs }).then(() => pool.compact());
    yield* read.call(this, stream, commit!.position);
  });

  const result = await readAllEvents(pool, { after }).catch((error) => error);
  const { trimmedThrough } = await pool.info();
  if (after === undefined) expect(result[0].position).toBe(trimmedThrough + 1);
  else
    expect(result).toMatchObject({
      code: "cursor_expired",
      resumeCursor: expect.stringContaining(`:${trimmedThrough}:`),
    });
});

test("a failing store call is a fault that compact reports, and is retried", async () => {
  const { controller, pool } = await startObservedPool();
  const trim = vi.spyOn(SqliteLedger.prototype, "trim");
  onTestFinished(() => trim.mockRestore());
  trim.mockRejectedValue(new LedgerError("ledger_unavailable", "the disk is full"));
  await pool.configure({ retentionMs: 1 });
  await expect(pool.compact()).rejects.toThrow("the disk is full");
  expect(controller.listFaultKinds()).toEqual(["maintenance_failed"]);
  await pool.submit(WORK);

  trim.mockRestore();
  await expect.poll(controller.listFaultKinds).toEqual([]);
  expect((await readAllEvents(pool))[0]!.position).toBeGreaterThan(1);
});

test("a step that the purge leaves to an operator is in the result and is a fault", async () => {
  const { controller, pool } = await startObservedPool();
  const purge = vi.spyOn(SqliteLedger.prototype, "purge").mockResolvedValue("run a scavenge" as any);
  onTestFinished(() => purge.mockRestore());
  await pool.configure({ retentionMs: 1 });
  await pool.submit(WORK);
  expect(await pool.compact()).toMatchObject({ manualStep: "run a scavenge" });
  expect(controller.listFaultKinds()).toEqual(["purge_incomplete"]);
});

test("a payload that is missing without a record is corruption", async () => {
  const { controller, pool } = await startObservedPool();
  await pool.submit({ ...WORK, input: "secret" });
  const rewritePayloads = (commit: any) => removePayloads(commit, () => true);
  await withLedger(controller.dataDir, (ledger) => ledger.redact("etl", { ranges: [[1, 100]], rewritePayloads }));
  await expect(readAllEvents(pool)).rejects.toMatchObject({ code: "ledger_damaged" });
  expect(controller.listFaultKinds()).toEqual(["ledger_corrupt"]);
});

test("a worker whose last cursor was trimmed does not take the ledger for replaced", async () => {
  const { connection, pool } = await startObservedPool();
  await pool.submit(WORK);
  const [{ cursor }] = (await readAllEvents(pool)) as [any];
  await pool.configure({ retentionMs: 1 });
  await pool.compact();
  await pool.configure({ retentionMs: null });
  await pool.compact();
  for (const [id, each] of [
    ["trimmed", cursor],
    ["replaced", `other${cursor}`],
  ]) {
    const caller = { kind: "member", id } as const;
    const { requestJson } = await connectPlainClient(connection, getInboxPrefix("etl", caller));
    const request = { op: "register", correlationId: id, incarnation: id, role: "worker", cursor: each };
    expect(await requestJson(request, getRequestSubject("etl", caller))).toMatchObject({ ok: true });
  }
  const registered = await readAllEvents(pool, { types: ["MemberRegistered"] });
  expect(registered.map(({ data }) => data.isReclaiming)).toEqual([false, true]);
});

test("format 1 history loses its content and is trimmed, and the pool's current data stays", async () => {
  const dataDir = createTempDir();
  cpSync(join(import.meta.dirname, "../../fixtures/first-release/data"), dataDir, { recursive: true });
  const { pool } = await startObservedPool(dataDir);
  const readCurrent = () => Promise.all([pool.schedules(), pool.containers(), pool.tenants()]);
  const expected = await readCurrent();
  const [upgrade] = await readAllEvents(pool, { types: ["FormatUpgraded"] });
  const verify = () => runCli(["audit", "verify", "--data", dataDir]);

  await pool.configure({ contentRetentionMs: 1 });
  expect((await pool.compact()).contentExpiredThrough).toBeGreaterThanOrEqual(upgrade!.position - 1);
  await pool.configure({ contentRetentionMs: null });
  const released = await readAllEvents(pool, { types: ["LeaseReleased"], payloads: true });
  expect(released.some(({ isErased }) => isErased)).toBe(true);
  expect(await verify()).toMatchObject({ code: 0, stderr: "" });

  await pool.configure({ retentionMs: 1 });
  expect((await pool.compact()).trimmedThrough).toBeGreaterThanOrEqual(upgrade!.position - 1);
  await pool.configure({ retentionMs: null });
  expect(await readCurrent()).toEqual(expected);
  expect(await verify()).toMatchObject({ code: 0, stderr: "" });
});
