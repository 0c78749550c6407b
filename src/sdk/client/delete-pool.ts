// Requests the deletion of a pool, and repeats that request until the deletion is complete.
import { hasCode } from "../../protocol/errors.ts";
import type { Random } from "../../platform/random.ts";
import type { Fields } from "../../protocol/operations.ts";
import type { DeletionProgress, PoolDeletion } from "../../protocol/results.ts";
import type { RpcClient } from "../rpc/rpc-client.ts";

export interface DeleteOptions {
  /** Deletes the pool only if it has this `ledgerId`, as `info()` returns it. */
  readonly ledgerId?: string | undefined;
  /** An idempotency key: a call that repeats it never deletes a later pool of the same name. Default: generated. */
  readonly deletionId?: string | undefined;
  readonly onProgress?: ((progress: DeletionProgress) => void) | undefined;
}

/** Returns a request that identifies its target, so that a late duplicate cannot delete a later pool of that name. */
async function createRequest(rpcClient: RpcClient, deletionId: string): Promise<Fields<"delete">> {
  try {
    return { deletionId, ledgerId: (await rpcClient.call("pool", {})).ledgerId };
  } catch (error) {
    // A halted pool answers no query, and can still be deleted. A tenant gets the rejection of `delete` itself.
    if (hasCode(error, "ledger_damaged", "unavailable", "forbidden")) return { deletionId };
    if (!hasCode(error, "pool_not_found")) throw error;
    const { deletions } = await rpcClient.call("deletions", {}, { isUrgent: true });
    const known = deletions.find((deletion) => deletion.deletionId === deletionId || !deletion.isComplete);
    if (known === undefined) throw error;
    return { deletionId: known.deletionId };
  }
}

export async function deletePool(
  rpcClient: RpcClient,
  random: Random,
  { onProgress, deletionId = random.id(), ...fields }: DeleteOptions,
): Promise<PoolDeletion> {
  const request = {
    ...fields,
    deletionId,
    ...(fields.ledgerId === undefined && (await createRequest(rpcClient, deletionId))),
  };
  for (let timeoutMs: number | undefined; ;) {
    const { progress, ...deletion } = await rpcClient.call("delete", request, { isUrgent: true, timeoutMs });
    if (deletion.isComplete) return deletion;
    if (progress !== null) onProgress?.(progress);
    // The call may have joined another's deletion. A recorded one completes after any outage.
    [request.deletionId, timeoutMs] = [deletion.deletionId, Infinity];
  }
}
