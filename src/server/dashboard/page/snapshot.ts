// Queries for the views that exist both for the current state and for a past position.
import type { Snapshot, SnapshotQuery, ViewName } from "../types.ts";
import { getJson } from "./api.ts";
import { useQuery } from "./query.ts";
import type { Query } from "./query.ts";
import { useViewContext } from "./view-context.ts";

export const LIVE_INTERVAL_MS = 1_000;

export function fetchSnapshot<Name extends ViewName = never>(
  pool: string,
  views: readonly Name[],
  fields: SnapshotQuery,
  signal?: AbortSignal,
): Promise<Snapshot<Name>> {
  return getJson(`dashboard/pools/${pool}/snapshot`, { ...fields, views: ["info", ...views].join() }, signal);
}

/** `request` tells a panel what its data is for, since the route changes before the data does. */
export type LoadedSnapshot<Name extends ViewName> = Snapshot<Name> & { readonly request: SnapshotQuery };

/** Reads `views` at the position that the page shows. */
export function useSnapshot<Name extends ViewName>(
  views: readonly Name[],
  fields: SnapshotQuery = {},
  intervalMs = LIVE_INTERVAL_MS,
): Query<LoadedSnapshot<Name>> {
  const { pool, at, time } = useViewContext();
  const request = { ...fields, at, time };
  return useQuery(
    [views, request],
    async (signal) => ({ ...(await fetchSnapshot(pool, views, request, signal)), request }),
    {
      intervalMs,
      isPast: at !== undefined,
    },
  );
}
