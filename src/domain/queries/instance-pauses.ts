import type { InstancePause } from "../../../projections/instance-pauses.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import { Rejection } from "../../protocol/errors.ts";
import type { Fields } from "../../protocol/operations.ts";
import type { PausedInstance } from "../../protocol/results.ts";
import { formatIsoTime, scanTenantRange } from "./page.ts";
import type { PageEntry } from "./page.ts";

function toPageEntry({ key, tenantId, instance, pausedAt }: InstancePause): PageEntry {
  return [key, JSON.stringify({ tenantId, instance, pausedAtUtc: formatIsoTime(pausedAt) } satisfies PausedInstance)];
}

/** By tenant, then by instance. */
export function listPausedInstanceEntries(
  { instancePauses }: PoolState,
  query: Fields<"pausedInstances">,
): Iterable<PageEntry> | Rejection {
  const { tenantId, instance } = query;
  if (instance === undefined) return scanTenantRange(instancePauses.sorted, ({ key }) => key, query).map(toPageEntry);
  if (tenantId === undefined) return new Rejection("invalid_request", "instance: requires tenantId");
  const pause = instancePauses.get({ tenantId, instance });
  return pause === undefined ? [] : [toPageEntry(pause)];
}
