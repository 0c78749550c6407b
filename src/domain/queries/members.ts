import { assertDefined } from "../../../projections/invariant.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import type { Process, Slot } from "../../../projections/process.ts";
import { joinKey } from "../../../projections/tables.ts";
import type { MemberInfo } from "../../protocol/results.ts";
import { formatIsoTime, formatIsoTimeOrNull, scanTenantRange } from "./page.ts";
import type { PageEntry } from "./page.ts";

/** `slot` is undefined for a worker. */
export function getMemberStatus(process: Process, slot: Slot | undefined): MemberInfo["status"] {
  const isLeased = slot === undefined ? process.leases.size > 0 : slot.lease !== undefined || slot.isBusy;
  return process.drainReason !== null ? "draining" : isLeased ? "leased" : "idle";
}

function serializeMember(
  state: PoolState,
  process: Process,
  slot: Slot | undefined,
  heartbeatAt: number | undefined,
): string {
  const { registration, drainReason } = process;
  const lease = slot?.lease;
  return JSON.stringify({
    memberId: slot?.memberId ?? process.id,
    processId: process.id,
    incarnation: process.incarnation,
    role: registration.role,
    status: getMemberStatus(process, slot),
    drainReason,
    poolKey: registration.poolKey ?? null,
    registeredAtUtc: formatIsoTime(process.registeredAt),
    lastHeartbeatAtUtc: formatIsoTimeOrNull(heartbeatAt),
    tenantId: lease?.tenantId ?? null,
    executionId: lease?.executionId ?? null,
    token: lease?.token ?? null,
    leaseExpiresAtUtc: formatIsoTimeOrNull(lease?.expiresAt),
    batchSize: lease && state.leases.batches.get(lease)?.length,
    maxBatchSize: registration.maxBatchSize ?? 1,
    pipelines: registration.pipelines ?? [],
    containerCount: slot === undefined ? process.leases.size : null,
    capacity: registration.capacity ?? null,
    index: registration.index ?? null,
    address: registration.address ?? null,
    port: registration.port ?? null,
    labels: registration.labels ?? {},
  } satisfies MemberInfo);
}

/** By process id, then by slot. */
export function* listMemberEntries(
  state: PoolState,
  after?: string | null,
  getLastHeartbeatAt?: (process: Process) => number | undefined,
): Generator<PageEntry> {
  // "~" sorts after every slot index, so the process that `after` is in is included.
  for (const processId of scanTenantRange(state.members.processIds, (id) => joinKey(id, "~"), { after })) {
    const process = assertDefined(state.members.getProcess(processId), "process", { memberId: processId });
    for (const slot of process.slots.length === 0 ? [undefined] : process.slots) {
      const key = joinKey(process.id, String(slot?.index ?? 0).padStart(4, "0"));
      if (key > (after ?? "")) yield [key, serializeMember(state, process, slot, getLastHeartbeatAt?.(process))];
    }
  }
}
