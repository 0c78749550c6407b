// A user-defined fold over a pool's events. State and cursor are saved atomically and only between pages, so each event
// is applied to the state exactly once, even across crashes.
import type { EventType } from "../../events/catalog.ts";
import type { PoolEvent } from "../../events/envelope.ts";
import { parseCursor } from "../../protocol/cursor.ts";
import { hasCode } from "../../protocol/errors.ts";
import type { LeaseholdError } from "../../protocol/errors.ts";
import { sleep } from "../../platform/clock.ts";
import type { Clock } from "../../platform/clock.ts";
import { createFileCheckpoint } from "./checkpoint-file.ts";
import { readEventPages } from "./events.ts";
import type { EventOptions } from "./events.ts";
import type { RpcClient } from "../rpc/rpc-client.ts";
import { createInputError, validateFunction } from "../rpc/arguments.ts";

const SAVE_INTERVAL_MS = 1_000;
const MISSING_POOL_RETRY_MS = 500;

export interface Snapshot<State> {
  /** Identifies the pool, the version and the filter. A snapshot with a different `definition` is ignored. */
  readonly definition: string;
  readonly cursor: string;
  readonly state: State;
}

/** Storage for one snapshot. `save` must be atomic, and must not keep a reference to `snapshot.state`. */
export interface ProjectionCheckpoint<State> {
  load(): Snapshot<State> | null | undefined | Promise<Snapshot<State> | null | undefined>;
  save(snapshot: Snapshot<State>): unknown;
}

export interface ProjectionOptions<State, Type extends EventType = EventType> extends Pick<
  EventOptions<Type>,
  "types" | "tenantId" | "payloads" | "follow" | "signal"
> {
  /** Returns the state before the first event. It is called again for each rebuild. */
  readonly initial: () => State;
  /** Returns the next state, or mutates `state` and returns nothing. */
  readonly evolve: (state: State, event: PoolEvent<Type>) => State | void | Promise<State | void>;
  /** A file path or a custom store. Without one, every run begins at the first retained event. */
  readonly checkpoint?: string | ProjectionCheckpoint<State> | undefined;
  /** Change it when the semantics of `initial` or `evolve` change, to force a rebuild. */
  readonly version?: string | number | undefined;
  /**
   * Applies when a recorded restore has discarded events that were already folded. `"rebuild"`, the default, folds the
   * restored history from its beginning. `"resume"` keeps the state, and continues after the last common event.
   */
  readonly afterRestore?: "rebuild" | "resume" | undefined;
  /**
   * Applies when retention has deleted events that were not folded yet. `"throw"`, the default, throws
   * `cursor_expired`. `"rebuild"` continues at the first retained event with the initial state, and `"resume"` with the
   * current one.
   */
  readonly afterExpiry?: "throw" | "rebuild" | "resume" | undefined;
}

export interface Projected<State> {
  readonly state: State;
  /** The last event that was folded or filtered out. */
  readonly position: number;
  readonly cursor: string;
  /** False until the projection has reached the ledger's head. */
  readonly isCaughtUp: boolean;
}

export async function* runProjection<State, Type extends EventType>(
  rpcClient: RpcClient,
  clock: Clock,
  options: ProjectionOptions<State, Type>,
): AsyncGenerator<Projected<State>> {
  const { initial, evolve, checkpoint: pathOrStore, version, ...otherOptions } = options;
  const { afterRestore = "rebuild", afterExpiry = "throw", ...eventOptions } = otherOptions;
  const { types, tenantId, payloads = false, follow, signal, ...rest } = eventOptions;
  const [unknown] = Object.keys(rest);
  if (unknown !== undefined) throw createInputError(`${unknown}: is not a known option`);
  validateFunction("initial", initial);
  validateFunction("evolve", evolve);
  if (afterRestore !== "rebuild" && afterRestore !== "resume") {
    throw createInputError('afterRestore: must be "rebuild" or "resume"');
  }
  if (!["throw", "rebuild", "resume"].includes(afterExpiry))
    throw createInputError('afterExpiry: must be "throw", "rebuild" or "resume"');
  const checkpoint = typeof pathOrStore === "string" ? createFileCheckpoint<State>(pathOrStore) : pathOrStore;
  const readOptions = { types, tenantId, payloads, follow, signal };
  // The subject identifies the pool and, for a tenant client, the tenant.
  const definition = JSON.stringify([rpcClient.subject, version, types && [...types].sort(), tenantId, payloads]);

  const stored = await checkpoint?.load();
  /** Undefined before the first page, and while a page is partially folded. */
  let snapshot = stored?.definition === definition ? stored : undefined;
  let savedCursor = snapshot?.cursor;
  let savedAt = -Infinity;
  let isReplaced = false;
  const save = async (): Promise<void> => {
    if (snapshot === undefined || snapshot.cursor === savedCursor) return;
    await checkpoint?.save(snapshot);
    [savedCursor, savedAt] = [snapshot.cursor, clock.monotonicMs()];
  };

  try {
    for (;;) {
      let state = snapshot === undefined ? initial() : snapshot.state;
      let wasCaughtUp = false;
      try {
        for await (const { events, isEmpty, cursor, isCaughtUp } of readEventPages(rpcClient, {
          ...readOptions,
          after: snapshot?.cursor,
        })) {
          [snapshot, isReplaced] = [undefined, false];
          for (const event of events) {
            if (signal?.aborted) return;
            const next = await evolve(state, event);
            if (next !== undefined) state = next;
          }
          snapshot = { definition, cursor, state };
          if (clock.monotonicMs() - savedAt >= SAVE_INTERVAL_MS) await save();
          const hasUpdate = !isEmpty || (isCaughtUp && !wasCaughtUp);
          if (!hasUpdate) continue;
          wasCaughtUp = isCaughtUp;
          yield { state, position: parseCursor(cursor).position, cursor, isCaughtUp };
        }
        return;
      } catch (error) {
        const isExpired = hasCode(error, "cursor_expired");
        const action = isExpired ? afterExpiry : hasCode(error, "ledger_replaced") ? afterRestore : "throw";
        const resumeCursor = action === "resume" ? (error as LeaseholdError).resumeCursor : undefined;
        if (snapshot !== undefined && resumeCursor !== undefined) {
          snapshot = { ...snapshot, cursor: resumeCursor };
          continue;
        }
        // An empty replacement ledger has no pool until a member or an operator creates it again.
        if (follow && isReplaced && hasCode(error, "pool_not_found")) await sleep(clock, MISSING_POOL_RETRY_MS, signal);
        // Without a snapshot, the error came from `evolve`, and a rebuild would only reproduce it.
        else if (snapshot === undefined || action === "throw") throw error;
        [snapshot, isReplaced] = [undefined, !isExpired];
      }
    }
  } finally {
    await save();
  }
}
