import { expect, test, vi } from "vitest";
import { MemoryBudget } from "../../../../src/storage/checkpoints/memory-budget.ts";
import { Driver } from "../../../support/driver.ts";

test("requeued work above the limit rejects only its own tenant, until the headroom is used up", () => {
  const budget = new MemoryBudget(256 * 2 ** 20);
  const { state } = new Driver();
  budget.track(state);
  const getBytes = (fraction: number) => Math.floor(fraction * budget.limitBytes);
  state.footprints.add("resident", getBytes(0.8));
  state.footprints.add("hostile", getBytes(0.25), 0, getBytes(0.2));
  expect(["hostile", "resident", "new"].map((tenantId) => budget.admits(tenantId))).toEqual([false, false, true]);

  state.footprints.add("other", getBytes(0.11));
  expect(budget.admits("new")).toBe(false);
});

test("a tenant with one retry keeps the headroom for other tenants' requeued work", () => {
  const budget = new MemoryBudget(256 * 2 ** 20);
  const { state } = new Driver();
  budget.track(state);
  state.footprints.add("resident", 0.6 * budget.limitBytes);
  state.footprints.add("hostile", 0.45 * budget.limitBytes, 0, 0.3 * budget.limitBytes);
  state.footprints.add("retrying", 2_000, 0, 700);
  expect(["hostile", "retrying"].map((tenantId) => budget.admits(tenantId))).toEqual([false, true]);
});

test.for(["after a load", "before a load"])(
  "leases that are requeued far above the limit %s block only their own tenant",
  (time) => {
    const budget = new MemoryBudget(256 * 2 ** 20);
    const states = [new Driver().state, new Driver().state];
    const requeuedBytes = Math.floor(0.7 * budget.limitBytes);
    const trackStates = () => states.forEach((state) => budget.track(state));
    const listAdmissions = (tenantId: string) => [budget.admits(tenantId), budget.admitsRequeue(tenantId)];
    if (time === "after a load") trackStates();
    for (const { footprints } of states) footprints.add("hostile", requeuedBytes, 0, requeuedBytes);
    if (time === "before a load") trackStates();
    states[0]!.footprints.add("retrying", 2_000, 0, 700);
    expect(listAdmissions("hostile")).toEqual([false, false]);
    expect(listAdmissions("retrying")).toEqual([true, true]);
    expect(listAdmissions("new")).toEqual([true, true]);

    // The other tenants still share only the rest of the budget.
    states[0]!.footprints.add("large", Math.floor(0.35 * budget.limitBytes));
    expect(["large", "new"].map((tenantId) => budget.admits(tenantId))).toEqual([false, true]);
  },
);

test("a rejection reads the tenant's footprint once in each pool", () => {
  const budget = new MemoryBudget(256 * 2 ** 20);
  const spies = [new Driver(), new Driver()].map(({ state }) => {
    budget.track(state);
    state.footprints.add("large", Math.floor(0.3 * budget.limitBytes));
    return vi.spyOn(state.footprints, "get");
  });
  expect(budget.admits("large")).toBe(false);
  for (const spy of spies) expect(spy).toHaveBeenCalledOnce();
});
