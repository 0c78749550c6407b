import { hash } from "node:crypto";
import * as fc from "fast-check";
import { expect, onTestFinished, test } from "vitest";
import { LiveReplay } from "../../../src/audit/live-replay.ts";
import { Replica } from "../../../src/storage/checkpoints/replica.ts";
import { listSnapshotContent } from "../../../src/storage/checkpoints/snapshot-writer.ts";
import { TEMPORARY_STORE } from "../../../src/storage/checkpoints/store.ts";
import { readEvents } from "../../../src/storage/ledger/lookups.ts";
import { IN_MEMORY } from "../../../src/storage/ledger/sqlite/sqlite-file.ts";
import { SqliteLedger } from "../../../src/storage/ledger/sqlite/sqlite-ledger.ts";
import { openLedger } from "../../../src/storage/open-ledger.ts";
import type { SnapshotContent } from "../../../src/storage/snapshots/write.ts";
import { appendForgedEvents, createLedgerFile, readFormat1History } from "../../support/audit-fixtures.ts";
import { Driver } from "../../support/driver.ts";
import { arbitraryMixedHistory } from "../../support/mixed-histories.ts";
import { assembleCommits, parseRecord } from "../../support/records.ts";

const serializeContent = ({ header, rows, payloads }: SnapshotContent) =>
  JSON.stringify([header, [...rows].filter(Boolean), [...payloads]], undefined, 1);

async function storeHistory({ history }: Driver) {
  const ledger = new SqliteLedger(IN_MEMORY);
  onTestFinished(() => ledger.close());
  await ledger.append("etl", ...assembleCommits(history));
  return { ledger, pool: "etl" };
}

test("its content equals that of a controller's replay, whichever part of the state it keeps in the heap", async () => {
  const [limits, periods] = [fc.constantFrom(0, 2_000, 6_000, Infinity), fc.integer({ min: 2, max: 9 })];
  const property = fc.asyncProperty(arbitraryMixedHistory(60), limits, periods, async (run, limit, period) => {
    const options = { ...(await storeHistory(run())), until: 0 };
    using replay = await LiveReplay.open({ ...options, maxDeferredBytes: limit });
    const replica = await Replica.replayTo({ ...options, path: IN_MEMORY });
    let commitCount = 0;
    for await (const events of readEvents(options.ledger, "etl", 0)) {
      for (const each of [replay, replica]) each.applyEvents(events);
      if (++commitCount % period !== 0) continue;
      replica.save();
      expect(serializeContent(replay.listContent())).toBe(serializeContent(listSnapshotContent(replica.store)));
    }
    replica.close();
  });
  await fc.assert(property, { seed: 5, numRuns: 40, endOnFailure: true });
});

test.for([
  { maxDeferredBytes: 100_000, storedCount: 0 },
  { maxDeferredBytes: 10_000, storedCount: 20 },
])("with a limit of $maxDeferredBytes bytes, it stores $storedCount of 20 queued executions", async (expected) => {
  const driver = new Driver();
  for (let index = 0; index < 20; index += 1)
    driver.sendRequest("submit", { tenantId: "acme", pipeline: "p", input: ".".repeat(100) });
  const options = { ...(await storeHistory(driver)), until: driver.head.position };
  using replay = await LiveReplay.open({ ...options, maxDeferredBytes: expected.maxDeferredBytes });
  expect([...replay.listContent().payloads]).toHaveLength(20);
  const { rows, payloads } = listSnapshotContent(replay.replica.store);
  expect([...rows].filter((row) => row?.table === "executions")).toHaveLength(expected.storedCount);
  expect([...payloads]).toHaveLength(expected.storedCount);
});

test("the input of an execution that was cancelled in format 1 does not fail the checkpoint after the upgrade", async () => {
  const history = await readFormat1History();
  const { at } = parseRecord(history.at(-1)!);
  const submit = history.find(({ body, payload }) => body.includes('"ExecutionQueued"') && payload !== undefined)!;
  const cancellation = history.find(({ body }) => body.includes('"ExecutionCancelled"'))!;
  for (const record of [submit, cancellation]) {
    const previous = history.at(-1)!;
    const position = previous.position + 1;
    const { endsCommit: _, ...event } = parseRecord(record);
    const data = { ...event.data, tenantId: "new", executionId: "cancelled" };
    const body = JSON.stringify({ ...event, position, at, data, endsCommit: true });
    history.push({ ...record, position, body, hash: hash("sha256", previous.hash + body) });
  }
  const upgraded = appendForgedEvents(history, { type: "FormatUpgraded", data: { format: 2 } });
  const extended = appendForgedEvents(upgraded, {
    ...parseRecord(submit),
    at,
    data: { ...parseRecord(submit).data, tenantId: "new" },
  });

  const ledger = await openLedger(await createLedgerFile(extended));
  onTestFinished(() => ledger.close());
  const options = { ledger, pool: "etl", until: extended.length };
  using replay = await LiveReplay.open(options);
  const replica = await Replica.replay({ ...options, path: TEMPORARY_STORE });
  onTestFinished(() => replica.close());
  expect(serializeContent(replay.listContent())).toBe(serializeContent(listSnapshotContent(replica.store)));
  expect(replay.replica.store.savedPosition).toBe(extended.length);
});
