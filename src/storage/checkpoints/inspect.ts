// Read-only inspection of a store that its controller may be writing: its position, and whether it matches a replay.
import { isDeepStrictEqual } from "node:util";
import { ERASED } from "../../../projections/payloads.ts";
import { PoolState } from "../../../projections/pool-state.ts";
import { KEY_SEPARATOR } from "../../../projections/tables.ts";
import { hasHistory } from "../ledger/lookups.ts";
import { HistoryTrimmedError } from "../ledger/ledger.ts";
import type { Ledger } from "../ledger/ledger.ts";
import { getRefillPath } from "./background-rebuild.ts";
import { Replica } from "./replica.ts";
import type { ReplayOptions } from "./replica.ts";
import type { StoreEntry } from "./rows.ts";
import { CheckpointStore, isCorruptStoreError, TEMPORARY_STORE } from "./store.ts";

const MAX_SHOWN_CHARS = 200;

/** All projections are folded together and saved in one transaction, so they always have the same position. */
export function listProjectionNames(): string[] {
  return ["executions", ...new PoolState().tables.map(({ name }) => name)].sort();
}

export interface StoreReport {
  /** The position of its checkpoint. Null if the store is unusable. */
  readonly position: number | null;
  readonly problem: string | null;
  /** Set while the store lacks the history rows up to `missingThrough`. Its replacement has reached `position`. */
  readonly indexing?: { readonly missingThrough: number; readonly position: number } | undefined;
}

function readRefillPosition(path: string): number {
  try {
    const refill = new CheckpointStore(getRefillPath(path), { isReadOnly: true });
    refill.close();
    return refill.head.position;
  } catch {
    // Its controller has not created it yet, or creates it again.
    return 0;
  }
}

async function withStore(
  { ledger, pool, path }: Pick<ReplayOptions, "ledger" | "pool" | "path">,
  findProblem: (store: CheckpointStore) => Promise<string | null>,
): Promise<StoreReport> {
  let store: CheckpointStore;
  try {
    store = new CheckpointStore(path, { isReadOnly: true });
  } catch (error) {
    return { position: null, problem: `unusable: ${(error as Error).message}` };
  }
  try {
    const { head, missingHistory } = store;
    const start = await ledger.readStart(pool);
    // A standby's store is empty until its first checkpoint.
    if (head.position === 0) return { position: 0, problem: null };
    if (head.position < start.position) throw new HistoryTrimmedError(pool, start);
    if (!(await hasHistory(ledger, pool, head))) return { position: null, problem: "of a replaced ledger" };
    const missingThrough = missingHistory?.position ?? 0;
    const indexing =
      missingThrough > start.position ? { missingThrough, position: readRefillPosition(path) } : undefined;
    return { position: head.position, problem: await findProblem(store), indexing };
  } catch (error) {
    if (error instanceof HistoryTrimmedError) return { position: null, problem: "behind the retained history" };
    if (!isCorruptStoreError(error) && !(error instanceof SyntaxError)) throw error;
    return { position: null, problem: `corrupt: ${(error as Error).message}` };
  } finally {
    store.close();
  }
}

export function inspectStore(ledger: Ledger, pool: string, path: string): Promise<StoreReport> {
  return withStore({ ledger, pool, path }, async () => null);
}

function formatValue(value: unknown): string {
  const text = value === undefined ? "nothing" : JSON.stringify(value);
  return text.length > MAX_SHOWN_CHARS ? `${text.slice(0, MAX_SHOWN_CHARS)}…` : text;
}

function formatEntryKey({ table, key }: StoreEntry): string {
  return `${table} ${key.split(KEY_SEPARATOR).map(formatValue).join(" ")}`;
}

function describeRowDifference(stored: unknown, replayed: unknown, path = ""): string {
  if (typeof stored === "object" && typeof replayed === "object" && stored !== null && replayed !== null) {
    const [storedEntries, replayedEntries] = [new Map(Object.entries(stored)), new Map(Object.entries(replayed))];
    const field = [...storedEntries.keys(), ...replayedEntries.keys()].find(
      (key) => !isDeepStrictEqual(storedEntries.get(key), replayedEntries.get(key)),
    );
    if (field !== undefined)
      return describeRowDifference(storedEntries.get(field), replayedEntries.get(field), `${path} ${field}`);
  }
  return `${path} is ${formatValue(stored)} in the store, and ${formatValue(replayed)} in the replay`;
}

/** A store has the payloads, and so the input sizes, that were in the ledger when it folded their events. */
function isEqualExceptForRemovals({ table, row }: StoreEntry, replayedRow: unknown): boolean {
  const [field, removedValue] = table === "payloads" ? ["text", ERASED] : ["inputBytes", 0];
  const [stored, replayed] = [Object(row), Object(replayedRow)] as Record<string, unknown>[];
  const isRemoved = stored![field] === removedValue || replayed![field] === removedValue;
  return isRemoved && isDeepStrictEqual({ ...stored, [field]: removedValue }, { ...replayed, [field]: removedValue });
}

function findFirstDifference(stored: CheckpointStore, replayed: CheckpointStore): string | null {
  const missingThrough = Math.max(stored.missingHistory?.position ?? 0, replayed.missingHistory?.position ?? 0);
  // A store cannot be closed while a query is open.
  using replayedEntries = replayed.listEntries(missingThrough);
  for (const entry of stored.listEntries(missingThrough)) {
    // Both lists end with the same key, so neither ends before a difference is found.
    const expected = replayedEntries.next().value as StoreEntry;
    if (entry.table !== expected.table || entry.key !== expected.key)
      return `the store has ${formatEntryKey(entry)} where the replay has ${formatEntryKey(expected)}`;
    if (!isDeepStrictEqual(entry.row, expected.row) && !isEqualExceptForRemovals(entry, expected.row))
      return `${formatEntryKey(entry)}:${describeRowDifference(entry.row, expected.row)}`;
  }
  return null;
}

export interface VerifyOptions extends Pick<ReplayOptions, "ledger" | "pool" | "path"> {
  readonly onProgress?: ((position: number, total: number) => void) | undefined;
}

/** Replays up to the store's own position, so that a pool can be checked while it is being served. */
export function verifyStore({ onProgress, ...options }: VerifyOptions): Promise<StoreReport> {
  return withStore(options, async (store) => {
    store.checkIntegrity();
    const until = store.head.position;
    const reportProgress = (position: number): void => onProgress?.(position, until);
    const replica = await Replica.replay({ ...options, path: TEMPORARY_STORE, until, onProgress: reportProgress });
    try {
      return findFirstDifference(store, replica.store);
    } finally {
      replica.close();
    }
  });
}
