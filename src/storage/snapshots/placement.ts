// Finds a past position at which a snapshot can replace the history before it.
import { isFinished } from "../../../projections/executions.ts";
import { joinKey } from "../../../projections/tables.ts";
import { decodeCommit } from "../ledger/chain.ts";
import type { LedgerEvent } from "../ledger/chain.ts";
import type { LedgerReader } from "../ledger/ledger.ts";
import { readCommitAt, readEvents } from "../ledger/lookups.ts";

/** The position of the last commit that ends at or before `position`, or `start`. */
async function findCommitEnd(ledger: LedgerReader, pool: string, start: number, position: number): Promise<number> {
  while (position > start) {
    const commit = (await readCommitAt(ledger, pool, position))!;
    if (commit.position === position) return position;
    position = commit.previous.position;
  }
  return start;
}

function getFinishedKey({ type, data }: LedgerEvent): string | undefined {
  const isLeaseEnd = type === "LeaseReleased" || type === "LeaseExpired" || type === "LeaseLost";
  const isOutcome = isLeaseEnd ? data.status !== null && isFinished(data.status) : type === "ExecutionCancelled";
  const { tenantId, executionId } = data as { tenantId: string; executionId: string };
  return isOutcome ? joinKey(tenantId, executionId) : undefined;
}

/**
 * A format 1 `ExecutionRetried` needs the finished execution, which no snapshot has. Returns the positions of each such
 * event and of the outcome that it follows.
 */
async function listFormat1Retries(
  ledger: LedgerReader,
  pool: string,
  start: number,
): Promise<{ outcome: number; retry: number }[]> {
  const retriedKeys = new Set<string>();
  let lastRetry = 0;
  for await (const commit of ledger.read(pool, start)) {
    if (commit.format !== 1) break;
    if (!commit.facts.includes('"ExecutionRetried"')) continue;
    for (const { type, data, position } of decodeCommit(commit)) {
      if (type !== "ExecutionRetried") continue;
      retriedKeys.add(joinKey(data.tenantId, data.executionId));
      lastRetry = position;
    }
  }
  const outcomes = new Map<string, number>();
  const retries = [];
  for await (const events of readEvents(ledger, pool, start, lastRetry)) {
    for (const event of events) {
      const key = getFinishedKey(event);
      if (key !== undefined && retriedKeys.has(key)) outcomes.set(key, event.position);
      if (event.type !== "ExecutionRetried") continue;
      const outcome = outcomes.get(joinKey(event.data.tenantId, event.data.executionId)) ?? start;
      retries.push({ outcome, retry: event.position });
    }
  }
  return retries;
}

/** The last such position up to `maxPosition`. Undefined unless it is after the start of the history. */
export async function findSnapshotPosition(
  ledger: LedgerReader,
  pool: string,
  maxPosition: number,
): Promise<number | undefined> {
  const [{ position: start }, head] = [await ledger.readStart(pool), await ledger.readHead(pool)];
  let position = await findCommitEnd(ledger, pool, start, Math.min(maxPosition, head.position));
  if (position > start && (await readCommitAt(ledger, pool, position))!.format === 1) {
    const retries = await listFormat1Retries(ledger, pool, start);
    const findBlocking = (): { outcome: number } | undefined =>
      retries.find(({ outcome, retry }) => outcome <= position && position < retry);
    for (let blocking; position > start && (blocking = findBlocking());)
      position = await findCommitEnd(ledger, pool, start, blocking.outcome - 1);
  }
  return position > start ? position : undefined;
}
