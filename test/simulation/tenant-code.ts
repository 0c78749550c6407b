// The tenant code that members and workers run. It fails in every way that the SDK handles, but only on a first attempt
// or during the fault phase, so that all work can finish. Only the hostile pipelines fail on every attempt.
import type { ContainerLease, ExecutionLease, Participant } from "../../src/sdk/member/lease.ts";
import { currentLease } from "../../src/sdk/member/scope.ts";
import { NonRetryable, RetryAfter } from "../../src/sdk/member/retry-errors.ts";
import { LeaseholdError } from "../../src/protocol/errors.ts";
import type { AnyLease, Host, TenancyCheck } from "./checks/tenancy.ts";
import { runParent } from "./children.ts";
import type { Store } from "./environment/store.ts";
import type { Simulator } from "./environment/simulator.ts";

export const PIPELINES = [
  "quick",
  "long",
  "poll",
  "fan-out",
  "flaky",
  "non-retryable",
  "later",
  "yielding",
  "overrun",
  "bad-enter",
  "bad-leave",
  "sync",
  "exit",
  "killed",
  "leak",
  "parent",
] as const;

export const HOSTILE_PIPELINES = ["always-exit", "always-killed", "always-leak", "always-later"];
const SYNC_PAGE_COUNT = 3;

/** The supervisor's operations for one process. */
export interface Supervision {
  /** Ends the process, and reports the crash. `tokens` is undefined where its cause is unknown. */
  crash(tokens: number[] | undefined): void;
  /** Reports the error, and drains the process. */
  reportLateError(lease: ExecutionLease): void;
}

const EXPECTED_CODES = new Set(["fenced", "unavailable", "lease_lost", "closed", "queue_full", "tenant_erasing"]);

/** An error that tenant code throws deliberately. */
export class InjectedFault extends Error {
  // A stack trace would make the ledger's hashes depend on local paths.
  override stack = "";
}

export class TenantCode {
  readonly #store: Store;
  readonly #simulator: Simulator;
  readonly #tenancy: TenancyCheck;
  readonly #host: Host;
  readonly #isQuiescent: () => boolean;
  readonly #supervision: Supervision;

  constructor(store: Store, tenancy: TenancyCheck, host: Host, isQuiescent: () => boolean, supervision: Supervision) {
    this.#supervision = supervision;
    this.#store = store;
    this.#simulator = store.simulator;
    this.#tenancy = tenancy;
    this.#host = host;
    this.#isQuiescent = isQuiescent;
  }

