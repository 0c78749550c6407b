import * as fc from "fast-check";
import { expect, test } from "vitest";
import { MissingPayloads } from "../../../src/storage/ledger/missing-payloads.ts";

test("a gap is reported exactly if no later record covers it", async () => {
  const step = fc.tuple(fc.constantFrom("gap", "TenantErased", "ContentExpired"), fc.constantFrom("a", "b"), fc.nat());
  const property = fc.property(fc.array(step, { maxLength: 12 }), (steps) => {
    const missing = new MissingPayloads();
    let gaps: { position: number; tenantId: string }[] = [];
    for (const [index, [type, tenantId, choice]] of steps.entries()) {
      const [position, throughPosition] = [index + 1, choice % (index + 1)];
      missing.observe({ position, type, data: { tenantId, throughPosition }, isErased: type === "gap" } as any);
      if (type === "gap") gaps.push({ position, tenantId });
      else
        gaps = gaps.filter((gap) =>
          type === "TenantErased" ? gap.tenantId !== tenantId : gap.position > throughPosition,
        );
      expect(gaps.length === 0 ? [undefined] : gaps.map((gap) => gap.position)).toContain(missing.findUnrecorded());
    }
  });
  await fc.assert(property, { seed: 1, numRuns: 500 });
});
