import * as fc from "fast-check";
import { expect, test } from "vitest";
import { FinishedExecutions } from "../../../../src/audit/checker/finished-executions.ts";
import { hashExecutionId, UnfinishedExecutions } from "../../../../src/audit/checker/unfinished-executions.ts";
import { findCollidingIds } from "../../../support/colliding-ids.ts";

test("unfinished executions whose ids have the same hash stay distinct", async () => {
  const refs = fc.record({
    tenantId: fc.constantFrom("acme", "globex"),
    executionId: fc.constantFrom(...findCollidingIds(hashExecutionId), "other"),
  });
  const toggleEach = fc.property(fc.array(refs, { maxLength: 40, size: "max" }), (steps) => {
    const [executions, expected] = [new UnfinishedExecutions(), new Map()];
    for (const ref of steps) {
      const key = `${ref.tenantId} ${ref.executionId}`;
      expect(executions.get(ref)).toBe(expected.get(key));
      if (expected.delete(key)) executions.delete(ref);
      else executions.add(expected.getOrInsert(key, ref));
      expect(executions.findAny("acme") !== undefined).toBe(expected.keys().some((each) => each.startsWith("acme")));
    }
  });
  await fc.assert(toggleEach, { seed: 1 });
});

test("a lookup finds the last outcome, however many executions have finished since the previous lookup", () => {
  const [finished, expectedRuns] = [new FinishedExecutions(new Map()), new Map<string, number>()];
  let run = 0;
  for (const executionCount of [1, 126, 1, 128, 0, 700, 3]) {
    for (const last = run + executionCount; run < last; run += 1) {
      const executionId = `e${run % 300}`;
      finished.set({ tenantId: "acme", executionId, run } as any);
      expectedRuns.set(executionId, run);
    }
    for (let index = 0; index <= 300; index += 1)
      expect(finished.get("acme", `e${index}`)?.run).toBe(expectedRuns.get(`e${index}`));
    expect(finished.get("globex", "e0")).toBeUndefined();
  }
});
