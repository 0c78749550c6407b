// The load and the checks for parents that wait for their children.
import { hasCode } from "../../src/protocol/errors.ts";
import type { ErrorCode } from "../../src/protocol/errors.ts";
import type { Pool } from "../../src/sdk/client/pool.ts";
import type { ExecutionLease, HandIn } from "../../src/sdk/member/lease.ts";
import type { LedgerEvent } from "../../src/storage/ledger/chain.ts";
import { getExecutionKey } from "./checks/history.ts";
import type { History } from "./checks/history.ts";
import type { Store } from "./environment/store.ts";

type Call = (description: string, action: () => Promise<unknown>, ...rejectionCodes: ErrorCode[]) => void;

const CHILD_PIPELINES = ["quick", "flaky", "non-retryable", "parent", "long"];

/** The same in every attempt and run, so that a later one submits duplicates. */
function listSubmissions({ executionId, instance, input }: ExecutionLease): HandIn[] {
  const { n } = input as { n: number };
  const isLastLevel = executionId.includes(".");
  return Array.from({ length: n % 4 }, (_, index) => {
    const choice = Math.floor(n / 4) + 3 * index;
    const pipeline = CHILD_PIPELINES[choice % CHILD_PIPELINES.length]!;
    return {
      executionId: `${executionId}.${index}`,
      pipeline: pipeline === "parent" && isLastLevel ? "quick" : pipeline,
      input: { n: choice },
      // Retention then reaches the earlier children while the parent waits.
      delayMs: index > 0 && n % 3 > 0 ? 3_000 : undefined,
      instance: choice % 2 === 0 ? (instance ?? undefined) : undefined,
      dedupeKey: pipeline === "quick" && choice % 2 === 1 ? "shared-child" : undefined,
    };
  });
}

async function checkResults(store: Store, lease: ExecutionLease): Promise<void> {
  const { simulator } = store;
  const { total, completed, failed, cancelled } = lease.children;
  if (completed + failed + cancelled !== total)
    simulator.fail("one outcome", `parent ${lease.executionId} runs before each of its children has an outcome`);
  const children = await Array.fromAsync(lease.listChildren()).catch((error: unknown) => {
    if (hasCode(error, "not_found")) simulator.fail("one outcome", `retention removed a child of ${lease.executionId}`);
    throw error;
  });
  const completedCount = children.filter(({ status, run }) => status === "completed" && run === 1).length;
  if (children.length !== total || completedCount > completed)
    simulator.fail("one outcome", `the children of ${lease.executionId} do not match its counts`);
  const listedIds = new Set(children.map(({ executionId }) => executionId));
  const isMissing = ({ executionId, dedupeKey }: HandIn): boolean => !dedupeKey && !listedIds.has(executionId!);
  // A member cannot tell the loss of a submit whose reply was that of a duplicate.
  if (listSubmissions(lease).some(isMissing) && !store.wasReplaced)
    simulator.fail("one outcome", `parent ${lease.executionId} did not wait for a child that it submitted`);
  if (total > 0) simulator.count("check: a parent read the results of all of its children");
}

/** The work of the pipeline `parent`. `injectFault` may throw, to end the attempt between two submits. */
export async function runParent(store: Store, lease: ExecutionLease, injectFault: () => void): Promise<void> {
  if (lease.waitCount > 0) return checkResults(store, lease);
  const [first, ...others] = listSubmissions(lease);
  if (first !== undefined) await lease.submit(first);
  injectFault();
  await lease.commit({ submit: others });
  return lease.waitForChildren();
}

export class FamilyControls {
  readonly actions = [() => this.#cancelParent(), () => this.#retryRelative(), () => this.#enableRetention()];
  readonly #store: Store;
  readonly #operator: Pool;
  readonly #call: Call;
  /** The ids of the groups whose waiting parent was cancelled. */
  readonly #cancelledGroups = new WeakMap<History, Set<number>>();

  constructor(store: Store, operator: Pool, call: Call) {
    this.#store = store;
    this.#operator = operator;
    this.#call = call;
    store.onAppended.push((history, event) => this.#checkCancellation(history, event));
  }

  #listFamilyMembers(...statuses: string[]): { tenantId: string; executionId: string }[] {
    const { events, state } = this.#store.history;
    return events.flatMap(({ type, data }) => {
      if (type !== "ExecutionQueued" || (data.pipeline !== "parent" && !data.executionId.includes("."))) return [];
      const { tenantId, executionId } = data;
      return statuses.includes(state.executions.get(tenantId, executionId)?.status ?? "")
        ? { tenantId, executionId }
        : [];
    });
  }

  #cancelParent(): void {
    const ref = this.#listFamilyMembers("waiting").at(-1);
    if (ref !== undefined) this.#call("cancel", () => this.#operator.cancel(ref));
  }

  #enableRetention(): void {
    if (this.#listFamilyMembers("waiting").length > 0)
      this.#call("configure", () => this.#operator.configure({ retentionMs: 1_000 }));
  }

  #retryRelative(): void {
    const ref = this.#listFamilyMembers("failed", "cancelled").at(-1);
    // The input may have expired.
    if (ref !== undefined) this.#call("retry", () => this.#operator.retry(ref), "invalid_request");
  }

  /** These families are small enough to be cancelled in one step. It runs before the event is folded. */
  #checkCancellation(history: History, { type, data }: LedgerEvent): void {
    if (type !== "ExecutionCancelled" && type !== "LeaseGranted") return;
    const { simulator } = this.#store;
    const { executions, children, tenantErasures } = history.state;
    const execution = executions.get(data.tenantId, data.executionId)!;
    const groupIds = this.#cancelledGroups.getOrInsertComputed(history, () => new Set());
    const isOrphan = groupIds.has(execution.parentGroupId ?? 0);
    if (isOrphan && type === "LeaseGranted")
      simulator.fail("one outcome", `${getExecutionKey(data)} starts after its waiting parent was cancelled`);
    if (isOrphan) simulator.count("check: a child was cancelled with its parent");
    if (execution.status === "waiting" && !tenantErasures.isActive(data.tenantId))
      groupIds.add(children.findGroup(execution)!.row.id);
  }
}