  get participants(): Participant<AnyLease>[] {
    const shouldFail = (lease: AnyLease, pipeline: string): boolean =>
      "pipeline" in lease ? lease.pipeline === pipeline && lease.attempt === 1 : this.#shouldInjectFault(0.02);
    return [
      {
        name: "outer",
        enter: (lease) => this.#tenancy.recordEnter(this.#host, lease),
        leave: async (lease) => {
          if (this.#simulator.random.nextBoolean(0.5)) await this.#sleep(1, 30);
          this.#checkScope(lease);
          this.#tenancy.recordLeave(this.#host, lease);
        },
      },
      {
        name: "inner",
        enter: async (lease) => {
          if (this.#simulator.random.nextBoolean(0.3)) await this.#sleep(1, 30);
          if (shouldFail(lease, "bad-enter")) throw new InjectedFault("cannot enter");
        },
        leave: (lease) => {
          if (!shouldFail(lease, "bad-leave")) return;
          this.#host.hasFailedToLeave = true;
          throw new InjectedFault("cannot leave");
        },
      },
    ];
  }

  readonly work = async (lease: ExecutionLease): Promise<unknown> => {
    this.#checkScope(lease);
    await this.#checkErrors(this.#runPipeline(lease));
    this.#host.finishedTokens.add(lease.token);
    return { token: lease.token };
  };

  readonly run = async (container: ContainerLease): Promise<void> => {
    const { random } = this.#simulator;
    const { signal, containerId } = container;
    this.#checkScope(container);
    let row = 0;
    while (!signal.aborted && !this.#isQuiescent()) {
      this.#host.openPolls += 1;
      const polled = this.#checkErrors(this.#poll(container, containerId, row)).finally(
        () => (this.#host.openPolls -= 1),
      );
      // Half of the time the code catches the error. Otherwise the container is restarted.
      row = await (random.nextBoolean(0.5) ? polled : polled.catch(() => row));
      if (this.#shouldInjectFault(0.03)) throw new InjectedFault("the container's code failed");
      await this.#sleep(200, 2_500, signal);
    }
    if (signal.aborted && random.nextBoolean(0.5)) await this.#sleep(10, this.#isQuiescent() ? 100 : 4_000);
  };

  async #runPipeline(lease: ExecutionLease): Promise<unknown> {
    const { signal } = lease;
    const appliesToEveryAttempt = /^(poll$|sync$|parent$|always-)/.test(lease.pipeline);
    const pipeline = lease.attempt === 1 || appliesToEveryAttempt ? lease.pipeline.replace("always-", "") : "quick";
    await this.#sleep(1, 150, signal);
    switch (pipeline) {
      case "long":
        for (let part = this.#simulator.random.nextInteger(1, 3); part > 0 && !signal.aborted; part -= 1) {
          lease.progress({ part });
          await lease.extend(4_000);
          await this.#sleep(200, 2_500, this.#simulator.random.pickOptional(0.7, signal));
        }
        return signal.aborted && Promise.reject(new InjectedFault("stopped"));
      case "poll":
        return this.#poll(lease, lease.instance!, await this.#poll(lease, lease.instance!, 0));
      case "fan-out":
        // Not awaited: the release has to wait for it.
        lease.submit({ pipeline: "quick", dedupeKey: "fan" }).catch(() => {});
        return lease.commit({ submit: [{ pipeline: "quick" }, { pipeline: "quick", delayMs: 300 }] });
      case "parent":
        return runParent(this.#store, lease, () => {
          if (this.#shouldInjectFault(0.2)) throw new InjectedFault("the parent failed between two submits");
        });
      case "flaky":
        throw new InjectedFault("the work failed");
      case "non-retryable":
        throw new NonRetryable("the work failed permanently");
      case "later":
        throw new RetryAfter(appliesToEveryAttempt ? 10_000 : 400);
      case "yielding":
        return lease.yield();
      case "overrun":
        return this.#sleep(300, 3_000);
      case "sync":
        return this.#syncPages(lease);
      case "exit":
      case "killed":
        this.#supervision.crash(pipeline === "exit" ? [lease.token] : undefined);
        // The timers of a crashed machine never fire.
        return this.#sleep(1, 1);
      case "leak":
        return void this.#sleep(50, 300).then(() => this.#supervision.reportLateError(lease));
      default:
        return undefined;
    }
  }

  /** Writes one page in each attempt. No other execution may use the instance's `sync` value in between. */
  async #syncPages(lease: ExecutionLease): Promise<void> {
    const { tenantId, executionId } = lease;
    const runKey = `${executionId}#${this.#store.history.state.executions.get(tenantId, executionId)?.run}`;
    const { syncedPages } = this.#tenancy;
    const pageCount = syncedPages.get(runKey) ?? 0;
    const writer = await lease.state.get("sync");
    if (pageCount > 0 && writer !== executionId && !this.#store.wasReplaced && !this.#isErased(lease)) {
      this.#simulator.fail("one owner", `execution ${writer} used the instance of ${executionId} before its outcome`);
    }
    if (pageCount > 0) this.#simulator.count("check: an execution kept its instance between attempts");
    await lease.state.set("sync", executionId);
    syncedPages.set(runKey, pageCount + 1);
    if (pageCount + 1 >= SYNC_PAGE_COUNT) return;
    const step = this.#simulator.random.pick(["yield", "delay", "fail"]);
    if (step === "yield") return lease.yield();
    throw step === "delay" ? new RetryAfter(400) : new InjectedFault("the page failed");
  }

  /** Submits the row after the cursor, and advances the cursor. `lastRow` is the last row that this lease committed. */
  async #poll(lease: AnyLease, source: string, lastRow: number): Promise<number> {
    const row = parseInt((await lease.state.get("cursor")) ?? "0") + 1;
    // An execution is lost with a replaced ledger, but a container's state is restored by its reclaim.
    if (row <= lastRow && ("containerId" in lease || !this.#store.wasReplaced) && !this.#isErased(lease)) {
      this.#simulator.fail(
        "durable",
        `lease ${lease.token} wrote cursor ${lastRow} of ${source}, and now reads ${row - 1}`,
      );
    }
    const state = { cursor: `${row} by ${lease.token}`, odd: row % 2 === 1 ? "yes" : null };
    await lease.commit({ submit: [{ pipeline: "row", input: { source, row } }], state });
    return row;
  }

  async #checkErrors<Value>(action: Promise<Value>): Promise<Value> {
    try {
      return await action;
    } catch (error) {
      const isInjected = error instanceof InjectedFault || error instanceof NonRetryable || error instanceof RetryAfter;
      if (!isInjected && !(error instanceof LeaseholdError && EXPECTED_CODES.has(error.code))) {
        this.#simulator.reportUnexpectedError(this.#host.machine.name, error);
      }
      throw Object.assign(error as Error, { stack: "" });
    }
  }

  #isErased({ tenantId, token }: AnyLease): boolean {
    return this.#store.histories.some(
      ({ state }) => token <= (state.tenantErasures.table.get(tenantId)?.throughToken ?? 0),
    );
  }

  #checkScope(lease: AnyLease): void {
    if (currentLease() !== lease)
      this.#simulator.fail("isolated", `code of lease ${lease.token} runs in another lease's scope`);
  }

  #shouldInjectFault(probability: number): boolean {
    return !this.#isQuiescent() && this.#simulator.random.nextBoolean(probability);
  }

  #sleep(minMs: number, maxMs: number, signal?: AbortSignal): Promise<void> {
    return this.#host.machine.sleep(this.#simulator.random.nextDuration(minMs, maxMs), signal);
  }
}
