// Admission checks against the tenant's limits and the controller's memory budget.
import { quoteValue, Rejection } from "../../protocol/errors.ts";
import type { CommandContext } from "./command-context.ts";

export interface Growth {
  readonly executionCount: number;
  readonly inputBytes: number;
}

export function checkMemory({ memory }: CommandContext, tenantId: string): Rejection | undefined {
  if (memory.admits(tenantId)) return undefined;
  return new Rejection(
    "queue_full",
    `tenant ${quoteValue(tenantId)} has used its share of the controller's memory; try again when some of its work has ` +
      "finished, remove some schedules or containers, or raise the controller's --max-old-space-size",
  );
}

export function checkCapacity(context: CommandContext, tenantId: string, growth: Growth): Rejection | undefined {
  const { state } = context;
  const { executionCount, inputBytes } = growth;
  const { maxQueued, maxQueuedBytes } = state.settings.getTenantSettings(tenantId);
  if (executionCount > 0 && state.getWaitingCount(tenantId) + executionCount > maxQueued) {
    return new Rejection(
      "queue_full",
      `tenant ${quoteValue(tenantId)} may have ${maxQueued} executions waiting; try again later, or raise its maxQueued`,
    );
  }
  if (inputBytes > 0 && state.footprints.get(tenantId).contentBytes + inputBytes > maxQueuedBytes) {
    return new Rejection(
      "queue_full",
      `the inputs of the waiting executions and schedules of tenant ${quoteValue(tenantId)} may take ${maxQueuedBytes} ` +
        "bytes; try again later, or raise its maxQueuedBytes",
    );
  }
  return executionCount > 0 ? checkMemory(context, tenantId) : undefined;
}
