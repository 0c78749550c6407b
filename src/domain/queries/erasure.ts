import type { PoolState } from "../../../projections/pool-state.ts";
import type { TenantErasure } from "../../../projections/tenant-erasures.ts";
import { quoteValue, Rejection } from "../../protocol/errors.ts";
import type { ErasureInfo, MaintenanceProgress } from "../../protocol/results.ts";
import { formatIsoTime, formatIsoTimeOrNull } from "./page.ts";

function getStatus({ erasedPosition, completedAt, manualStep }: TenantErasure): ErasureInfo["status"] {
  if (erasedPosition === undefined) return "stopping";
  if (completedAt === undefined) return "removing";
  return manualStep === undefined ? "erased" : "manual_step_due";
}

interface MaintenanceStatus {
  readonly progress: MaintenanceProgress | undefined;
  readonly failure: Rejection | undefined;
}

/** The tenant's latest erasure. */
export function getErasureInfo(
  state: PoolState,
  tenantId: string,
  maintenance?: MaintenanceStatus,
): ErasureInfo | Rejection {
  const erasure = state.tenantErasures.table.get(tenantId);
  if (erasure === undefined) return new Rejection("not_found", `tenant ${quoteValue(tenantId)} has never been erased`);
  return describeErasure(state, erasure, maintenance);
}

export function describeErasure(
  state: PoolState,
  erasure: TenantErasure,
  maintenance?: MaintenanceStatus,
): ErasureInfo {
  const { tenantId } = erasure;
  const status = getStatus(erasure);
  const removal = status === "removing" ? maintenance : undefined;
  return {
    tenantId,
    position: erasure.position,
    status,
    requestedAtUtc: formatIsoTime(erasure.requestedAt),
    completedAtUtc: formatIsoTimeOrNull(erasure.completedAt),
    previouslyErasedAtUtc: formatIsoTimeOrNull(erasure.previousErasedAt),
    removed: { ...erasure.removed },
    waitingExecutions: erasure.erasedPosition === undefined ? state.getWaitingCount(tenantId) : 0,
    progress: removal?.progress ?? null,
    problem: removal?.failure?.message ?? null,
    manualStep: erasure.manualStep ?? null,
  };
}
