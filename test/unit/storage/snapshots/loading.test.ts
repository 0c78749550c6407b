// What a replica starts from when it has no usable checkpoint.
import { existsSync } from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import { inspectStore, verifyStore } from "../../../../src/storage/checkpoints/inspect.ts";
import { rebuildStores } from "../../../../src/storage/checkpoints/rebuild.ts";
import { Replica } from "../../../../src/storage/checkpoints/replica.ts";
import { TEMPORARY_STORE } from "../../../../src/storage/checkpoints/store.ts";
import { buildSnapshotAt } from "../../../../src/storage/checkpoints/snapshot-writer.ts";
import { removePayloads } from "../../../../src/storage/ledger/chain.ts";
import { getSnapshotStream, HistoryTrimmedError } from "../../../../src/storage/ledger/ledger.ts";
import type { Snapshot } from "../../../../src/storage/snapshots/format.ts";
import { createCancelledEvents, createStoredPool, createSubmitEvent } from "../../../support/snapshots.ts";

/** One execution stays queued from position 2. Another finishes before, between and after two snapshots. */
async function createPool() {
  const stored = await createStoredPool();
  const { ledger, options, dataDir, appendEvents, recordSnapshot } = stored;
  await appendEvents([createSubmitEvent("live", "kept"), ...createCancelledEvents("before")]);
  const older = await recordSnapshot();
  await appendEvents(createCancelledEvents("between"));
  const newer = await recordSnapshot();
  await appendEvents(createCancelledEvents("after"));
  const path = join(dataDir, "store.db");
  const report = vi.fn();
  const getStream = ({ snapshotId }: Snapshot) => getSnapshotStream("etl", snapshotId);
  const redact = (stream: string, shouldRemove = (_position: number) => true) =>
    ledger.redact(stream, {
      ranges: [[1, 1_000]],
      rewritePayloads: (commit) => removePayloads(commit, ({ position }) => shouldRemove(position)),
    });
  return {
    ...stored,
    older,
    newer,
    path,
    report,
    redact,
    async load(storePath = path) {
      const replica = await Replica.load({ ...options, path: storePath, report });
      onTestFinished(() => replica.close());
      return replica;
    },
    async trim({ snapshotId, head }: Snapshot) {
      await appendEvents([{ type: "HistoryTrimmed", data: { snapshotId, start: head } }]);
      await ledger.trim("etl", head);
    },
    /** Expires the content up to the newer snapshot. */
    async expire() {
      const throughPosition = newer.head.position;
      await appendEvents([{ type: "ContentExpired", data: { snapshotId: newer.snapshotId, throughPosition } }]);
      await redact("etl", (position) => position !== 2 && position <= throughPosition);
      await redact(getStream(older));
    },
    /** Alters a payload, so that only a read of the whole snapshot fails. */
    corrupt: (snapshot: Snapshot) =>
      ledger.redact(getStream(snapshot), {
        ranges: [[2, 2]],
        rewritePayloads: ({ payloads }) => payloads.map((stored) => stored.replace("kept", "lost")),
      }),
  };
}

function describeReplica({ state, store }: Replica) {
  return {
    seedPosition: store.missingHistory?.position,
    input: state.payloads.getText(2),
    finishedIds: ["before", "between", "after"].filter((id) => state.executions.get("acme", id) !== undefined),
  };
}
const input = '{"input":"kept"}';

test("a new store starts from the newest snapshot, reads no earlier event, and is then completed", async () => {
  const { ledger, options, newer, load, path, report } = await createPool();
  const read = vi.spyOn(ledger, "read");
  const partial = await load();
  expect(describeReplica(partial)).toEqual({ seedPosition: newer.head.position, input, finishedIds: ["after"] });
  const positions = read.mock.calls.filter(([stream]) => stream === "etl").map(([, after]) => after);
  expect(Math.min(...positions)).toBe(newer.head.position - 1);
  partial.save();
  const indexing = { missingThrough: newer.head.position, position: 0 };
  expect(await verifyStore({ ...options, path })).toEqual({ position: partial.head.position, problem: null, indexing });

  await expect.poll(() => partial.checkSuperseded()).toBe(true);
  partial.close();
  expect(describeReplica(await load())).toEqual({ input, finishedIds: ["before", "between", "after"] });
  expect(report).not.toHaveBeenCalled();
});

test("a corrupt snapshot is reported, and replaced by an earlier one or by the history", async () => {
  const { older, newer, load, corrupt, report, dataDir } = await createPool();
  await corrupt(newer);
  const expected = { seedPosition: older.head.position, input, finishedIds: ["between", "after"] };
  expect(describeReplica(await load())).toEqual(expected);
  expect(report.mock.calls[0]![1]).toContain(`snapshot ${newer.snapshotId} is corrupt`);
  await corrupt(older);
  const replica = await load(join(dataDir, "other.db"));
  expect(describeReplica(replica)).toEqual({ input, finishedIds: ["before", "between", "after"] });
});

