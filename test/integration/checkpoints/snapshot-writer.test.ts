import { join } from "node:path";
import { DatabaseSync } from "node:sqlite";
import { expect, onTestFinished, test } from "vitest";
import { Replica } from "../../../src/storage/checkpoints/replica.ts";
import { buildSnapshotAt, takeSnapshot } from "../../../src/storage/checkpoints/snapshot-writer.ts";
import { CheckpointStore } from "../../../src/storage/checkpoints/store.ts";
import { publishRebuiltStore, swapInRebuiltStore } from "../../../src/storage/checkpoints/swap.ts";
import { getSnapshotStream, LedgerConflictError, LedgerError } from "../../../src/storage/ledger/ledger.ts";
import { isSnapshotDue } from "../../../src/storage/snapshots/due.ts";
import { readSnapshot } from "../../../src/storage/snapshots/read.ts";
import { STORES } from "../../support/cluster.ts";
import { createStoreUrl } from "../../support/server-stores.ts";
import { createCancelledEvents, createStoredPool, createSubmitEvent } from "../../support/snapshots.ts";

async function createPool(ledgerLocation?: string) {
  const stored = await createStoredPool(undefined, ledgerLocation);
  const load = async (options = {}) => {
    const replica = await Replica.load({ ...stored.options, path: join(stored.dataDir, "store.db"), ...options });
    onTestFinished(() => replica.close());
    return replica;
  };
  return { ...stored, load };
}

test("a snapshot has the state of one checkpoint, although others are written meanwhile", async () => {
  const { ledger, options, appendEvents, load } = await createPool();
  const ids = Array.from({ length: 2_000 }, (_, index) => `e${index}`);
  await appendEvents(ids.map((id) => createSubmitEvent(id, id)));
  const replica = await load();
  replica.save();
  const { head } = replica;
  const append: typeof ledger.append = async (stream, ...commits) => {
    await appendEvents([{ type: "ExecutionCancelled", data: { tenantId: "acme", executionId: ids.pop()! } }]);
    await replica.catchUp();
    replica.save();
    await ledger.append(stream, ...commits);
  };
  const snapshot = (await takeSnapshot(
    { ...options, ledger: { append, read: ledger.read.bind(ledger), deleteStream: async () => {} } },
    replica,
  ))!;

  expect(replica.store.head.position).toBeGreaterThan(head.position + 3);
  expect(snapshot.head).toEqual(head);
  const chunks = await Array.fromAsync(readSnapshot(ledger, "etl", snapshot));
  expect(chunks.flatMap(({ payloads }) => payloads)).toHaveLength(2_000);
  expect(chunks.flatMap(({ rows }) => rows).filter(({ table }) => table === "executions")).toHaveLength(2_000);
});

test.for(["from its checkpoint", "on a thread"])("a deposed leader writes no snapshot %s", async (mode) => {
  const { ledger, ledgerLocation, options, appendEvents, load } = await createPool();
  await appendEvents([createSubmitEvent("waiting", "content that a successor may erase")]);
  const replica = await load();
  replica.save();
  const termOptions = { ...options, ledgerLocation, termHead: replica.head };
  const write = () =>
    mode === "on a thread" ? buildSnapshotAt(termOptions, Infinity) : takeSnapshot(termOptions, replica);
  await appendEvents([createSubmitEvent("later", 1, "ControllerElected")]);
  const { snapshotId } = (await write())!;

  await appendEvents([{ type: "ControllerElected", data: { controllerId: "successor", epoch: "2" } }]);
  await expect(write()).rejects.toThrow(new LedgerConflictError("etl", replica.head).message);
  expect(await ledger.listSnapshotIds("etl")).toEqual([snapshotId]);
});

test("a snapshot is due only once the history is several times the size of the live state", async () => {
  const { appendEvents, load } = await createPool();
  const replica = await load();
  const listDueFlags = () => [49_999, 50_000, 250_000].map((position) => isSnapshotDue(replica.state, position));
  expect(listDueFlags()).toEqual([false, true, true]);
  for (let index = 0; index < 20; index++) await appendEvents([createSubmitEvent(`e${index}`, "x".repeat(500_000))]);
  await replica.catchUp();
  expect(listDueFlags()).toEqual([false, false, true]);
});

test.for(STORES)(
  "on %s, a thread builds a snapshot, completes a partial store, and reports corruption",
  async (store) => {
    const stored = await createPool(store === "SQLite" ? undefined : await createStoreUrl(store));
    const { ledger, ledgerLocation, appendEvents, load } = stored;
    const options = { ...stored.options, ledgerLocation };
    await appendEvents([createSubmitEvent("waiting", 1), ...createCancelledEvents("finished")]);
    const snapshot = (await buildSnapshotAt(options, Infinity))!;
    expect(snapshot.head).toEqual(await ledger.readHead("etl"));

    const partial = await load({ ledgerLocation });
    expect(partial.state.executions.get("acme", "finished")).toBeUndefined();
    await expect.poll(() => partial.checkSuperseded()).toBe(true);
    partial.close();
    expect((await load()).state.executions.get("acme", "finished")).toMatchObject({ status: "cancelled" });

    await appendEvents(createCancelledEvents("later"));
    await ledger.trim("etl", snapshot.head);
    await ledger.deleteStream(getSnapshotStream("etl", snapshot.snapshotId));
    const error = await buildSnapshotAt(options, Infinity).catch((caught) => caught);
    expect([error instanceof LedgerError, error.code]).toEqual([true, "ledger_damaged"]);
  },
);

test("a rebuilt store is published whole although another connection has it open", async () => {
  const { ledger, options, dataDir, appendEvents } = await createPool();
  const [path, refillPath] = [join(dataDir, "store.db"), join(dataDir, "store.db.refill")];
  await Replica.rebuild({ ...options, path: refillPath });
  using reader = new DatabaseSync(refillPath, { readOnly: true });
  reader.exec("SELECT * FROM checkpoint");
  await appendEvents(createCancelledEvents("finished"));
  await Replica.rebuild({ ...options, path: refillPath });
  publishRebuiltStore(refillPath, path);
  swapInRebuiltStore(path);

  const store = new CheckpointStore(path);
  onTestFinished(() => store.close());
  expect(store.head).toEqual(await ledger.readHead("etl"));
});

test("a follower saves a checkpoint as soon as a trim passes its last one", async () => {
  const { appendEvents, recordSnapshot, load } = await createPool();
  const replica = await load();
  replica.save();
  await appendEvents(createCancelledEvents("finished"));
  const { snapshotId, head: start } = await recordSnapshot();
  await replica.catchUp();
  expect(replica.store.head.position).toBeLessThan(start.position);
  await appendEvents([{ type: "HistoryTrimmed", data: { snapshotId, start } }]);
  await replica.catchUp();
  expect(replica.store.head).toEqual(replica.head);
});
