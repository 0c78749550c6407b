// A large checkpoint is written by a thread. Reads return the same results before the write completes, and if it fails.
import { copyFileSync } from "node:fs";
import { join } from "node:path";
import { Worker } from "node:worker_threads";
import { DatabaseSync } from "node:sqlite";
import { expect, onTestFinished, test, vi } from "vitest";
import { PoolState } from "../../../../projections/pool-state.ts";
import { serializeExecution } from "../../../../src/domain/queries/executions.ts";
import { getInputText } from "../../../../src/domain/history.ts";
import { CheckpointStore } from "../../../../src/storage/checkpoints/store.ts";
import { WriteStage } from "../../../../src/storage/checkpoints/writer.ts";
import type { WriteJob } from "../../../../src/storage/checkpoints/writer.ts";
import { Driver, replayEvents } from "../../../support/driver.ts";
import { createTempDir } from "../../../support/temp-dir.ts";

const INPUT = "é".repeat(200_000);

function openStore(path: string, options = {}) {
  const store = new CheckpointStore(path, options);
  onTestFinished(() => store.close());
  return store;
}

/**
 * Returns a store that contains a cursor, and a later state in which the cursor is deleted and large work has
 * completed.
 */
function prepareLargeCheckpoint() {
  const driver = new Driver();
  const member = driver.registerProcess("m");
  driver.submit("acme", "first", { instance: "i" });
  const { token } = member.listLeases()[0]!;
  member.sendRequest("commit", { token, sequence: 1, state: { cursor: "old" } });
  const savedHead = driver.head;
  member.sendRequest("commit", { token, sequence: 2, state: { cursor: null } });
  member.release();
  driver.submit("acme", "large", { input: INPUT });
  member.release("completed", { output: INPUT });
  driver.submit("acme", "unfinished", { input: INPUT });
  driver.saveCheckpoint();

  const path = join(createTempDir(), "store.db");
  const store = openStore(path);
  const state = replayEvents(new PoolState(store), driver.history, savedHead.position);
  store.save(state, savedHead);
  replayEvents(state, driver.history);
  const readValues = () => {
    const large = state.executions.get("acme", "large")!;
    return [
      state.instanceState.get("acme", "i", "cursor"),
      state.payloads.getContent(state.executions.get("acme", "unfinished")!.inputPosition),
      large.status,
      getInputText(state, large),
      serializeExecution(state, large),
    ];
  };
  return { driver, path, store, state, savedHead, readValues, expected: readValues() };
}

function lockDatabase(path: string) {
  const database = new DatabaseSync(path, { timeout: 5_000 });
  database.exec("BEGIN IMMEDIATE");
  onTestFinished(() => database.close());
  return () => database.exec("ROLLBACK");
}

test("every read returns the same result before, during and after the thread's write", async () => {
  const { driver, path, store, state, savedHead, readValues, expected } = prepareLargeCheckpoint();
  const unlock = lockDatabase(path);
  store.beginSave(state, driver.head);
  expect([store.isWriting, store.head.position, state.changeCount]).toEqual([true, savedHead.position, 1]);
  expect(readValues()).toEqual(expected);

  unlock();
  await expect.poll(() => store.head.position).toBe(driver.head.position);
  expect(readValues()).toEqual(expected);
  expect([...openStore(path, { isReadOnly: true }).listEntries()]).toEqual([...driver.store.listEntries()]);
});

test("a save that cannot wait for the thread leaves the same store", () => {
  for (let round = 0; round < 10; round += 1) {
    const { driver, store, state } = prepareLargeCheckpoint();
    store.beginSave(state, driver.head);
    driver.submit("acme", "later");
    driver.saveCheckpoint();
    store.save(replayEvents(state, driver.history), driver.head);
    expect([...store.listEntries()]).toEqual([...driver.store.listEntries()]);
  }
});

test("the thread ends when it is idle, and the next large checkpoint gets another", async () => {
  const exited = new Promise((resolve) => {
    const send = vi.spyOn(Worker.prototype, "postMessage").mockImplementationOnce(function (this: Worker, job) {
      send.mockRestore();
      this.once("exit", resolve).postMessage(job);
    });
  });
  for (const threadExit of [exited, undefined]) {
    const { driver, store, state } = prepareLargeCheckpoint();
    store.beginSave(state, driver.head);
    await expect.poll(() => store.head.position).toBe(driver.head.position);
    await threadExit;
  }
});

test("a thread that exits during a write is not waited for, and the next save writes its changes", async () => {
  const { driver, path, store, state, readValues, expected } = prepareLargeCheckpoint();
  const send = vi.spyOn(Worker.prototype, "postMessage");
  onTestFinished(() => send.mockRestore());
  const unlock = lockDatabase(path);
  store.beginSave(state, driver.head);
  const { stage } = send.mock.lastCall![0] as WriteJob;
  await expect.poll(() => Atomics.load(stage, 0)).toBe(WriteStage.writing);
  const exited = (send.mock.contexts.at(-1) as Worker).terminate();
  unlock();
  await exited;

  expect([Atomics.load(stage, 0), store.isWriting, readValues()]).toEqual([WriteStage.writing, false, expected]);
  store.save(state, driver.head);
  expect([...store.listEntries()]).toEqual([...driver.store.listEntries()]);
});

test("nothing is written to a store once it is closed", async () => {
  const first = prepareLargeCheckpoint();
  const second = prepareLargeCheckpoint();
  first.store.beginSave(first.state, first.driver.head);
  first.store.close();
  const { position } = openStore(first.path, { isReadOnly: true }).head;
  // The thread runs its jobs in order.
  second.store.beginSave(second.state, second.driver.head);
  await expect.poll(() => second.store.head.position).toBe(second.store.savedPosition);
  expect(openStore(first.path, { isReadOnly: true }).head.position).toBe(position);
});

test("the thread does not modify another file at the store's path, and the next save writes its changes", async () => {
  const { driver, path, store, state, savedHead, readValues, expected } = prepareLargeCheckpoint();
  const other = prepareLargeCheckpoint();
  other.store.close();
  CheckpointStore.delete(path);
  copyFileSync(other.path, path);

  store.beginSave(state, driver.head);
  await expect.poll(() => store.isWriting).toBe(false);
  expect([store.head.position, readValues()]).toEqual([savedHead.position, expected]);
  store.save(state, driver.head);
  expect([...store.listEntries()]).toEqual([...driver.store.listEntries()]);
  expect(openStore(path, { isReadOnly: true }).head.position).toBe(savedHead.position);
});
