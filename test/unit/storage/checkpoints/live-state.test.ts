// The live state is what a snapshot contains. It must follow from the events alone, and suffice to continue the fold.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import * as fc from "fast-check";
import { expect, test } from "vitest";
import { foldEvent } from "../../../../projections/fold.ts";
import { ERASED } from "../../../../projections/payloads.ts";
import { PoolState } from "../../../../projections/pool-state.ts";
import type { DomainEvent } from "../../../../src/events/envelope.ts";
import { CheckpointStore } from "../../../../src/storage/checkpoints/store.ts";
import { IN_MEMORY } from "../../../../src/storage/ledger/sqlite/sqlite-file.ts";
import { copyLiveState, Driver, replayEvents } from "../../../support/driver.ts";
import { arbitraryMixedHistory } from "../../../support/mixed-histories.ts";
import { decodeRecords } from "../../../support/records.ts";
import { createTempDir } from "../../../support/temp-dir.ts";

const OPTIONS = { seed: 20270108, numRuns: 40, endOnFailure: true };

const serializeRows = (store: CheckpointStore) => [...store.listLiveRows()].flat().map((row) => JSON.stringify(row));
const readLiveState = (store: CheckpointStore) => [serializeRows(store), [...store.listLivePayloads()]];

function replayInto(store: CheckpointStore, { history }: Driver, position = history.length) {
  const state = replayEvents(new PoolState(store, () => 0), history, position);
  store.save(state, history[position - 1]!);
  return state;
}

test("a store that starts from the live state at any position reaches the same live state, byte for byte", async () => {
  const types = new Set<string>();
  const property = fc.property(arbitraryMixedHistory(80), fc.array(fc.nat(), { size: "small" }), (run, cuts) => {
    const driver = run();
    driver.saveCheckpoint();
    let store = new CheckpointStore(IN_MEMORY);
    for (const position of cuts.map((cut) => 1 + (cut % driver.history.length)).sort((a, b) => a - b)) {
      replayInto(store, driver, position);
      store = copyLiveState(store);
    }
    const { footprints } = replayInto(store, driver);
    expect(readLiveState(store)).toEqual(readLiveState(driver.store));
    for (const tenantId of ["a", "b", "c"])
      expect(footprints.get(tenantId)).toEqual(driver.state.footprints.get(tenantId));
    for (const { type } of driver.listEvents()) types.add(type);
  });
  await fc.assert(property, { ...OPTIONS, numRuns: 80 });
  expect([...types]).toEqual(expect.arrayContaining(["ExecutionRetried", "LateErrorReported", "ExecutionJoined"]));
});

test("the store has exactly the payloads that live rows refer to, with their tenants", async () => {
  const property = fc.property(arbitraryMixedHistory(80), (run) => {
    const driver = run();
    driver.saveCheckpoint();
    const positions = [...driver.store.listLiveRows()].flat().flatMap(({ table, row }) => {
      if (table === "logs") return (row as any).chunks.map(([position]) => position);
      const pattern = table === "state" ? /^position$/ : /^(input|outcome|progress|lateError|metadata|error)Position$/;
      return Object.entries(row as object).flatMap(([name, value]) => (pattern.test(name) ? [value as number] : []));
    });
    const events = driver.listEvents();
    const expected = positions
      .sort((a, b) => a - b)
      .map((position) => ({
        position,
        tenantId: (events[position - 1]!.data as { tenantId: string }).tenantId,
        text: driver.history[position - 1]!.payload,
      }));
    expect([...driver.store.listLivePayloads()]).toEqual(expected);
  });
  await fc.assert(property, OPTIONS);
});

test("a history whose payloads are erased folds to the same rows", async () => {
  const property = fc.property(arbitraryMixedHistory(80), (run) => {
    const driver = run();
    driver.saveCheckpoint();
    const store = new CheckpointStore(IN_MEMORY);
    const state = new PoolState(store);
    for (const event of decodeRecords(driver.history))
      foldEvent(state, { ...event, payload: undefined }, { ...event, isErased: event.payload !== undefined });
    store.save(state, driver.head);
    const erasedPayloads = [...driver.store.listLivePayloads()].map((payload) => ({ ...payload, text: ERASED }));
    expect(readLiveState(store)).toEqual([serializeRows(driver.store), erasedPayloads]);
  });
  await fc.assert(property, OPTIONS);
});

test("finished work leaves no live row, and an unfinished import leaves an empty store", () => {
  const driver = new Driver();
  const member = driver.registerProcess("m");
  driver.submit("acme", "finished-id", { input: "secret" });
  member.release("completed", { output: "secret" });
  driver.submit("acme", "unfinished-id");
  driver.saveCheckpoint();
  expect(JSON.stringify(readLiveState(driver.store))).not.toMatch(/"finished-id|secret/);

  const path = join(createTempDir(), "store.db");
  const store = new CheckpointStore(path);
  store.beginImport().addRows([...driver.store.listLiveRows()].flat());
  store.close();
  const reopened = new CheckpointStore(path);
  expect([reopened.head.position, serializeRows(reopened)]).toEqual([0, []]);
  reopened.close();
});

test.for([1, 2, Infinity])(
  "format 1 keeps a cancelled execution's input for a retry, until the upgrade (a checkpoint every %d events)",
  (interval) => {
    const path = join(createTempDir(), "store.db");
    const store = new CheckpointStore(path);
    const state = new PoolState(store);
    const saveCheckpoint = () => store.save(state, { position: state.progress.position, hash: "h" });
    const foldNext = (type: string, data: object, payload?: string) => {
      const position = state.progress.position + 1;
      foldEvent(state, { type, data, payload } as DomainEvent, { position, at: 0, correlationId: "c" });
      if (position % interval === 0) saveCheckpoint();
    };
    const refs = ["retried", "cancelled"].map((executionId) => ({ tenantId: "acme", executionId }));
    foldNext("PoolCreated", { ledgerId: "l", format: 1 });
    for (const ref of refs) {
      const submit = { ...ref, pipeline: "p", executionClass: 1, status: "queued" };
      foldNext("ExecutionQueued", submit, `{"input":"of ${ref.executionId}"}`);
    }
    for (const ref of refs) foldNext("ExecutionCancelled", ref);
    foldNext("ExecutionRetried", { ...refs[0], run: 2, status: "queued" });
    const expected = [{ position: 2, tenantId: "acme", text: '{"input":"of retried"}' }];
    saveCheckpoint();
    expect([...store.listLivePayloads()]).toEqual(expected);

    foldNext("FormatUpgraded", { format: 2 });
    saveCheckpoint();
    expect([...store.listLivePayloads()]).toEqual(expected);
    store.close();
    expect(readFileSync(path).includes("of cancelled")).toBe(false);
  },
);
