// What a history records about its snapshots, and whether the stored snapshots are those.
import type { EventData } from "../events/catalog.ts";
import type { LedgerEvent } from "../storage/ledger/chain.ts";
import { isSameHead } from "../storage/ledger/ledger.ts";
import { getSnapshotPosition } from "../storage/snapshots/format.ts";
import { readSnapshotInfo } from "../storage/snapshots/read.ts";
import { quoteId, ViolationError } from "./checker/violation.ts";
import { isSnapshotRetired } from "./origin.ts";
import type { Origin } from "./origin.ts";

/** Runs `check`, and ignores its failure if retention has meanwhile deleted the snapshot at `position`. */
export async function checkUnlessRetired(
  origin: Pick<Origin, "store" | "pool">,
  position: number,
  check: () => Promise<void>,
): Promise<void> {
  try {
    await check();
  } catch (error) {
    if (!(await isSnapshotRetired(origin.store, origin.pool, position))) throw error;
  }
}

export class SnapshotRecords {
  readonly #origin: Origin;
  readonly #taken = new Map<string, EventData<"SnapshotTaken">>();
  /** The snapshot ids of the last `ContentExpired`, and of the earlier ones that a pending removal may read. */
  #expiryIds: string[] = [];
  #lastTrim: EventData<"HistoryTrimmed"> | undefined;
  #isStartRecorded: boolean;

  constructor(origin: Origin) {
    this.#origin = origin;
    // The record of an earlier start may be before the base.
    this.#isStartRecorded = origin.base?.head.position !== origin.start.position;
  }

  /** Call with each event after the origin, in order. */
  observe({ type, data }: LedgerEvent): void {
    if (type === "SnapshotTaken") this.#taken.set(data.snapshotId, data);
    else if (type === "ContentExpired") this.#expiryIds.push(data.snapshotId);
    else if (type === "RemovalCompleted") this.#expiryIds = this.#expiryIds.slice(-1);
    else if (type === "HistoryTrimmed") {
      this.#lastTrim = data;
      this.#isStartRecorded ||= data.snapshotId === this.#origin.base?.snapshotId;
    }
  }

  /** The snapshots after the base that a controller needs. The others only make replays faster. */
  listRequiredIds(): string[] {
    const basePosition = this.#origin.base?.head.position ?? 0;
    const trimPosition = this.#lastTrim?.start.position ?? 0;
    const ids = new Set([...this.#expiryIds, this.#lastTrim?.snapshotId ?? ""]);
    return [...ids].filter((id) => getSnapshotPosition(id) >= Math.max(basePosition + 1, trimPosition));
  }

  /** Call after the last event. Throws `ViolationError` or `CorruptSnapshotError`. */
  async check(): Promise<void> {
    const { store, pool, start, base, isExport } = this.#origin;
    if (!this.#isStartRecorded) {
      const problem = "the history starts after this position, and no HistoryTrimmed records that";
      throw new ViolationError("retention", start.position, problem);
    }
    if (base !== undefined) this.#compareWithRecord(base.snapshotId, base);
    const storedIds = (await store.listSnapshotIds(pool)).filter((id) => isExport || this.#taken.has(id));
    for (const id of [...new Set([...storedIds, ...this.listRequiredIds()])].sort()) {
      await checkUnlessRetired(this.#origin, getSnapshotPosition(id), async () =>
        this.#compareWithRecord(id, await readSnapshotInfo(store, pool, id)),
      );
    }
  }

  #compareWithRecord(snapshotId: string, stored: EventData<"SnapshotTaken"> | undefined): void {
    const recorded = this.#taken.get(snapshotId);
    const isRecorded = stored && recorded?.digest === stored.digest && isSameHead(recorded.head, stored.head);
    if (isRecorded) return;
    const problem = stored === undefined ? "is missing or incomplete" : "is not the one that SnapshotTaken records";
    const position = recorded?.head.position ?? stored?.head.position ?? getSnapshotPosition(snapshotId);
    throw new ViolationError("snapshot", position, `snapshot ${quoteId(snapshotId)} ${problem}`);
  }
}