test("a corrupt snapshot is not reused for a trim", async () => {
  const { options, newer, corrupt } = await createPool();
  expect(await buildSnapshotAt(options, newer.head.position)).toEqual(newer);
  await corrupt(newer);
  const rebuilt = await buildSnapshotAt(options, newer.head.position);
  expect([rebuilt!.head, rebuilt!.snapshotId === newer.snapshotId]).toEqual([newer.head, false]);
});

test("a snapshot whose payloads have expired is not served, although the newer one is corrupt", async () => {
  const { older, newer, load, corrupt, expire, trim, dataDir } = await createPool();
  await expire();
  await corrupt(newer);
  expect(describeReplica(await load())).toEqual({ input, finishedIds: ["before", "between", "after"] });
  await trim(older);
  await expect(load(join(dataDir, "other.db"))).rejects.toMatchObject({
    code: "ledger_damaged",
    message: expect.stringContaining("no intact snapshot"),
  });
});

test("a rebuild of trimmed and expired history has every live payload and every retained row", async () => {
  const { options, older, load, expire, trim, dataDir } = await createPool();
  const served = await load(":memory:");
  await expire();
  await trim(older);
  const [result] = await rebuildStores({ ...options, projectionsDir: join(dataDir, "projections") });
  const rebuilt = await load(result!.store);
  await served.catchUp();
  for (const replica of [served, rebuilt, await load(":memory:")]) {
    expect(describeReplica(replica)).toMatchObject({ input, finishedIds: ["between", "after"] });
    expect(replica.state.history.isPartial).toBe(false);
  }
  expect(await verifyStore({ ...options, path: result!.store })).toEqual({ position: result!.position, problem: null });
});

test("a checkpoint that a trim has passed is replaced", async () => {
  const { options, older, newer, load, trim, path } = await createPool();
  (await Replica.replay({ ...options, path, until: older.head.position })).close();
  await trim(newer);
  expect(await inspectStore(options.ledger, "etl", path)).toMatchObject({ problem: "behind the retained history" });
  const replica = await load();
  expect(describeReplica(replica)).toMatchObject({ input, finishedIds: ["after"] });
  expect(replica.state.history.isPartial).toBe(false);
});

test("a past position starts from the nearest snapshot, down to the start of the history", async () => {
  const { options, older, newer, trim } = await createPool();
  await trim(older);
  const replayTo = (until: number) => Replica.replayTo({ ...options, path: TEMPORARY_STORE, until });
  for (const [until, seed] of [
    [older.head.position, older],
    [newer.head.position - 1, older],
    [newer.head.position + 2, newer],
  ] as const) {
    const replica = await replayTo(until);
    expect([replica.head.position, replica.store.missingHistory?.position]).toEqual([until, seed.head.position]);
    replica.close();
  }
  await expect(replayTo(older.head.position - 1)).rejects.toThrow(HistoryTrimmedError);
});

test("a missing payload fails a load until a record covers it", async () => {
  const { ledger, load, redact, appendEvents, path } = await createPool();
  await appendEvents(createCancelledEvents("gone", "departed"));
  const position = (await ledger.readHead("etl")).position - 1;
  await redact("etl", (each) => each === position);
  await expect(load()).rejects.toMatchObject({ code: "ledger_damaged", position });
  await appendEvents([{ type: "TenantErased", data: { tenantId: "departed" } }]);
  const replica = await load();
  expect(describeReplica(replica).input).toBe(input);

  // The ledger could still have the tenant's content, so the store is not completed until the removal is.
  expect(replica.checkSuperseded()).toBe(false);
  await new Promise(setImmediate);
  expect([existsSync(`${path}.refill`), existsSync(`${path}.rebuilt`)]).toEqual([false, false]);
  await appendEvents([{ type: "RemovalCompleted", data: { throughPosition: replica.head.position } }]);
  await replica.catchUp();
  await expect.poll(() => replica.checkSuperseded()).toBe(true);
});

test("an interrupted rebuild continues from its checkpoint", async () => {
  const { options, older, path } = await createPool();
  (await Replica.replay({ ...options, path, until: older.head.position })).close();
  const onProgress = vi.fn();
  await Replica.rebuild({ ...options, path, onProgress });
  expect(onProgress.mock.calls[0]).toEqual([older.head.position + 1]);
  expect(await verifyStore({ ...options, path })).toMatchObject({ problem: null, indexing: undefined });
});
