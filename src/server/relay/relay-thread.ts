// The worker thread that `startRelay` starts.
import { parentPort, workerData } from "node:worker_threads";
import { isLedgerCorruption } from "../controller/resources/faults.ts";
import type { FaultKind } from "../controller/resources/faults.ts";
import { openLedger } from "../../storage/open-ledger.ts";
import { getBackoffMs, sleep, systemClock } from "../../platform/clock.ts";
import { connectJetStream, isSequenceConflict } from "../../platform/nats/jetstream.ts";
import { createStreamDefinition } from "./cloud-event.ts";
import { copyEvents } from "./copy.ts";
import { formatNotRelayed } from "./relay.ts";
import type { RelayData, RelayCommand, RelayReport } from "./relay.ts";
import type { StreamRemovals } from "./stream-removals.ts";

const FIRST_RETRY_MS = 50;
const MAX_RETRY_MS = 5_000;
const PROGRESS_INTERVAL_MS = 250;

const { connection, location, payloads: hasPayloads = false, maxBytes } = workerData as RelayData;
/** If either promise rejects, the thread fails. */
const opened = Promise.all([openLedger(location, { isReadOnly: true }), connectJetStream(connection)]);

const changedPositions = new Map<string, number>();

function sendReport(report: RelayReport): void {
  parentPort!.postMessage(report);
}

function formatBlocked(stream: string, consumer: string): string {
  const fix = "run or delete that consumer, or raise the stream's limits";
  return formatNotRelayed(
    `stream ${stream} is full of messages that consumer ${consumer} has not acknowledged; ${fix}`,
  );
}

async function relayPool(pool: string, removals: StreamRemovals, signal: AbortSignal): Promise<void> {
  const [ledger, jetStream] = await opened;
  const definition = createStreamDefinition(pool, maxBytes);
  const stream = jetStream.openStream(definition);
  let failureCount = 0;
  const reportedMessages = new Map<FaultKind, string | undefined>();
  const reportFault = (kind: FaultKind, message: string | undefined): void => {
    // The first report is always sent, because it may end a fault of the pool's previous run.
    if (signal.aborted || (reportedMessages.has(kind) && message === reportedMessages.get(kind))) return;
    reportedMessages.set(kind, message);
    sendReport({ type: "fault", pool, kind, message });
  };
  const listener = {
    onWorking(): void {
      failureCount = 0;
      reportFault("relay_failed", undefined);
    },
    onRelayed: (position: number): void => void changedPositions.set(pool, position),
    onBlocked: (consumer: string | undefined): void =>
      reportFault("relay_blocked", consumer && formatBlocked(definition.name, consumer)),
    onGap: (message: string): void => sendReport({ type: "fault", pool, kind: "relay_gap", message }),
    onPayloadOmitted(): void {
      const message = "the relay omitted a payload that does not fit the broker's max_payload; raise that to 1 MiB";
      sendReport({ type: "fault", pool, kind: "message_too_large", message });
    },
  };
  while (!signal.aborted) {
    try {
      await copyEvents({ ledger, pool, stream, signal, clock: systemClock, hasPayloads, removals, ...listener });
    } catch (error) {
      if (signal.aborted) return;
      failureCount += 1;
      const { message } = error as Error;
      // One sequence mismatch is routine: the previous leader's messages may still have been in flight.
      if (failureCount > 1 || !isSequenceConflict(error)) reportFault("relay_failed", formatNotRelayed(message));
      // A ledger that was replaced during the run also breaks the hash chain, but only once.
      if (failureCount > 1 && isLedgerCorruption(error)) reportFault("ledger_corrupt", message);
      await sleep(systemClock, getBackoffMs(failureCount, FIRST_RETRY_MS, MAX_RETRY_MS), signal);
    }
  }
}

setInterval(() => {
  if (changedPositions.size > 0) sendReport({ type: "progress", positions: changedPositions });
  changedPositions.clear();
}, PROGRESS_INTERVAL_MS);

const running = new Map<string, { readonly stop: AbortController; readonly ended: Promise<void> }>();
let lastAcknowledgement: Promise<unknown> = Promise.resolve();

parentPort!.on("message", (command: RelayCommand) => {
  // In a worker, this ends only the thread.
  if (command === "close") process.exit();
  const ledPools = new Map(command);
  const stopped = [lastAcknowledgement];
  for (const [pool, { stop, ended }] of running) {
    if (ledPools.has(pool)) continue;
    stop.abort();
    stopped.push(ended);
    running.delete(pool);
  }
  for (const [pool, removals] of ledPools) {
    if (running.has(pool)) continue;
    const stop = new AbortController();
    running.set(pool, { stop, ended: relayPool(pool, removals, stop.signal) });
  }
  lastAcknowledgement = Promise.all(stopped).then(() => sendReport({ type: "acknowledged" }));
});
await opened;
sendReport({ type: "started" });
