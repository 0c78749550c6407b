// Random histories that mix queue events with every other kind: throttling, schedules, state writes, containers and
// reclaims.
import * as fc from "fast-check";
import { vi } from "vitest";
import { RequestBatch } from "../../src/server/controller/requests/request-batch.ts";
import { catchRejection } from "./driver.ts";
import type { DrivenProcess, Driver } from "./driver.ts";
import { runSteps, arbitraryRoutedSteps, arbitrarySteps, TENANTS } from "./histories.ts";

const FOREIGN_CURSOR = `replaced:1:${"0".repeat(64)}`;

/** Registers `worker` as one that comes from a replaced ledger. A running controller detects that from the cursor. */
export function registerFromReplacedLedger(worker: DrivenProcess, highestToken: number) {
  const open = RequestBatch.open.bind(RequestBatch);
  const spy = vi.spyOn(RequestBatch, "open").mockImplementation((...args) => {
    const requestBatch = open(...args)!;
    for (const command of requestBatch.commands) command.isLedgerReplaced = true;
    return requestBatch;
  });
  try {
    worker.sendRequest("register", { role: "worker", highestToken, cursor: FOREIGN_CURSOR });
  } finally {
    spy.mockRestore();
  }
}

interface ActionContext {
  driver: Driver;
  tenantId: string;
  containerId: string;
  worker: DrivenProcess | undefined;
  /** A process that has a lease. `token` is that lease's token. */
  holder: DrivenProcess | undefined;
  token: number;
  pick<Item>(...items: Item[]): Item;
  workers: DrivenProcess[];
}

const pickLimits = ({ pick }: ActionContext) => ({
  rateLimit: pick(undefined, null, { max: 1, perMs: 1_000 }, { max: 2, perMs: 3_000 }, { max: 3, perMs: 500 }),
  maxConcurrent: pick(undefined, undefined, null, 1, 2),
  weight: pick(undefined, null, 2),
});

