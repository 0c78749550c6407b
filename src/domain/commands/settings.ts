import { isDeepStrictEqual } from "node:util";
import type { PoolState } from "../../../projections/pool-state.ts";
import { mergeSettings, resolveSettings, TENANT_DEFAULTS } from "../../../projections/settings.ts";
import type { TenantSettings } from "../../../projections/settings.ts";
import { quoteValue, Rejection } from "../../protocol/errors.ts";
import { MAX_CONTENT_BYTES } from "../../protocol/limits.ts";
import type { Request } from "../../protocol/operations.ts";
import type { CommandContext } from "./command-context.ts";
import { checkNotErasing } from "./erasure-checks.ts";

const CLEARED_TENANT = Object.fromEntries(Object.keys(TENANT_DEFAULTS).map((name) => [name, null]));

type TenantChange = Request<"configure">["tenantDefaults"];

function getEffectiveChange(
  before: Partial<TenantSettings>,
  change: TenantChange,
): NonNullable<TenantChange> | undefined {
  const fields = change === null ? CLEARED_TENANT : (change ?? {});
  return isDeepStrictEqual(mergeSettings(before, fields), before) ? undefined : fields;
}

export function configurePool(context: CommandContext, request: Request<"configure">): Rejection | undefined {
  const { correlationId: _correlationId, op: _op, actor: _actor, ...change } = request;
  const { tenantDefaults: defaultsChange, tenants: tenantChanges = [], ...settings } = change;
  const current = context.state.settings;
  const overrides = mergeSettings(current.overrides, settings);
  const { heartbeatMs, memberTimeoutMs, leaseTtlMs, maxLeaseMs } = resolveSettings(overrides);
  if (heartbeatMs * 2 > memberTimeoutMs) {
    return new Rejection(
      "invalid_request",
      `heartbeatMs: ${heartbeatMs} must be at most half of memberTimeoutMs (${memberTimeoutMs}), or one late heartbeat would cause a timeout`,
    );
  }
  if (leaseTtlMs > maxLeaseMs) return rejectExcessiveTtl("leaseTtlMs", maxLeaseMs);

  // Services configure their pool at every start, so a request that changes nothing writes no event.
  const tenants = tenantChanges.flatMap(([tenantId, each]) => {
    const fields = getEffectiveChange(current.tenantTable.get(tenantId)?.given ?? {}, each);
    return fields === undefined ? [] : [{ tenantId, ...fields }];
  });
  const tenantDefaults = getEffectiveChange(current.tenantDefaultOverrides, defaultsChange);
  if (tenants.length === 0 && tenantDefaults === undefined && isDeepStrictEqual(overrides, current.overrides))
    return undefined;

  const json = JSON.stringify({ settings, tenantDefaults, tenants });
  if (Buffer.byteLength(json) > MAX_CONTENT_BYTES) {
    return new Rejection(
      "too_large",
      `the change exceeds ${MAX_CONTENT_BYTES} bytes; configure fewer tenants at a time`,
    );
  }
  context.reserve(1, json);
  context.emit({ type: "PoolConfigured", data: { settings, tenantDefaults, tenants } });
  return undefined;
}

export function rejectExcessiveTtl(field: string, maxLeaseMs: number): Rejection {
  return new Rejection("invalid_request", `${field}: must be at most the pool's maxLeaseMs, ${maxLeaseMs}`);
}

/** For a tenant-scoped caller. A pool key selects the credentials that the work runs with. */
export function checkPoolKey(
  { settings }: PoolState,
  tenantId: string,
  poolKey: string | undefined,
): Rejection | undefined {
  if (poolKey === undefined || settings.getTenantSettings(tenantId).poolKeys.includes(poolKey)) return undefined;
  return new Rejection(
    "forbidden",
    `poolKey: tenant ${quoteValue(tenantId)} may not use ${quoteValue(poolKey)}; an operator can add it to the tenant's poolKeys`,
  );
}

export function checkBorrower(state: PoolState, tenantId: string): Rejection | undefined {
  if (state.settings.mayBorrow(tenantId)) return checkNotErasing(state, tenantId);
  return new Rejection(
    "forbidden",
    `tenant ${quoteValue(tenantId)} may not borrow from this pool; add it to its borrowers`,
  );
}
