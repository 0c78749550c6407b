// Requests an erasure, and polls until it has completed. The pool completes it even if the caller stops waiting.
import { getBackoffMs, sleep } from "../../platform/clock.ts";
import type { Clock } from "../../platform/clock.ts";
import { hasCode, LeaseholdError } from "../../protocol/errors.ts";
import type { Fields } from "../../protocol/operations.ts";
import type { ErasureInfo } from "../../protocol/results.ts";
import type { RpcClient } from "../rpc/rpc-client.ts";

const FIRST_POLL_MS = 20;
const MAX_POLL_MS = 200;

export interface ErasureOptions {
  /** Ends the wait, but not the erasure. */
  readonly signal?: AbortSignal | undefined;
  /** Called with each status until the last. */
  readonly onProgress?: ((erasure: ErasureInfo) => void) | undefined;
}

export async function eraseTenant(
  rpcClient: RpcClient,
  clock: Clock,
  fields: Fields<"eraseTenant">,
  { signal, onProgress }: ErasureOptions,
): Promise<ErasureInfo> {
  let erasure = await rpcClient.call("eraseTenant", fields, { signal });
  const { tenantId, position } = erasure;
  for (let pollCount = 1; erasure.completedAtUtc === null; pollCount += 1) {
    onProgress?.(erasure);
    await sleep(clock, getBackoffMs(pollCount, FIRST_POLL_MS, MAX_POLL_MS), signal);
    const latest = await rpcClient.call("erasure", { tenantId }, { signal, timeoutMs: Infinity }).catch((error) => {
      if (!hasCode(error, "not_found")) throw error;
    });
    if (latest === undefined || latest.position < position)
      throw new LeaseholdError("ledger_replaced", "the ledger was replaced during the erasure; erase the tenant again");
    erasure = latest;
  }
  return erasure;
}
