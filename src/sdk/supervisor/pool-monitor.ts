// Polls one pool's controller, and reports process exits to it. All fleets of the pool share one member list.
import type { Logger } from "pino";
import type { Pool } from "../client/pool.ts";
import { RpcClient } from "../rpc/rpc-client.ts";
import { hasCode } from "../../protocol/errors.ts";
import type { MemberInfo } from "../../protocol/results.ts";
import { sleep, waitWithTimeout } from "../../platform/clock.ts";
import type { Runtime } from "../../platform/runtime.ts";
import type { Fleet } from "./fleet.ts";
import type { Crash } from "./messages.ts";
import { ProcessCounters } from "./process-counters.ts";

/** With the default deadline and grace period, a shutdown still ends within Kubernetes' 30 s. */
const EXIT_REPORT_TIMEOUT_MS = 3_000;

export class PoolMonitor {
  readonly counters = new ProcessCounters();
  readonly #fleets = new Set<Fleet>();
  readonly #runtime: Runtime;
  readonly #pool: Pool;
  readonly #pollMs: number;
  readonly #log: Logger;
  readonly onPoolDeleted: () => void;
  #abortController = new AbortController();
  #lastPollAt = 0;

  constructor(runtime: Runtime, pool: Pool, pollMs: number, log: Logger, onPoolDeleted: () => void) {
    this.#runtime = runtime;
    this.#pool = pool;
    this.#pollMs = pollMs;
    this.#log = log;
    this.onPoolDeleted = onPoolDeleted;
  }

  get poolName(): string {
    return this.#pool.name;
  }

  /** The time since the last poll that succeeded, or else since polling started. */
  get pollAgeMs(): number {
    return this.#runtime.clock.monotonicMs() - this.#lastPollAt;
  }

  listFleets(): Fleet[] {
    return [...this.#fleets];
  }

  add(fleet: Fleet): void {
    this.#fleets.add(fleet);
    if (this.#fleets.size === 1) void this.#pollUntilAborted((this.#abortController = new AbortController()).signal);
  }

  remove(fleet: Fleet): void {
    if (this.#fleets.delete(fleet) && this.#fleets.size === 0) this.#abortController.abort();
  }

  /** Sends `leave` for an exited process. Never rejects: if it fails, `memberTimeoutMs` has the same effect later. */
  async reportExit(processId: string, crash: Crash | undefined): Promise<void> {
    const report = this.#sendLeave(processId, crash).catch((error: Error) => {
      if (hasCode(error, "not_found", "pool_not_found", "pool_deleted", "closed")) return;
      this.#log.warn({ memberId: processId, reason: error.message }, "cannot report the exit of a process");
    });
    await waitWithTimeout(this.#runtime.clock, EXIT_REPORT_TIMEOUT_MS, report);
  }

  async #sendLeave(processId: string, crash: Crash | undefined): Promise<void> {
    const members = (await this.#fetchMembersByProcess()).get(processId);
    if (members === undefined) return;
    const rpcClient = RpcClient.createForProcess(this.#runtime, this.#pool.name, processId, EXIT_REPORT_TIMEOUT_MS);
    await rpcClient.call("leave", { incarnation: members[0]!.incarnation, crash }).finally(() => rpcClient.close());
  }

  async #fetchMembersByProcess(): Promise<Map<string, MemberInfo[]>> {
    return Map.groupBy(await this.#pool.members(), (member) => member.processId);
  }

  async #handleMissingPool(): Promise<void> {
    if ((await this.#pool.deletions()).length > 0) return this.onPoolDeleted();
    // After the ledger was replaced by an empty one, a pool that is scaled to zero has no member to create it.
    await this.#pool.configure();
  }

  async #pollUntilAborted(signal: AbortSignal): Promise<void> {
    let lastErrorMessage: string | undefined;
    this.#lastPollAt = this.#runtime.clock.monotonicMs();
    for (;;) {
      await sleep(this.#runtime.clock, this.#pollMs, signal);
      if (signal.aborted) return;
      try {
        const fleets = this.listFleets();
        const [members, demands] = await Promise.all([
          this.#fetchMembersByProcess(),
          Promise.all(fleets.map((fleet) => fleet.fetchDemand())),
        ]);
        for (const [index, fleet] of fleets.entries()) fleet.reconcile(members, demands[index]);
        this.#lastPollAt = this.#runtime.clock.monotonicMs();
        lastErrorMessage = undefined;
      } catch (error) {
        if (hasCode(error, "pool_not_found")) await this.#handleMissingPool().catch(() => {});
        else if (!signal.aborted && (error as Error).message !== lastErrorMessage) {
          lastErrorMessage = (error as Error).message;
          this.#log.warn({ reason: lastErrorMessage }, "cannot poll the pool, so scaling is suspended");
        }
      }
    }
  }
}
