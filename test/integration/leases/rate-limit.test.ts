import { expect, test } from "vitest";
import { startProcesses } from "./real-processes.ts";

test("after 16 grants, a limit that is lowered to 8 in 10 minutes allows no further one", async () => {
  const { pool, startMember } = await startProcesses({ tenants: { acme: { rateLimit: { max: 5, perMs: 200 } } } });
  await startMember();
  const submitWork = (tenantId: string) => pool.submit({ tenantId, pipeline: "quick" });
  for (let count = 0; count < 16; count += 1) await pool.result(await submitWork("acme"));
  await pool.configure({ tenants: { acme: { rateLimit: { max: 8, perMs: 600_000 } } } });
  const ref = await submitWork("acme");
  await pool.result(await submitWork("zeta"));
  expect(await pool.execution(ref)).toMatchObject({ status: "queued", attempts: 0, blockedBy: "rate_limited" });
});
