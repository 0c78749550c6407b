// Answers `delete` and `deletions`, and rejects the requests to a deleted pool. None of this uses the pool's loop or its
// projections, so a halted pool can be deleted too.
import { sleep } from "../../../platform/clock.ts";
import { parseCursor } from "../../../protocol/cursor.ts";
import { quoteValue, Rejection } from "../../../protocol/errors.ts";
import type { Request, Result } from "../../../protocol/operations.ts";
import { formatDeletion, toPoolDeletion } from "../../../storage/deletions/deletion-log.ts";
import type { DeletionRecord } from "../../../storage/deletions/deletion-log.ts";
import { readLedgerId } from "../../../storage/snapshots/lineage.ts";
import type { Command, RequestBatch } from "../requests/request-batch.ts";
import { isLedgerCorruption, toRejection } from "../resources/faults.ts";
import type { DeletionContext } from "./context.ts";
import type { PoolDeleter } from "./pool-deleter.ts";

/** Fits one request with four ids of the maximum length. */
const MAX_MESSAGE_BYTES = 4_096;
const POLL_INTERVAL_MS = 20;
/** `delete` replies with its progress after this many polls, which is before the SDK sends it again. */
const MAX_POLLS = 12;

export interface DeletionTarget {
  readonly context: DeletionContext;
  readonly pool: string;
  readonly deleter: PoolDeleter;
  /** The term of this controller, if it leads the pool. */
  readonly epoch: string | undefined;
  /** Called once a deletion is recorded. */
  readonly onRecorded: () => void;
}

/** A false match of the search, as in a tenant's input, only parses a small message earlier than the loop would. */
export function listDeletionCommands(requestBatch: RequestBatch): Command[] {
  const { caller, bytes, hasCommands } = requestBatch;
  if (caller.kind !== "admin" || bytes > MAX_MESSAGE_BYTES || !hasCommands || !requestBatch.includes('"delet'))
    return [];
  return requestBatch.commands.filter(({ request: { op } }) => op === "delete" || op === "deletions");
}

/** A process gets a code of its own, because it registers again after `pool_not_found`. */
export function rejectForDeletedPool(requestBatch: RequestBatch, deletion: Readonly<DeletionRecord>): void {
  const { kind } = requestBatch.caller;
  const description = kind === "admin" ? formatDeletion(deletion) : `pool "${deletion.pool}" was deleted`;
  const message = `${description}; an operator can use the name again with \`leasehold pool set ${deletion.pool}\``;
  requestBatch.rejectRemaining(new Rejection(kind === "member" ? "pool_deleted" : "pool_not_found", message));
}

/** Rejects a process of a deleted pool, which would otherwise reclaim its containers and state into the new one. */
export function tryRejectFormerProcess(
  requestBatch: RequestBatch,
  deletions: readonly Readonly<DeletionRecord>[],
  currentLedgerId: string,
): boolean {
  if (requestBatch.caller.kind !== "member") return false;
  const isFormer = ({ ledgerId }: DeletionRecord): boolean =>
    // A restore of a backup can bring a deleted pool back.
    ledgerId !== null &&
    ledgerId !== currentLedgerId &&
    requestBatch.includes(ledgerId) &&
    requestBatch.commands.some(
      ({ request }) => "cursor" in request && request.cursor && parseCursor(request.cursor).ledgerId === ledgerId,
    );
  if (!deletions.some(isFormer)) return false;
  const message = "the pool of this process was deleted, and its name now belongs to a new pool; start a new process";
  requestBatch.rejectRemaining(new Rejection("pool_deleted", message));
  return true;
}

async function readLedgerIdUnlessCorrupt({ context, pool }: DeletionTarget): Promise<string | null> {
  try {
    return (await readLedgerId(context.ledger, pool)) ?? null;
  } catch (error) {
    if (isLedgerCorruption(error)) return null;
    throw error;
  }
}

/** Returns the deletion that answers `request`, and records it unless it exists. */
async function recordDeletion(
  target: DeletionTarget,
  { requestBatch, request }: Command & { request: Request<"delete"> },
): Promise<Readonly<DeletionRecord> | Rejection> {
  const { context, pool, epoch } = target;
  const { ledger, deletions, controllerId, runtime } = context;
  const { deletionId = runtime.random.id(), ledgerId: expectedLedgerId } = request;
  const findRecord = (): Readonly<DeletionRecord> | undefined =>
    deletions.listDeletions(pool).find((each) => each.deletionId === deletionId) ?? deletions.findUnfinished(pool);
  await deletions.sync();
  const knownCount = deletions.listDeletions(pool).length;
  const existing = findRecord();
  if (existing !== undefined) return existing;

  const exists = (await ledger.readHead(pool)).position > 0;
  const ledgerId = exists ? await readLedgerIdUnlessCorrupt(target) : null;
  if (!exists || (expectedLedgerId ?? ledgerId) !== ledgerId) {
    const earlier = deletions.listDeletions(pool).findLast((each) => each.ledgerId === expectedLedgerId);
    const which = expectedLedgerId === undefined ? "" : ` with ledgerId ${quoteValue(expectedLedgerId)}`;
    return earlier ?? new Rejection("pool_not_found", `there is no pool "${pool}"${which}`);
  }
  await deletions.appendEvent(requestBatch.getActor(request), () =>
    // A concurrent request has deleted the pool that was read above.
    deletions.listDeletions(pool).length > knownCount
      ? undefined
      : { type: "PoolDeletionRequested", data: { pool, deletionId, ledgerId, controllerId, epoch } },
  );
  return findRecord() ?? deletions.listDeletions(pool).at(-1)!;
}

async function deletePool(
  target: DeletionTarget,
  command: Command & { request: Request<"delete"> },
): Promise<Result<"delete"> | Rejection> {
  const deletion = await recordDeletion(target, command);
  if (deletion instanceof Rejection) return deletion;
  target.onRecorded();
  for (let poll = 0; poll < MAX_POLLS && !deletion.isComplete; poll += 1)
    await sleep(target.context.runtime.clock, POLL_INTERVAL_MS);
  return { ...toPoolDeletion(deletion), progress: (!deletion.isComplete && target.deleter.progress) || null };
}

async function listDeletions({ context: { deletions }, pool }: DeletionTarget): Promise<Result<"deletions">> {
  await deletions.sync();
  return { deletions: deletions.listDeletions(pool).map(toPoolDeletion) };
}

/** Never rejects. */
export async function answerDeletionCommand(target: DeletionTarget, command: Command): Promise<void> {
  const { request, requestBatch, index } = command;
  const result = request.op === "delete" ? deletePool(target, { ...command, request }) : listDeletions(target);
  requestBatch.setResult(index, await result.catch(toRejection));
}
