// The records of deleted pools. They outlive the pool's own stream, and let any controller complete a deletion.
import { z } from "zod";
import { systemClock } from "../../platform/clock.ts";
import { systemRandom } from "../../platform/random.ts";
import type { Runtime } from "../../platform/runtime.ts";
import type { PoolDeletion } from "../../protocol/results.ts";
import { LeaderlessStream } from "../ledger/leaderless-stream.ts";
import type { RecordMetadata } from "../ledger/leaderless-stream.ts";
import { DELETIONS_STREAM, EMPTY_HEAD, LedgerError } from "../ledger/ledger.ts";
import type { Head, Ledger } from "../ledger/ledger.ts";

const string = z.string();
const deletionRef = z.object({ pool: string, deletionId: string });

const deletionEvent = z.discriminatedUnion("type", [
  /** `ledgerId` is null if corruption hides it. `epoch` is the pool's last term, if the controller was leading it. */
  z.object({
    type: z.literal("PoolDeletionRequested"),
    data: deletionRef.extend({ ledgerId: string.nullable(), controllerId: string, epoch: string.optional() }),
  }),
  /** Another controller continues the deletion. */
  z.object({ type: z.literal("PoolDeletionClaimed"), data: deletionRef.extend({ controllerId: string }) }),
  /** Precedes the removal of the stream. It is repeated if a concurrent election moved the head. */
  z.object({
    type: z.literal("PoolDeleted"),
    data: deletionRef.extend({ head: z.object({ position: z.int(), hash: string }) }),
  }),
  /** With `manualStep`, the pool's bytes remain in the store's files until an operator has done what it says. */
  z.object({ type: z.literal("PoolDeletionCompleted"), data: deletionRef.extend({ manualStep: string.optional() }) }),
]);
export type DeletionEvent = z.infer<typeof deletionEvent>;

export interface DeletionRecord extends PoolDeletion {
  /** The controller that executes it. */
  controllerId: string;
  readonly epoch: string | undefined;
}

class DeletionTable {
  head: Head = EMPTY_HEAD;
  /** Oldest first. */
  readonly byPool = new Map<string, DeletionRecord[]>();

  applyEvent({ type, data }: DeletionEvent, { position, hash, at, actor }: RecordMetadata): void {
    this.head = { position, hash };
    const records = this.byPool.getOrInsert(data.pool, []);
    const record = records.find(({ deletionId }) => deletionId === data.deletionId);
    if (record === undefined) {
      if (type !== "PoolDeletionRequested") return;
      const request = { ...data, epoch: data.epoch, requestedAtUtc: at, requestedBy: actor.name ?? actor.subject };
      records.push({ ...request, head: null, isComplete: false, manualStep: null });
    } else if (type === "PoolDeletionClaimed") {
      record.controllerId = data.controllerId;
    } else if (type === "PoolDeleted") {
      record.head = data.head;
    } else if (type === "PoolDeletionCompleted") {
      [record.isComplete, record.manualStep] = [true, data.manualStep ?? null];
    }
  }
}

/** Its queries reflect the last `sync`. */
export class DeletionLog extends LeaderlessStream<DeletionEvent, DeletionTable> {
  constructor(
    ledger: Ledger,
    runtime: Pick<Runtime, "clock" | "random"> = { clock: systemClock, random: systemRandom },
  ) {
    super(ledger, { name: DELETIONS_STREAM, schema: deletionEvent }, () => new DeletionTable(), runtime);
  }

  /** A corrupt record must not stop every pool, so this returns its error, and keeps the records before it. */
  async syncUnlessCorrupt(): Promise<LedgerError | undefined> {
    try {
      await this.sync();
      return undefined;
    } catch (error) {
      if (error instanceof LedgerError && error.code === "ledger_damaged") return error;
      throw error;
    }
  }

  /** Of all pools that have had this name, oldest first. */
  listDeletions(pool: string): readonly Readonly<DeletionRecord>[] {
    return this.table.byPool.get(pool) ?? [];
  }

  findUnfinished(pool: string): Readonly<DeletionRecord> | undefined {
    return this.listDeletions(pool).find(({ isComplete }) => !isComplete);
  }

  /** Includes the names that are in use again. */
  listPools(): string[] {
    return [...this.table.byPool.keys()];
  }

  listUnfinishedPools(): string[] {
    return this.listPools().filter((pool) => this.findUnfinished(pool) !== undefined);
  }
}

export function toPoolDeletion(record: DeletionRecord): PoolDeletion {
  const { controllerId: _controllerId, epoch: _epoch, ...deletion } = record;
  return deletion;
}

export function formatDeletion({ pool, requestedAtUtc, requestedBy, head, isComplete }: PoolDeletion): string {
  const lastHead = head === null ? "" : `; its last head was ${head.position}:${head.hash}`;
  const request = `at the request of ${JSON.stringify(requestedBy)} on ${requestedAtUtc}`;
  return `pool "${pool}" ${isComplete ? "was" : "is being"} deleted ${request}${lastHead}`;
}
