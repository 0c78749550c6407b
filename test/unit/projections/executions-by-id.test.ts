import * as fc from "fast-check";
import { expect, test } from "vitest";
import { ExecutionsById, getHashKey } from "../../../projections/executions-by-id.ts";
import { findCollidingIds } from "../../support/colliding-ids.ts";

test("executions that share an id or its hash stay distinct", async () => {
  const steps = fc.record({
    tenantId: fc.constantFrom("acme", "globex"),
    executionId: fc.constantFrom(...findCollidingIds(getHashKey), "other"),
    shouldDelete: fc.boolean(),
  });
  const applyEach = fc.property(fc.array(steps, { maxLength: 40, size: "max" }), (executions: any[]) => {
    const [byId, expected] = [new ExecutionsById(), new Map()];
    for (const execution of executions) {
      const key = `${execution.tenantId} ${execution.executionId}`;
      expect(byId.get(execution.tenantId, execution.executionId)).toBe(expected.get(key));
      if (execution.shouldDelete && expected.delete(key)) byId.delete(execution);
      else {
        expect([byId.add(execution), byId.add(execution)]).toEqual([expected.get(key), undefined]);
        expected.set(key, execution);
      }
    }
  });
  await fc.assert(applyEach, { seed: 1 });
});
