import { existsSync, statSync } from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import { systemClock } from "../../../../src/platform/clock.ts";
import { closeInBackground, saveInBackground } from "../../../../src/storage/checkpoints/closing.ts";
import { purgeStore } from "../../../../src/storage/checkpoints/purge.ts";
import { Replica } from "../../../../src/storage/checkpoints/replica.ts";
import { CheckpointStore } from "../../../../src/storage/checkpoints/store.ts";
import { CommitBuilder } from "../../../../src/storage/ledger/commit-builder.ts";
import { SqliteLedger } from "../../../../src/storage/ledger/sqlite/sqlite-ledger.ts";
import { createTempDir } from "../../../support/temp-dir.ts";

const EXECUTION_COUNT = 2_000;

/** Its large commit has been folded, and not saved. */
async function loadLargeReplica() {
  const ledger = new SqliteLedger(":memory:");
  onTestFinished(() => ledger.close());
  const path = join(createTempDir(), "store.db");
  const replica = await Replica.load({ ledger, pool: "etl", path });
  const builder = new CommitBuilder(replica.head, 1, { salt: () => "salt" } as any);
  const addEvent = (event: any) => builder.add(event, "id", { subject: "controller" });
  addEvent({ type: "PoolCreated", data: { ledgerId: "ledger", format: 2 } });
  for (let index = 0; index < EXECUTION_COUNT; index += 1) {
    const data = { tenantId: "acme", executionId: `e${index}`, pipeline: "sync", executionClass: 1, status: "queued" };
    addEvent({ type: "ExecutionQueued", data, payload: JSON.stringify({ input: "x".repeat(1_000) }) });
  }
  replica.apply(builder.seal());
  return { replica, path };
}

test("a purge copies a large write-ahead log on the thread before its first step", async () => {
  const { replica, path } = await loadLargeReplica();
  onTestFinished(() => replica.close());
  replica.save();
  expect(statSync(path).size).toBeLessThan(100 * EXECUTION_COUNT);

  const fileSizes: number[] = [];
  const monotonicMs = () => (fileSizes.push(statSync(path).size), systemClock.monotonicMs());
  const clock = { ...systemClock, monotonicMs };
  await purgeStore({ store: replica.store, path, clock, position: 1, signal: replica.closed });
  expect(fileSizes[0]).toBeGreaterThan(1_000 * EXECUTION_COUNT);
});

test("the last checkpoint and the close of a large store leave the event loop free", async () => {
  const { replica, path } = await loadLargeReplica();
  const [synchronousSave, blockingWait] = [vi.spyOn(replica.store, "save"), vi.spyOn(Atomics, "wait")];
  onTestFinished(() => blockingWait.mockRestore());

  await saveInBackground(replica);
  expect(replica.store.head).toEqual(replica.head);
  expect(statSync(`${path}-wal`).size).toBeGreaterThan(1_000 * EXECUTION_COUNT);
  const closing = closeInBackground(replica);
  // The thread may finish before the next turn of the event loop, but its reply cannot arrive within this one.
  await new Promise(process.nextTick);
  expect(replica.closed.aborted).toBe(false);
  await closing;
  expect([synchronousSave.mock.calls, blockingWait.mock.calls, existsSync(`${path}-wal`)]).toEqual([[], [], false]);

  const store = new CheckpointStore(path);
  onTestFinished(() => store.close());
  expect([...store.listLiveExecutions()]).toHaveLength(EXECUTION_COUNT);
});
