// Waits for many executions with few requests. Each long poll lists a group of executions and returns when one has
// finished; the others are polled again. The controller keeps no state for it, so a failover costs only a retry. A wait
// has no timeout and survives any outage: only the caller's signal ends it.
import { addAbortListener } from "node:events";
import { hasCode, LeaseholdError, quoteValue } from "../../protocol/errors.ts";
import { validateId } from "../../protocol/ids.ts";
import { MAX_AWAITED_RESULTS } from "../../protocol/limits.ts";
import type { ExecutionInfo } from "../../protocol/results.ts";
import { coalesceCalls } from "../../platform/clock.ts";
import type { Clock } from "../../platform/clock.ts";
import type { RpcClient } from "../rpc/rpc-client.ts";

/** Also the maximum delay of a result after a controller was killed. */
export const POLL_WAIT_MS = 2_000;
const MAX_POLLS = 256;
/** Errors that do not depend on the refs of a request. */
const POOL_WIDE_CODES = ["closed", "unavailable", "pool_not_found"] as const;

export interface ExecutionRef {
  readonly tenantId: string;
  readonly executionId: string;
}

interface Waiter extends ExecutionRef {
  readonly resolve: (execution: ExecutionInfo) => void;
  readonly reject: (error: unknown) => void;
  readonly signal: AbortSignal | undefined;
}

function getExecutionKey({ tenantId, executionId }: ExecutionRef): string {
  return `${tenantId}\n${executionId}`;
}

export class ResultWaiters {
  readonly #rpcClient: RpcClient;
  readonly #schedulePoll: () => void;
  readonly #unpolled: Waiter[] = [];
  #activePollCount = 0;

  constructor(rpcClient: RpcClient, clock: Clock) {
    this.#rpcClient = rpcClient;
    this.#schedulePoll = coalesceCalls(clock, () => this.#startPolls());
  }

  async waitForResult(ref: ExecutionRef, signal: AbortSignal | undefined): Promise<ExecutionInfo> {
    signal?.throwIfAborted();
    // Validated here, because one invalid id would cause the rejection of its whole group.
    const tenantId = validateId("tenantId", ref.tenantId);
    const executionId = validateId("executionId", ref.executionId);
    const { promise, resolve, reject } = Promise.withResolvers<ExecutionInfo>();
    this.#unpolled.push({ tenantId, executionId, resolve, reject, signal });
    this.#schedulePoll();
    using _listener = signal && addAbortListener(signal, () => reject(signal.reason));
    return await promise;
  }

  #startPolls(): void {
    const waiting = this.#unpolled.splice(0).filter(({ signal }) => !signal?.aborted);
    for (let offset = 0; offset < waiting.length; offset += MAX_AWAITED_RESULTS) {
      void this.#pollGroup(waiting.slice(offset, offset + MAX_AWAITED_RESULTS));
    }
  }

  async #pollGroup(group: Waiter[]): Promise<void> {
    // The wait grows with the number of active polls, to bound the load of idle polling.
    const waitMs = POLL_WAIT_MS * Math.min(10, Math.ceil(++this.#activePollCount / MAX_POLLS));
    try {
      const refs = group.map(({ tenantId, executionId }) => ({ tenantId, executionId }));
      const options = { waitMs, timeoutMs: Infinity };
      const { finished, unknown } = await this.#rpcClient.call("results", { refs, waitMs }, options);
      const byKey = new Map(finished.map((execution) => [getExecutionKey(execution), execution]));
      const unknownKeys = new Set(unknown.map(getExecutionKey));
      for (const waiter of group) {
        const execution = byKey.get(getExecutionKey(waiter));
        if (execution !== undefined) waiter.resolve(execution);
        else if (unknownKeys.has(getExecutionKey(waiter))) waiter.reject(createNotFoundError(waiter));
        else this.#unpolled.push(waiter);
      }
    } catch (error) {
      if (group.length === 1 || hasCode(error, ...POOL_WIDE_CODES)) {
        for (const waiter of group) waiter.reject(error);
      } else {
        // One ref, such as another tenant's, can cause the rejection of the request. Bisection isolates it.
        const half = Math.ceil(group.length / 2);
        for (const part of [group.slice(0, half), group.slice(half)]) void this.#pollGroup(part);
      }
    }
    this.#activePollCount -= 1;
    if (this.#unpolled.length > 0) this.#schedulePoll();
  }
}

function createNotFoundError({ tenantId, executionId }: ExecutionRef): LeaseholdError {
  return new LeaseholdError("not_found", `tenant ${quoteValue(tenantId)} has no execution ${quoteValue(executionId)}`);
}
