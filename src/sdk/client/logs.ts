// An execution's log as an async iterable. The next page is requested only when the current one is consumed.
import type { LogEntry } from "../../protocol/logs.ts";
import type { Result } from "../../protocol/operations.ts";
import type { RpcClient } from "../rpc/rpc-client.ts";
import { POLL_WAIT_MS } from "./result-waiters.ts";
import type { ExecutionRef } from "./result-waiters.ts";

/** The controller builds a page in one step, which delays its other requests by about 2 µs for each line. */
const PAGE_LINES = 2_000;

export interface LogOptions {
  /** Waits for new lines, through later attempts and any outage, and ends after the execution's outcome. */
  readonly follow?: boolean | undefined;
  /** Ends the iteration, without an error. */
  readonly signal?: AbortSignal | undefined;
}

export async function* readLog(
  rpcClient: RpcClient,
  { tenantId, executionId }: ExecutionRef,
  { follow = false, signal }: LogOptions,
): AsyncGenerator<LogEntry> {
  const [waitMs, timeoutMs] = follow ? [POLL_WAIT_MS, Infinity] : [0, undefined];
  try {
    let after: string | null = null;
    do {
      const fields = { tenantId, executionId, after, limit: PAGE_LINES, waitMs };
      const page: Result<"logs"> = await rpcClient.call("logs", fields, { waitMs, timeoutMs, signal });
      for (const entry of page.entries) {
        if (signal?.aborted) return;
        yield entry;
      }
      after = page.next ?? (follow ? page.followAfter : null);
    } while (after !== null);
  } catch (error) {
    if (!signal?.aborted) throw error;
  }
}
