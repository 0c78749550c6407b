// Gauges computed from a leader's projections at scrape time. None of them iterates over the queued executions.
import type { PoolState } from "../../../projections/pool-state.ts";
import type { MemberInfo } from "../../protocol/results.ts";
import { getMemberStatus } from "../../domain/queries/members.ts";

export function countMembersByStatus(state: PoolState, role: MemberInfo["role"]): Record<MemberInfo["status"], number> {
  const counts = { idle: 0, leased: 0, draining: 0 };
  for (const process of state.members.listProcesses()) {
    if (process.registration.role !== role) continue;
    for (const slot of role === "worker" ? [undefined] : process.slots) counts[getMemberStatus(process, slot)] += 1;
  }
  return counts;
}

export function countContainersByStatus({ containers }: PoolState): { assigned: number; unassigned: number } {
  const unassigned = [...containers.unassigned.values()].reduce((sum, { size }) => sum + size, 0);
  return { assigned: containers.table.size - unassigned, unassigned };
}
