// The past state of a pool: the nearest snapshot and the events up to a position or time, folded into a temporary store
// and read through the controller's queries.
import { Replica } from "../storage/checkpoints/replica.ts";
import { TEMPORARY_STORE } from "../storage/checkpoints/store.ts";
import type { Pool } from "../sdk/client/pool.ts";
import { findLastEventBefore, readEventAt } from "../storage/ledger/lookups.ts";
import type { Ledger } from "../storage/ledger/ledger.ts";
import { LeaseholdError, toError, Rejection } from "../protocol/errors.ts";
import { validateId } from "../protocol/ids.ts";
import { listContainerEntries } from "../domain/queries/containers.ts";
import { listMemberEntries } from "../domain/queries/members.ts";
import { formatIsoTime, buildPage } from "../domain/queries/page.ts";
import type { PageEntry } from "../domain/queries/page.ts";
import { listQueueEntries } from "../domain/queries/queue.ts";
import { listExecutionEntries, listStateEntries } from "../domain/queries/stored.ts";
import type { RawJson } from "../protocol/json.ts";
import { serializeTimeRange } from "../sdk/client/events.ts";
import { queryWithContent } from "../storage/snapshots/payload-reads.ts";
import { LiveReplay } from "./live-replay.ts";
import { withStoredPool } from "./source.ts";
import type { LedgerFlags } from "./source.ts";

/** Just after the event at a position, or after the last event up to a time, in epoch milliseconds. */
export type PositionOrTime = { readonly position: number } | { readonly time: number };

/** Returns what the client's `Pool` would have returned, except for heartbeats, which are not in the ledger. */
export interface PastPool extends Pick<Pool, "name" | "queue" | "members" | "containers" | "state" | "executions"> {
  /** The last event that was folded. */
  readonly position: number;
  readonly atUtc: string;
}

export interface PastPoolOptions {
  /** Replays the whole retained history, which `executions` needs, instead of starting from the nearest snapshot. */
  readonly hasHistory?: boolean | undefined;
}

function unwrapResult<Value>(result: Value | Rejection): Value {
  if (result instanceof Rejection) throw toError(result);
  return result;
}

function parseEntries<Entry>(entries: Iterable<PageEntry> | Rejection): Entry[] {
  return Array.from(unwrapResult(entries), ([, json]) => JSON.parse(json) as Entry);
}

function createPastPool(ledger: Ledger, name: string, replica: Replica): PastPool {
  const { state } = replica;
  return {
    name,
    position: state.progress.position,
    atUtc: formatIsoTime(state.progress.at),
    queue: async (query = {}) => JSON.parse(unwrapResult(buildPage(listQueueEntries(state, query), query.limit)).text),
    members: async () => parseEntries(listMemberEntries(state)),
    containers: async (query = {}) => parseEntries(listContainerEntries(state, query)),
    async executions(query = {}) {
      const request = { ...query, ...serializeTimeRange(query) };
      for (const field of ["tenantId", "pipeline", "instance", "parentExecutionId"] as const)
        if (query[field] !== undefined) validateId(field, query[field]);
      const readPage = (): RawJson | Rejection => buildPage(listExecutionEntries(replica, request), request.limit);
      return JSON.parse(unwrapResult(await queryWithContent(ledger, name, state, readPage)).text);
    },
    async state({ tenantId, instance }) {
      replica.save();
      return parseEntries(
        listStateEntries(replica, validateId("tenantId", tenantId), validateId("instance", instance)),
      );
    },
  };
}

async function findPosition(ledger: Ledger, pool: string, target: PositionOrTime): Promise<number> {
  const head = await ledger.readHead(pool);
  const { position } = "position" in target ? target : await findLastEventBefore(ledger, pool, target.time + 1, head);
  const start = await ledger.readStart(pool);
  const createError = (problem: string): Error =>
    new LeaseholdError("invalid_request", `--at: pool "${pool}" ${problem}`);
  if (position > head.position) throw createError(`ends at position ${head.position}`);
  if (position > start.position) return position;
  const firstAt = formatIsoTime((await readEventAt(ledger, pool, start.position + 1))!.at);
  if (start.position === 0) throw createError(`was created later, at ${firstAt}`);
  throw createError(`retains its history only from position ${start.position + 1}, at ${firstAt}`);
}

/** Needs no controller. The `PastPool` is valid until `action` settles. */
export function withPoolAt<Result>(
  flags: LedgerFlags & PastPoolOptions,
  target: PositionOrTime,
  action: (pool: PastPool) => Promise<Result>,
): Promise<Result> {
  return withStoredPool(flags, async (ledger, pool) => {
    const until = await findPosition(ledger, pool, target);
    const replica = flags.hasHistory
      ? await Replica.replay({ ledger, pool, path: TEMPORARY_STORE, until })
      : (await LiveReplay.open({ ledger, pool, until })).replica;
    try {
      return await action(createPastPool(ledger, pool, replica));
    } finally {
      replica.close();
    }
  });
}
