// Compares what the store holds with the removals that the ledger records: nothing less is removed, and nothing more.
import { decodeUntypedCommit } from "../../../src/storage/ledger/chain.ts";
import type { UntypedLedgerEvent } from "../../../src/storage/ledger/chain.ts";
import { SNAPSHOT_PREFIX } from "../../../src/storage/ledger/ledger.ts";
import { getSnapshotPosition } from "../../../src/storage/snapshots/format.ts";
import type { Store } from "../environment/store.ts";
import { POOL } from "../environment/stored-streams.ts";
import type { History } from "./history.ts";

const getTenantId = ({ data }: UntypedLedgerEvent): string => (data as { tenantId: string }).tenantId;

/** Each stored event that has or had a payload, with the pool position whose state it belongs to. */
function* listContentEvents({ stored }: History): Generator<[position: number, event: UntypedLedgerEvent]> {
  for (const stream of [POOL, ...stored.listOtherStreams().filter((name) => name.startsWith(SNAPSHOT_PREFIX))]) {
    const snapshotPosition = stream === POOL ? undefined : getSnapshotPosition(stream.split("/").at(-1)!);
    for (const event of stored.listCommits(stream).flatMap(decodeUntypedCommit)) {
      if (event.payload !== undefined || event.isErased) yield [snapshotPosition ?? event.position, event];
    }
  }
}

export class RemovalCheck {
  readonly #store: Store;

  constructor(store: Store) {
    this.#store = store;
    store.onAppended.push((history, { type, data }) => {
      if (type === "RemovalCompleted") this.#checkCompleted(history, data.throughPosition);
    });
  }

  /** Call it at the end of a run, when no deposed leader can still change the store. */
  checkNothingElseRemoved(): void {
    const { simulator, history, wasReplaced } = this.#store;
    // A leader of the discarded history can finish a removal in the restored one.
    if (wasReplaced) return;
    const { retention } = history.state;
    if (history.stored.getStart(POOL).position > retention.startPosition)
      simulator.fail("durable", "the store is trimmed past the recorded start");
    for (const [position, event] of listContentEvents(history)) {
      if (event.isErased && !retention.isRemovalRecorded(position, getTenantId(event)))
        simulator.fail("durable", `a payload at position ${position} was removed without a record`);
    }
  }

  #checkCompleted(history: History, throughPosition: number): void {
    const { simulator } = this.#store;
    const erasedPositions = new Map<string, number>();
    for (const { type, data, position } of history.events.slice(0, throughPosition)) {
      if (type === "TenantErased") erasedPositions.set(data.tenantId, position);
      if (type === "HistoryTrimmed" && history.stored.getStart(POOL).position < data.start.position)
        simulator.fail("erased", `the trim to position ${data.start.position} completed, but the store has that event`);
    }
    if (erasedPositions.size === 0) return;
    simulator.count("check: an erased tenant had no payload in the store");
    for (const [position, event] of listContentEvents(history)) {
      if (event.payload !== undefined && position < (erasedPositions.get(getTenantId(event)) ?? 0)) {
        const problem = `${event.type} at position ${position} has a payload of ${getTenantId(event)} after its erasure`;
        simulator.fail("erased", problem);
      }
    }
  }
}
