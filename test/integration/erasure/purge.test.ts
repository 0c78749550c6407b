// Fuzzes the purge of a checkpoint file against a model, with concurrent checkpoints and interruptions.
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { expect, test } from "vitest";
import { systemClock } from "../../../src/platform/clock.ts";
import { openDatabase, prepareSelect, runInTransaction } from "../../../src/platform/sqlite.ts";
import { configureForWriting } from "../../../src/storage/checkpoints/changes.ts";
import { purgeStore, readPurgedPosition } from "../../../src/storage/checkpoints/purge.ts";
import { CheckpointStore } from "../../../src/storage/checkpoints/store.ts";
import { preparePayloadWrite, serializePayloadChanges } from "../../../src/storage/checkpoints/stored-payloads.ts";
import { searchFiles } from "../../support/markers.ts";
import { createSeededRandom } from "../../support/seeded-random.ts";
import { createTempDir } from "../../support/temp-dir.ts";

const RUNS = Number(process.env.LEASEHOLD_TEST_RUNS ?? 3);
const ERASED_MARKER = /acme#/;

async function runPurge(seed: number) {
  const { nextInteger, pick } = createSeededRandom(seed);
  const directory = createTempDir();
  const path = join(directory, "etl.db");
  const store = new CheckpointStore(path);
  using database = openDatabase(path);
  configureForWriting(database);
  const write = preparePayloadWrite(database);
  const model = new Map<number, string>();
  let lastPosition = 0;
  const maxRepeats = pick([20, 200, 1_000]);
  const writeCheckpoint = (tenantIds: string[], addedCount: number, isDeleted: (text: string) => boolean) => {
    const deletedPositions = [...model].filter(([, text]) => isDeleted(text)).map(([position]) => position);
    for (const position of deletedPositions) model.delete(position);
    const added = Array.from({ length: addedCount }, () => {
      const tenantId = pick(tenantIds);
      const text = `${tenantId}#`.repeat(1 + nextInteger(nextInteger(200) === 0 ? 10_000 : maxRepeats));
      model.set(++lastPosition, text);
      return { position: lastPosition, tenantId, text };
    });
    runInTransaction(database, "IMMEDIATE", () => write(serializePayloadChanges({ deletedPositions, added })));
  };

  for (let round = 0; round < 8; round += 1) writeCheckpoint(["acme", "zeta", "zeta"], 400, () => nextInteger(4) === 0);
  writeCheckpoint([], 0, (text) => ERASED_MARKER.test(text));
  store.renewReadTransaction();
  database.exec("PRAGMA wal_checkpoint(TRUNCATE)");
  const hadStaleCopies = "etl.db" in searchFiles(directory, ERASED_MARKER);

  for (
    let abortAfter = nextInteger(4), isPurged = false;
    !isPurged;
    abortAfter += 1 + nextInteger(2 * abortAfter + 1)
  ) {
    const abort = new AbortController();
    let isSettled = false;
    const purge = purgeStore({ store, path, clock: systemClock, position: 7, signal: abort.signal });
    purge.then(
      () => (isPurged = isSettled = true),
      () => (isSettled = true),
    );
    for (let count = 0; !isSettled; count += 1) {
      if (count === abortAfter) abort.abort();
      const deletedText = model.get(1 + nextInteger(lastPosition));
      writeCheckpoint(["zeta"], 3, (text) => text === deletedText);
      await setTimeout(1);
    }
    if (!abort.signal.aborted) await purge;
  }

  expect(searchFiles(directory, ERASED_MARKER), `seed ${seed}`).toEqual({});
  expect(new Map(prepareSelect<[number, string]>(database, "SELECT position, row FROM payloads").all())).toEqual(model);
  expect(readPurgedPosition(path)).toBe(7);
  store.renewReadTransaction();
  store.checkIntegrity();
  expect(store.getPayload(lastPosition)).toBe(model.get(lastPosition));
  store.close();
  return hadStaleCopies;
}

test("a purge removes the copies that secure_delete leaves, and keeps every live payload", async () => {
  let staleCount = 0;
  for (let seed = 1; seed <= RUNS; seed += 1) staleCount += Number(await runPurge(seed));
  // Otherwise the workload would not show that the purge is needed.
  expect(staleCount).toBeGreaterThan(0);
});
