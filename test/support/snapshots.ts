// A pool's ledger that a test fills with events and snapshots directly.
import { join } from "node:path";
import { onTestFinished } from "vitest";
import type { DomainEvent } from "../../src/events/envelope.ts";
import { systemClock } from "../../src/platform/clock.ts";
import { systemRandom } from "../../src/platform/random.ts";
import { buildSnapshotAt } from "../../src/storage/checkpoints/snapshot-writer.ts";
import { CommitBuilder } from "../../src/storage/ledger/commit-builder.ts";
import { openLedger } from "../../src/storage/open-ledger.ts";
import { createTempDir } from "./temp-dir.ts";

export function createSubmitEvent(executionId: string, input: unknown, tenantId = "acme"): DomainEvent {
  const data = { tenantId, executionId, pipeline: "sync", executionClass: 1, status: "queued" } as const;
  return { type: "ExecutionQueued", data, payload: JSON.stringify({ input }) };
}

/** Two events, which leave one history row. */
export function createCancelledEvents(executionId: string, tenantId = "acme"): DomainEvent[] {
  return [
    createSubmitEvent(executionId, executionId, tenantId),
    { type: "ExecutionCancelled", data: { tenantId, executionId } },
  ];
}

export async function createStoredPool(dataDir = createTempDir(), ledgerLocation = join(dataDir, "ledger.db")) {
  const ledger = await openLedger(ledgerLocation);
  onTestFinished(() => ledger.close());
  const options = { ledger, pool: "etl", clock: systemClock, random: systemRandom };
  const appendEvents = async (events: DomainEvent[]) => {
    for (let index = 0; index < events.length; index += 500) {
      const builder = new CommitBuilder(await ledger.readHead("etl"), Date.now(), systemRandom);
      for (const event of events.slice(index, index + 500)) builder.add(event, "c", { subject: "controller" });
      await ledger.append("etl", builder.seal());
    }
  };
  /** Builds and records a snapshot, by default at the head. */
  const recordSnapshot = async (position = Infinity, expiredThrough?: number) => {
    const snapshot = (await buildSnapshotAt({ ...options, expiredThrough }, position))!;
    const { snapshotId, head, digest, bytes } = snapshot;
    await appendEvents([{ type: "SnapshotTaken", data: { snapshotId, head, digest, bytes } }]);
    return snapshot;
  };
  await appendEvents([{ type: "PoolCreated", data: { ledgerId: "stored", format: 2 } }]);
  return { ledger, ledgerLocation, options, dataDir, appendEvents, recordSnapshot };
}