const ACTIONS: Record<string, (context: ActionContext) => unknown> = {
  pause: ({ driver, tenantId, pick }) => driver.sendRequest("pause", { tenantId: pick(tenantId, tenantId, undefined) }),
  resume: ({ driver, tenantId }) => [driver.sendRequest("unpause", { tenantId }), driver.sendRequest("unpause", {})],
  resumeAll: ({ driver }) => [undefined, ...TENANTS].map((tenantId) => driver.sendRequest("unpause", { tenantId })),
  limit: (context) => context.driver.sendRequest("configure", { tenants: { [context.tenantId]: pickLimits(context) } }),
  defaults: (context) => context.driver.sendRequest("configure", { tenantDefaults: pickLimits(context) }),
  wait: ({ driver, pick }) => driver.advanceTime(pick(400, 1_000)),
  syncNow: ({ driver, tenantId, pick }) =>
    driver.sendRequest("submit", {
      tenantId,
      pipeline: "sync",
      dedupeKey: "now",
      executionClass: pick(0, 1, 1),
      instance: pick("x", undefined),
      delayMs: pick(0, 0, 900),
    }),
  schedule: ({ driver, tenantId, pick }) =>
    driver.sendRequest("ensureSchedule", {
      tenantId,
      scheduleId: "s",
      everyMs: pick(1_000, 2_000),
      jitterMs: pick(0, 800),
      overlap: pick(true, false),
      submit: { pipeline: "sync", dedupeKey: pick("now", undefined), instance: pick("x", "c", undefined) },
    }),
  toggleInstance({ driver, tenantId, pick }) {
    const ref = { tenantId, instance: pick("x", "x", "y") };
    driver.sendRequest(driver.state.instancePauses.isPaused(ref) ? "unpause" : "pause", ref);
  },
  toggleSchedule: ({ driver, tenantId }) =>
    driver.sendRequest(driver.state.schedules.get({ tenantId, scheduleId: "s" })?.isPaused ? "unpause" : "pause", {
      tenantId,
      scheduleId: "s",
    }),
  requeue({ driver, token }) {
    const { tenantId, executionId } = driver.state.leases.get(token) ?? {};
    if (executionId) driver.sendRequest("interrupt", { tenantId, executionId, requeue: true });
  },
  unschedule: ({ driver, tenantId }) => driver.sendRequest("removeSchedule", { tenantId, scheduleId: "s" }),
  setState: ({ driver, tenantId, pick }) =>
    driver.sendRequest("setState", { tenantId, instance: pick("x", "c"), name: "n", value: "1" }),
  member: ({ driver, workers, pick }) => workers.push(driver.registerProcess(pick("p", "q"), { slots: pick(1, 3) })),
  progress: ({ holder, token, pick }) =>
    holder?.sendRequest("progress", { token, sequence: pick(1, 2, 3), progress: 1 }),
  log: ({ holder, token, pick }) =>
    holder?.sendRequest("log", { token, firstLine: pick(0, 1, 2, 9_999), lines: [{ message: "a" }, { message: "b" }] }),
  release: ({ holder, pick }) => holder?.release(pick("completed", "returned"), { delayMs: pick(undefined, 500) }),
  crashProcess: ({ holder, token, pick }) =>
    holder?.sendRequest("leave", { crash: { tokens: pick(undefined, [], [token]) } }),
  crashLease: ({ holder, pick }) =>
    holder?.release(pick("failed", "returned"), pick({ isCrash: true }, { reason: "bystander" })),
  lateError({ driver, worker }) {
    const grant = driver.listEvents("LeaseGranted").at(-1)?.data;
    if (grant === undefined) return;
    const { token, tenantId, executionId, attempt } = grant;
    worker?.sendRequest("reportLateError", {
      token,
      tenantId,
      executionId,
      attempt,
      error: { code: "x", message: "" },
    });
  },
  commit: ({ driver, holder, token }) =>
    holder?.sendRequest("commit", {
      token,
      sequence: driver.head.position,
      state: { a: "1", b: null },
      submit: [0, 1].map((executionClass) => ({
        executionId: `h${driver.head.position}-${executionClass}`,
        pipeline: "load",
        instance: "y",
        executionClass,
      })),
    }),
  waitForChildren({ driver, holder, token, pick }) {
    const children = [`w${driver.head.position}`, "shared"].map((executionId) => ({ executionId, pipeline: "load" }));
    holder?.sendRequest("commit", {
      token,
      submit: [{ ...children[0]!, instance: pick("x", undefined) }, children[1]!],
    });
    holder?.release("returned", { reason: "children" });
  },

  worker: ({ driver, workers, pick }) => workers.push(driver.registerProcess(pick("w", "v"), { role: "worker" })),
  container: ({ driver, tenantId, containerId, pick }) =>
    driver.sendRequest("ensureContainer", { tenantId, containerId, metadata: pick(1, 2) }),
  dynamic: ({ worker, tenantId, containerId }) =>
    worker?.sendRequest("createContainer", { tenantId, containerId, dynamic: true }),
  remove: ({ driver, tenantId, containerId }) => driver.sendRequest("removeContainer", { tenantId, containerId }),
  crash: ({ holder, token }) =>
    holder?.sendRequest("containerFailed", { token, failures: 1, error: { code: "x", message: "" } }),
  timeOut: ({ worker }) => worker?.timeOut(),
  reclaim({ driver, worker, tenantId, containerId, pick }) {
    if (worker === undefined || !"wv".includes(worker.id)) return;
    const previousToken = pick(1, driver.state.progress.lastToken + 5);
    registerFromReplacedLedger(worker, previousToken);
    worker.sendRequest("reclaim", { tenantId, containerId, previousToken, metadata: pick(1, 2) });
    worker.sendRequest("restoreState", { tenantId, containerId, state: { [pick("a", "b", "n")]: "restored" } });
  },
  adopt: ({ worker }) => "wv".includes(worker?.id ?? "-") && worker!.sendRequest("register", { role: "worker" }),
};

const arbitraryAction = fc.record({
  name: fc.constantFrom(...Object.keys(ACTIONS)),
  choices: fc.array(fc.nat(59), { minLength: 9, maxLength: 9 }),
});

/** Generates a function that runs the history, so that a failure prints the steps instead of the pool state. */
export function arbitraryMixedHistory(maxSteps: number) {
  const arbitraryActions = fc.array(arbitraryAction, { minLength: maxSteps, maxLength: maxSteps });
  return fc
    .tuple(fc.oneof(arbitrarySteps(maxSteps), arbitraryRoutedSteps(maxSteps)), arbitraryActions)
    .map(([allSteps, actions]) => {
      const steps = allSteps.slice(0, maxSteps);
      const runHistory = () => {
        const workers: DrivenProcess[] = [];
        const remainingActions = actions.values();
        return runSteps(steps, (driver) => {
          const { name, choices } = remainingActions.next().value!;
          const remainingChoices = choices.values();
          const pick = <Item>(...items: Item[]) => items[(remainingChoices.next().value ?? 0) % items.length]!;
          const holder = pick(...workers.filter((each) => each.listLeases().length > 0));
          const participants = {
            holder,
            token: holder?.listLeases()[0]!.token,
            worker: pick(...workers.slice(-3)),
            workers,
          };
          catchRejection(() =>
            ACTIONS[name]!({ driver, tenantId: pick(...TENANTS), containerId: pick("c", "x"), pick, ...participants }),
          );
        }).driver;
      };
      return Object.assign(runHistory, {
        [fc.toStringMethod]: () => fc.stringify({ steps, actions: actions.slice(0, steps.length) }),
      });
    });
}
