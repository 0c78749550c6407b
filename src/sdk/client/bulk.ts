// Bulk cancel and retry. They send single-execution requests, in batches, so that the pool keeps serving other
// requests and each step is idempotent.
import type { ExecutionStatus } from "../../events/catalog.ts";
import type { ExecutionInfo } from "../../protocol/results.ts";
import { serializeTimeRange } from "./events.ts";
import { iteratePages } from "../rpc/pages.ts";
import type { RpcClient } from "../rpc/rpc-client.ts";
import { createInputError } from "../rpc/arguments.ts";

const PAGE_SIZE = 500;
/** A page that follows a change waits for a checkpoint, so this many executions are listed before any is changed. */
const BATCH_SIZE = 10_000;

type Target = Pick<ExecutionInfo, "tenantId" | "executionId" | "run">;

export type CancellableStatus = "waiting" | "scheduled" | "held" | "queued";

export interface BulkFilter<Status extends ExecutionStatus> {
  /** Exactly one of this and `allTenants` is required, so that an undefined `tenantId` cannot select every tenant. */
  readonly tenantId?: string | undefined;
  readonly allTenants?: boolean | undefined;
  readonly status?: Status | undefined;
  readonly pipeline?: string | undefined;
  readonly instance?: string | undefined;
  readonly parentExecutionId?: string | undefined;
  /** Submit time. `since` is inclusive, and `until` is exclusive. */
  readonly since?: Date | string | undefined;
  readonly until?: Date | string | undefined;
  /** The maximum number of executions to change. */
  readonly limit?: number | undefined;
}

async function applyToMatching<Status extends ExecutionStatus>(
  rpcClient: RpcClient,
  filter: BulkFilter<Status>,
  statuses: { readonly allowed: readonly Status[]; readonly defaults: readonly Status[] },
  apply: (target: Target) => Promise<boolean>,
): Promise<number> {
  const { allTenants = false, status: onlyStatus, limit = Infinity, ...rest } = filter;
  if ((rest.tenantId === undefined) !== allTenants)
    throw createInputError("tenantId, allTenants: specify exactly one of them");
  if (onlyStatus !== undefined && !statuses.allowed.includes(onlyStatus))
    throw createInputError(`status: must be ${statuses.allowed.join(" or ")}`);
  if (!(limit >= 1)) throw createInputError("limit: must be at least 1");

  let count = 0;
  for (const status of onlyStatus === undefined ? statuses.defaults : [onlyStatus]) {
    const query = { ...rest, ...serializeTimeRange(filter), status };
    const pages = iteratePages((paging) => rpcClient.call("executions", { ...query, ...paging }), PAGE_SIZE);
    const targets: Target[] = [];
    const applyToTargets = async (): Promise<void> => {
      while (targets.length > 0 && count < limit) {
        const results = await Promise.all(targets.splice(0, Math.min(PAGE_SIZE, Math.ceil(limit - count))).map(apply));
        count += results.filter(Boolean).length;
      }
    };
    for await (const page of pages) {
      for (const { tenantId, executionId, run } of page) targets.push({ tenantId, executionId, run });
      if (targets.length >= Math.min(BATCH_SIZE, limit - count)) await applyToTargets();
      if (count >= limit) return count;
    }
    await applyToTargets();
    if (count >= limit) return count;
  }
  return count;
}

export function cancelMany(rpcClient: RpcClient, filter: BulkFilter<CancellableStatus>): Promise<number> {
  // In lifecycle order, so that no execution can move into a status that has already been processed.
  const allowed = ["waiting", "scheduled", "held", "queued"] as const;
  return applyToMatching(rpcClient, filter, { allowed, defaults: allowed }, async ({ tenantId, executionId }) => {
    return (await rpcClient.call("cancel", { tenantId, executionId })) === "cancelled";
  });
}

export function retryMany(rpcClient: RpcClient, filter: BulkFilter<"failed" | "cancelled">): Promise<number> {
  const statuses = { allowed: ["failed", "cancelled"], defaults: ["failed"] } as const;
  return applyToMatching(rpcClient, filter, statuses, async ({ tenantId, executionId, run }) => {
    return (await rpcClient.call("retry", { tenantId, executionId, run })) === "retried";
  });
}
