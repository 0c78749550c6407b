// The store calls that carry out a recorded removal. Each is idempotent, so any leader can repeat it after a crash.
import type { PendingRemoval } from "../../projections/retention.ts";
import type { EventData } from "../events/catalog.ts";
import { removePayloads } from "./ledger/chain.ts";
import type { UntypedLedgerEvent } from "./ledger/chain.ts";
import { getSnapshotStream } from "./ledger/ledger.ts";
import type { Ledger, PositionRange, Redaction, StoreTask } from "./ledger/ledger.ts";
import { CorruptSnapshotError, getSnapshotPosition } from "./snapshots/format.ts";
import { listPayloadPositions } from "./snapshots/read.ts";

export interface RemovalContext {
  readonly ledger: Ledger;
  readonly pool: string;
  readonly signal?: AbortSignal | undefined;
  /** Called before each store call. Returns that call's task. */
  readonly beginPhase?: ((phase: "trim" | "redact") => StoreTask) | undefined;
}

type EventFilter = (event: UntypedLedgerEvent) => boolean;

/** The snapshots, complete or not, whose heads are in the range [`first`, `end`). */
async function listSnapshotIds({ ledger, pool }: RemovalContext, first: number, end: number): Promise<string[]> {
  const snapshotIds = await ledger.listSnapshotIds(pool);
  return snapshotIds.filter((id) => getSnapshotPosition(id) >= first && getSnapshotPosition(id) < end).sort();
}

/** The ledger positions of the payloads that a snapshot refers to. */
async function readPayloadPositions(context: RemovalContext, snapshotId: string): Promise<Set<number>> {
  const { ledger, pool, signal } = context;
  const { hash: digest } = await ledger.readHead(getSnapshotStream(pool, snapshotId));
  const positions = new Set<number>();
  for await (const batch of listPayloadPositions(ledger, pool, { snapshotId, digest })) {
    signal?.throwIfAborted();
    for (const position of batch) positions.add(position);
  }
  return positions;
}

function deleteSnapshot({ ledger, pool, beginPhase }: RemovalContext, snapshotId: string): Promise<void> {
  return ledger.deleteStream(getSnapshotStream(pool, snapshotId), beginPhase?.("trim"));
}

function redactStream(
  { ledger, beginPhase }: RemovalContext,
  stream: string,
  ranges: readonly PositionRange[],
  shouldRemove: EventFilter,
): Promise<void> {
  const redaction: Redaction = { ranges, rewritePayloads: (commit) => removePayloads(commit, shouldRemove) };
  return ledger.redact(stream, redaction, beginPhase?.("redact"));
}

async function removeSnapshotPayloads(
  context: RemovalContext,
  snapshotId: string,
  shouldRemove: EventFilter = () => true,
): Promise<void> {
  const stream = getSnapshotStream(context.pool, snapshotId);
  const { position } = await context.ledger.readHead(stream);
  if (position > 0) await redactStream(context, stream, [[1, position]], shouldRemove);
}

async function trimHistory(context: RemovalContext, { start }: EventData<"HistoryTrimmed">): Promise<void> {
  await context.ledger.trim(context.pool, start, context.beginPhase?.("trim"));
  for (const snapshotId of await listSnapshotIds(context, 0, start.position)) await deleteSnapshot(context, snapshotId);
}

async function expireContent(
  context: RemovalContext,
  { snapshotId, throughPosition }: EventData<"ContentExpired">,
  previous: EventData<"ContentExpired"> | undefined,
): Promise<void> {
  const { ledger, pool } = context;
  const start = await ledger.readStart(pool);
  const retained = await readPayloadPositions(context, snapshotId);
  // The previous pass retained these. If a trim has passed that pass, they are gone with its snapshot.
  const isContinued = previous !== undefined && previous.throughPosition > start.position;
  const candidates = isContinued
    ? await readPayloadPositions(context, previous.snapshotId).catch((error: unknown) => {
        // It may also be absent, as after an import. The pass then begins at the start.
        if (!(error instanceof CorruptSnapshotError)) throw error;
      })
    : undefined;
  const after = isContinued && candidates ? previous.throughPosition : start.position;
  const released = Float64Array.from(candidates ?? []).filter((each) => each > start.position && !retained.has(each));
  const ranges = Array.from(released.sort(), (position): PositionRange => [position, position]);
  if (after < throughPosition) ranges.push([after + 1, throughPosition]);
  await redactStream(context, pool, ranges, ({ position }) => position <= throughPosition && !retained.has(position));
  for (const olderId of await listSnapshotIds(context, after, throughPosition))
    await removeSnapshotPayloads(context, olderId);
}

/** `erasures` maps each tenant to the position of its `TenantErased`. They share one pass over the history. */
async function eraseTenants(context: RemovalContext, erasures: ReadonlyMap<string, number>): Promise<void> {
  const getErasurePosition = ({ data }: UntypedLedgerEvent): number =>
    erasures.get((data as { tenantId: string }).tenantId) ?? 0;
  const lastPosition = erasures.values().reduce((a, b) => Math.max(a, b));
  await redactStream(context, context.pool, [[1, lastPosition]], (event) => event.position < getErasurePosition(event));
  for (const id of await listSnapshotIds(context, 0, lastPosition))
    await removeSnapshotPayloads(context, id, (event) => getSnapshotPosition(id) < getErasurePosition(event));
}

/** `removals` are durable, and in ascending order of position. */
export async function executeRemovals(context: RemovalContext, removals: readonly PendingRemoval[]): Promise<void> {
  const erasures = new Map<string, number>();
  for (const removal of removals) {
    if (removal.type === "HistoryTrimmed") await trimHistory(context, removal.data);
    else if (removal.type === "ContentExpired") await expireContent(context, removal.data, removal.previousExpiry);
    else erasures.set(removal.data.tenantId, removal.position);
  }
  if (erasures.size > 0) await eraseTenants(context, erasures);
}

export async function deleteReplacedSnapshots(
  context: RemovalContext,
  removals: readonly PendingRemoval[],
): Promise<void> {
  for (const { type, data } of removals)
    if (type === "ContentExpired" && data.replacedSnapshotId !== undefined)
      await deleteSnapshot(context, data.replacedSnapshotId);
}
