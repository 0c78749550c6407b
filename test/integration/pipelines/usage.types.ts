// Never run. `types.test.ts` compiles it against the built declarations, where each expected error has to occur.
import type { Pool } from "leasehold";
import { startMember, startWorker } from "leasehold/member";
import type { Adapter } from "leasehold/supervisor";
import { startTestPool } from "leasehold/testing";
import { expectTypeOf } from "vitest";
import { shop } from "./shop.ts";

declare const untypedPool: Pool;
const pool = untypedPool.withPipelines(shop).withPoolKey("k");
const tenantId = "acme";

const ref = await pool.submit({ tenantId, pipeline: "sync", input: { since: "2027-01-01" }, retries: 2 });
const result = await pool.result(ref);
expectTypeOf(result.pipeline).toEqualTypeOf<"sync">();
if (result.status === "completed") expectTypeOf(result.output).toEqualTypeOf<{ rows: number; through: Date }>();
if (result.status === "failed") expectTypeOf(result.error.code).toEqualTypeOf<string>();
// @ts-expect-error Work that failed has no output.
export const rows = result.output.rows;

const anyResult = await pool.result({ tenantId, executionId: "e" });
if (anyResult.status === "completed" && anyResult.pipeline === "ping")
  expectTypeOf(anyResult.output).toEqualTypeOf<string>();
if (anyResult.status === "completed" && anyResult.pipeline === "anything") expectTypeOf(anyResult.output).toBeUnknown();

await pool.cancel(ref);
await pool.submit({ tenantId, pipeline: "ping" });
await pool.submit({ tenantId, pipeline: "anything", input: [1] });
// @ts-expect-error There is no such pipeline.
await pool.submit({ tenantId, pipeline: "snyc" });
// @ts-expect-error The input is missing.
await pool.submit({ tenantId, pipeline: "sync" });
// @ts-expect-error It is another pipeline's input.
await pool.submit({ tenantId, pipeline: "sync", input: { ids: [] } });
// @ts-expect-error A submit passes the string, and the member receives the Date.
await pool.submit({ tenantId, pipeline: "sync", input: { since: new Date() } });
// @ts-expect-error The tenant is missing.
await pool.submit({ pipeline: "ping" });
await pool.ensureSchedule({ tenantId, scheduleId: "s", everyMs: 1_000, submit: { pipeline: "ping" } });
// @ts-expect-error A schedule's input is typed too.
await pool.ensureSchedule({ tenantId, scheduleId: "s", everyMs: 1_000, submit: { pipeline: "load", input: 1 } });

const otherHandlers = { load() {}, ping: () => "pong", anything: () => 1 };
const implementation = shop.implement({
  ...otherHandlers,
  async sync({ input, pipeline, submit, commit }) {
    expectTypeOf(input).toEqualTypeOf<{ since: Date; pages: number }>();
    expectTypeOf(pipeline).toEqualTypeOf<"sync">();
    await commit({ submit: [{ pipeline: "load", input: { ids: ["a"] } }, { pipeline: "ping" }], state: { a: "1" } });
    // @ts-expect-error A child submission's input is typed too.
    await submit({ pipeline: "load", input: { ids: [1] } });
    return { rows: 1, through: input.since.toISOString() };
  },
});
shop.implement({
  ...otherHandlers,
  ping: (lease) => (lease.draining.aborted ? lease.yield() : "pong"),
  async sync(lease) {
    if (lease.draining.aborted) return lease.yield();
    const { traceparent, tracestate } = lease;
    await lease.submit({ pipeline: "ping", traceparent, tracestate });
    await lease.commit({ submit: [{ pipeline: "ping", traceparent, tracestate }] });
    await pool.submit({ tenantId, pipeline: "ping", traceparent, tracestate });
    return { rows: 1, through: "2027-01-01" };
  },
});
shop.implement({
  ...otherHandlers,
  async sync(lease) {
    if (lease.waitCount === 0) return lease.waitForChildren();
    for await (const child of lease.listChildren()) {
      // @ts-expect-error The output depends on the pipeline and the status.
      child.output.toUpperCase();
      if (child.pipeline === "ping" && child.status === "completed") child.output.toUpperCase();
    }
    return { rows: lease.children.completed, through: "2027-01-01" };
  },
});
// @ts-expect-error Only `lease.yield()` and `lease.waitForChildren()` replace an output.
shop.implement({ ...otherHandlers, async sync() {} });
// @ts-expect-error A handler is missing.
shop.implement(otherHandlers);
// @ts-expect-error The output is wrong.
shop.implement({ ...otherHandlers, sync: async () => ({ rows: "1", through: "" }) });

await startMember({ pool: "etl", ...implementation });
export const adapter: Adapter = implementation;
await (await startTestPool()).member(implementation);
await startWorker({
  pool: "etl",
  async run({ submit }) {
    await submit(shop.handIn({ pipeline: "load", input: { ids: [] } }));
    // @ts-expect-error The input is missing.
    await submit(shop.handIn({ pipeline: "load" }));
  },
});
