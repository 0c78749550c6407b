// Requests a compaction, and repeats the request until it has completed. Any leader can answer each repeat.
import type { CompactionInfo, MaintenanceProgress } from "../../protocol/results.ts";
import type { RpcClient } from "../rpc/rpc-client.ts";

/** Also the interval between two calls of `onProgress`. */
const WAIT_MS = 250;

export interface CompactionOptions {
  /** Ends the wait, but not the work that has begun. */
  readonly signal?: AbortSignal | undefined;
  readonly onProgress?: ((progress: MaintenanceProgress) => void) | undefined;
}

export async function compactPool(rpcClient: RpcClient, options: CompactionOptions): Promise<CompactionInfo> {
  const { signal, onProgress } = options;
  for (let asOfUtc: string | undefined; ;) {
    const compaction = await rpcClient.call("compact", { asOfUtc, waitMs: WAIT_MS }, { waitMs: WAIT_MS, signal });
    if (compaction.isDone) return compaction;
    if (compaction.progress !== null) onProgress?.(compaction.progress);
    asOfUtc = compaction.asOfUtc;
  }
}
