// Random pool histories for property tests. Ids come from small sets, so that steps often interact.
import * as fc from "fast-check";
import { Driver, catchRejection } from "./driver.ts";
import type { DrivenProcess } from "./driver.ts";

export const TENANTS = ["a", "b", "c", "__proto__"];
export const POOL_KEYS = [undefined, "k"];

const optionalOf = <Value>(...values: Value[]) => fc.constantFrom<Value | undefined>(undefined, undefined, ...values);
const tenantId = fc.constantFrom(...TENANTS);
const targetIndex = fc.nat(50);

const work = fc.record({
  pipeline: fc.constantFrom("sync", "sync", "report", "export"),
  executionClass: optionalOf(0, 1, 7, -1),
  instance: optionalOf("x", "y"),
  poolKey: optionalOf("k"),
  delayMs: optionalOf(undefined, 1_500),
  leaseTtlMs: optionalOf(2_000),
  retries: optionalOf(1),
  input: optionalOf({ n: 1 }),
});
const limits = fc.record({ weight: optionalOf(null, 2, 3), maxConcurrent: optionalOf(null, 0, 1, 2) });
const declared = [["sync"], ["report"], ["sync", "report"]].map((names) => names.map((name) => ({ name })));
const registration = fc.record({ poolKey: optionalOf("k"), slots: optionalOf(2), pipelines: optionalOf(...declared) });
const outcome = fc.constantFrom("completed", "completed", "failed", "returned", "refused", "expired");

function defineStep<const Kind extends string, Shape>(weight: number, kind: Kind, shape: fc.Arbitrary<Shape>) {
  return { weight, arbitrary: shape.map((fields) => ({ kind, ...fields })) };
}

const arbitraryStep = fc.oneof(
  defineStep(14, "submit", fc.record({ tenantId, work })),
  defineStep(2, "limit", fc.record({ tenantId, limits })),
  defineStep(1, "scheduling", fc.record({ scheduling: fc.constantFrom("fair-share", "fair-share", null) })),
  defineStep(2, "register", fc.record({ id: fc.constantFrom("m", "n", "o"), registration })),
  defineStep(7, "release", fc.record({ targetIndex, outcome })),
  defineStep(1, "write", fc.record({ targetIndex, value: fc.constantFrom("1", "2", null) })),
  defineStep(1, "extend", fc.record({ targetIndex })),
  defineStep(3, "control", fc.record({ targetIndex, op: fc.constantFrom("cancel", "interrupt", "retry") })),
  defineStep(
    2,
    "process",
    fc.record({ targetIndex, action: fc.constantFrom("drain", "leave", "timeOut", "reportIdle", "register") }),
  ),
  defineStep(2, "advance", fc.record({ ms: fc.constantFrom(1, 1_000, 3_000) })),
  defineStep(1, "checkpoint", fc.constant({})),
  defineStep(1, "restart", fc.record({ outageMs: fc.constantFrom(0, 5_000) })),
);

export const arbitrarySteps = (maxLength: number) => fc.array(arbitraryStep, { maxLength, size: "max" });
/** Starts with three kinds of member, in either scheduling mode, so that most steps involve several rings. */
export const arbitraryRoutedSteps = (maxLength: number) =>
  fc
    .tuple(fc.constantFrom("fair-share", null), arbitrarySteps(maxLength))
    .map(([scheduling, steps]) => [
      { kind: "scheduling", scheduling },
      ...declared.map((pipelines, index) => ({ kind: "register", id: `r${index}`, registration: { pipelines } })),
      ...steps.flatMap((step) => (step.kind === "release" ? [{ kind: "advance", ms: step.targetIndex }, step] : step)),
    ]) as fc.Arbitrary<Step[]>;
export type Step = typeof arbitraryStep extends fc.Arbitrary<infer Each> ? Each : never;

const pick = <Item>(items: Item[], index: number): Item | undefined => items[index % items.length];

/** Runs the steps on a new pool. A step may be rejected, but must then write no event. */
export function runSteps(history: readonly Step[], afterEach?: (driver: Driver) => void) {
  const driver = new Driver({ maxLostLeases: 2 });
  const processes: DrivenProcess[] = [];
  const refs: { tenantId: string; executionId: string }[] = [];
  const pickHolder = (index: number) =>
    pick(
      processes.filter((each) => each.listLeases().length > 0),
      index,
    );

  function runStep(step: Step, index: number): unknown {
    switch (step.kind) {
      case "submit":
        refs.push({ tenantId: step.tenantId, executionId: `e${index}` });
        return driver.submit(step.tenantId, `e${index}`, step.work);
      case "limit":
        return driver.sendRequest("configure", { tenants: { [step.tenantId]: step.limits } });
      case "scheduling":
        return driver.sendRequest("configure", { scheduling: step.scheduling });
      case "register":
        return processes.push(driver.registerProcess(step.id, step.registration));
      case "release":
        return pickHolder(step.targetIndex)?.release(step.outcome, { output: index, workMs: 1 });
      case "write":
      case "extend": {
        const process = pickHolder(step.targetIndex);
        const token = process?.listLeases()[0]!.token ?? 0;
        return step.kind === "extend"
          ? process?.sendRequest("extend", { token, ttlMs: 4_000 })
          : process?.sendRequest("commit", { token, sequence: index + 1, state: { cursor: step.value } });
      }
      case "control":
        return refs.length > 0 && driver.sendRequest(step.op, pick(refs, step.targetIndex)!);
      case "process": {
        const process = pick(processes, step.targetIndex);
        if (step.action === "timeOut") return process?.timeOut();
        if (step.action === "leave" || step.action === "register") return process?.sendRequest(step.action, {});
        return process?.sendRequest("heartbeat", step.action === "drain" ? { drainReason: "asked" } : { busy: [] });
      }
      case "advance":
        return driver.advanceTime(step.ms);
      case "checkpoint":
        return driver.saveCheckpoint();
      case "restart":
        return driver.restart(step.outageMs);
    }
  }

  for (const [index, step] of history.entries()) {
    const eventCountBefore = driver.history.length;
    const rejection = catchRejection(() => runStep(step, index));
    if (rejection !== undefined && driver.history.length !== eventCountBefore)
      throw new Error(`${rejection.code} wrote an event`);
    afterEach?.(driver);
  }
  return { driver, processes, refs };
}
