// A snapshot plus the events after it is the same state as a replay of the whole history.
import * as fc from "fast-check";
import { hash } from "node:crypto";
import { expect, test } from "vitest";
import { systemClock } from "../../../../src/platform/clock.ts";
import { systemRandom } from "../../../../src/platform/random.ts";
import { Replica } from "../../../../src/storage/checkpoints/replica.ts";
import { buildSnapshotAt, takeSnapshot } from "../../../../src/storage/checkpoints/snapshot-writer.ts";
import { IN_MEMORY } from "../../../../src/storage/ledger/sqlite/sqlite-file.ts";
import { SqliteLedger } from "../../../../src/storage/ledger/sqlite/sqlite-ledger.ts";
import type { Snapshot } from "../../../../src/storage/snapshots/format.ts";
import { readSnapshot } from "../../../../src/storage/snapshots/read.ts";
import { Driver } from "../../../support/driver.ts";
import { arbitraryMixedHistory } from "../../../support/mixed-histories.ts";
import { assembleCommits } from "../../../support/records.ts";

async function storeHistory(history: Driver["history"]) {
  const ledger = new SqliteLedger(IN_MEMORY);
  await ledger.append("etl", ...assembleCommits(history));
  return { ledger, pool: "etl", path: IN_MEMORY, clock: systemClock, random: systemRandom };
}

/** Lists the live rows and payloads, and the history rows after `missingThrough`. */
function listEntriesAndClose(replica: Replica, missingThrough: number) {
  replica.save();
  const entries = [...replica.store.listEntries(missingThrough)];
  replica.close();
  return entries;
}

test("the state from a snapshot at any position, and the events after it, equal a full replay", async () => {
  const property = fc.asyncProperty(arbitraryMixedHistory(60), fc.nat(), fc.nat(), async (runHistory, a, b) => {
    const driver = runHistory();
    const options = await storeHistory(driver.history);
    const until = driver.head.position;
    const readChunks = async (snapshot: Snapshot | undefined) =>
      JSON.stringify(await Array.fromAsync(readSnapshot(options.ledger, "etl", snapshot!)));

    // The second snapshot is built from the first, if that is earlier.
    const snapshots = [
      await buildSnapshotAt(options, 1 + (a % until)),
      await buildSnapshotAt(options, 1 + (b % until)),
    ];
    const position = Math.max(...snapshots.map((each) => each!.head.position));
    const seeded = await Replica.replayTo({ ...options, until });
    expect(seeded.store.missingHistory?.position).toBe(position);
    expect(listEntriesAndClose(seeded, position)).toEqual(listEntriesAndClose(await Replica.replay(options), position));

    // The driver's store has had checkpoints and restarts at other positions than any replay.
    const built = await buildSnapshotAt(options, until);
    driver.saveCheckpoint();
    expect(await readChunks(await takeSnapshot(options, driver))).toBe(await readChunks(built));
    await options.ledger.close();
  });
  await fc.assert(property, { seed: 19, numRuns: 30, endOnFailure: true });
});

test("a snapshot in format 1 history is placed before each outcome that a later event retries", async () => {
  const driver = new Driver();
  for (const id of ["a", "b"]) driver.submit("acme", id);
  const beforeOutcomes = driver.head.position;
  for (const [op, executionId] of [
    ["cancel", "a"],
    ["cancel", "b"],
    ["retry", "a"],
    ["retry", "b"],
  ] as const)
    driver.sendRequest(op, { tenantId: "acme", executionId });
  let previousHash = "";
  const history = driver.history.map((record) => {
    const { format: _format, ...event } = JSON.parse(record.body);
    const isRetry = event.type === "ExecutionRetried";
    if (isRetry) event.data.submit = event.payloadDigest = undefined;
    const body = JSON.stringify(event);
    previousHash = hash("sha256", previousHash + body);
    return { ...record, body, hash: previousHash, ...(isRetry && { salt: undefined, payload: undefined }) };
  });
  const options = await storeHistory(history);
  const until = driver.head.position;

  expect((await buildSnapshotAt(options, until - 1))?.head.position).toBe(beforeOutcomes);
  const seeded = await Replica.replayTo({ ...options, until });
  expect(listEntriesAndClose(seeded, 0)).toEqual(listEntriesAndClose(await Replica.replay(options), 0));
  expect((await buildSnapshotAt(options, until))?.head.position).toBe(until);
});
