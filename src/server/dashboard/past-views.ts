// Answers the dashboard's queries from a replica at a past position.
import type { Execution } from "../../../projections/executions.ts";
import { findExecution, HISTORY_MISSING } from "../../domain/history.ts";
import type { Replica } from "../../storage/checkpoints/replica.ts";
import type { Ledger } from "../../storage/ledger/ledger.ts";
import { queryWithContent } from "../../storage/snapshots/payload-reads.ts";
import { toError, Rejection } from "../../protocol/errors.ts";
import type { RawJson } from "../../protocol/json.ts";
import type { Fields, Result } from "../../protocol/operations.ts";
import { listContainerEntries } from "../../domain/queries/containers.ts";
import { serializeExecution } from "../../domain/queries/executions.ts";
import { listMemberEntries } from "../../domain/queries/members.ts";
import { buildPage, formatIsoTime } from "../../domain/queries/page.ts";
import type { ScanResult } from "../../domain/queries/page.ts";
import { getPoolInfo } from "../../domain/queries/pool.ts";
import { listQueueEntries } from "../../domain/queries/queue.ts";
import { getRotation } from "../../domain/queries/rotation.ts";
import { listExecutionEntries } from "../../domain/queries/stored.ts";
import { collectViews } from "./pool-views.ts";
import type { CollectedViews, QueryName } from "./pool-views.ts";
import type { SnapshotQuery } from "./types.ts";

type QueryHandlers = { [Name in QueryName]: (fields: Fields<Name>) => Result<Name> | Promise<Result<Name>> };

function buildParsedPage<Page>(entries: Iterable<ScanResult> | Rejection, limit: number | undefined): Page {
  return parsePage(buildPage(entries, limit));
}

function parsePage<Page>(json: RawJson | Rejection): Page {
  if (json instanceof Rejection) throw toError(json);
  return JSON.parse(json.text) as Page;
}

export interface PastSource {
  readonly ledger: Ledger;
  readonly pool: string;
  /** Its store must be up to date. */
  readonly replica: Replica;
  /** Looks in a controller's current store, for an execution that finished before the replica's snapshot. */
  readonly findStored: (tenantId: string, executionId: string) => Execution | undefined;
}

function findPastExecution({ replica: { state }, findStored }: PastSource, ref: Fields<"execution">): Execution {
  const found = findExecution(state, ref.tenantId, ref.executionId);
  const notSubmitted = new Rejection("not_found", "it was not submitted yet");
  if (found === undefined) throw toError(notSubmitted);
  if (!(found instanceof Rejection)) return found;
  const stored = findStored(ref.tenantId, ref.executionId);
  if (stored !== undefined && stored.position > state.progress.position) throw toError(notSubmitted);
  const lastPosition = Math.max(stored?.finishPosition ?? Infinity, stored?.lateErrorPosition ?? 0);
  if (lastPosition <= state.progress.position) return stored!;
  throw toError(found);
}

/** Rejects with the message of `HISTORY_MISSING` if a view needs rows that a partial replica lacks. */
export function computePastViews(source: PastSource, snapshotQuery: SnapshotQuery): Promise<CollectedViews> {
  const { ledger, pool, replica } = source;
  const { state } = replica;
  const now = snapshotQuery.time ?? state.progress.at;
  const handlers: QueryHandlers = {
    pool: () => getPoolInfo(pool, state),
    rotation: (query) => getRotation(state, query, now),
    queue: (query) => buildParsedPage(listQueueEntries(state, { ...query, now }), query.limit),
    async executions(query) {
      // A replica that starts from a snapshot lacks what had finished by then, so it lists only later submits.
      const isPartial = listExecutionEntries(replica, { status: query.status }) === HISTORY_MISSING;
      const since = isPartial ? formatIsoTime(replica.store.missingHistory!.at + 1) : undefined;
      const listEntries = () => buildPage(listExecutionEntries(replica, { ...query, since }, now), query.limit);
      const page = parsePage<Result<"executions">>(await queryWithContent(ledger, pool, state, listEntries));
      return { ...page, listedSince: since };
    },
    members: ({ after, limit }) => buildParsedPage(listMemberEntries(state, after), limit),
    containers: (query) => buildParsedPage(listContainerEntries(state, query), query.limit),
    async execution(ref) {
      const execution = findPastExecution(source, ref);
      return JSON.parse(
        await queryWithContent(ledger, pool, state, () => serializeExecution(state, execution, now)),
      ) as Result<"execution">;
    },
  };
  return collectViews(async (name, fields) => handlers[name](fields), snapshotQuery);
}
