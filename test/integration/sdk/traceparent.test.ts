import { expect, test } from "vitest";
import { startRig } from "../../support/rig.ts";

const createTraceparent = (spanDigit: string) => `00-${"a1".repeat(16)}-${spanDigit.repeat(16)}-01`;

test("a traceparent propagates from a submit or a child submission to the lease, also through a restart", async () => {
  const rig = await startRig();
  const submission = { tenantId: "acme", executionId: "parent", pipeline: "parent" };
  await rig.pool.submit({ ...submission, traceparent: createTraceparent("1") });
  expect(await rig.pool.submit({ ...submission, traceparent: createTraceparent("2") })).toMatchObject({
    duplicate: true,
  });
  const untraced = await rig.pool.submit({ tenantId: "acme", pipeline: "other" });
  await rig.stopController();
  await rig.startController();
  await rig.startMember({
    async work({ pipeline, traceparent, submit }) {
      if (pipeline === "parent")
        await submit({ executionId: "child", pipeline: "child", traceparent: createTraceparent("3") });
      return traceparent;
    },
  });
  expect((await rig.pool.result(submission)).output).toBe(createTraceparent("1"));
  expect((await rig.pool.result({ ...submission, executionId: "child" })).output).toBe(createTraceparent("3"));
  expect((await rig.pool.result(untraced)).output).toBe(null);

  for (const traceparent of [
    "",
    createTraceparent("0"),
    `${createTraceparent("1")}-more`,
    createTraceparent("1").replace("00", "ff"),
    createTraceparent("F"),
  ]) {
    await expect(rig.pool.submit({ ...submission, traceparent })).rejects.toThrow(/^traceparent: must be a W3C/);
  }
});

test("a lease forwards its trace context, whether or not it has one", async () => {
  const { pool, startMember } = await startRig();
  await startMember({
    async work({ pipeline, executionId, traceparent, tracestate, submit }) {
      const child = { executionId: `${executionId}-child`, pipeline: "child", traceparent, tracestate };
      if (pipeline === "parent") await submit(child);
      return { traceparent, tracestate };
    },
  });
  const contexts = [
    { traceparent: createTraceparent("1"), tracestate: "vendor=1" },
    { traceparent: null, tracestate: null },
  ];
  for (const context of contexts) {
    const parent = await pool.result(await pool.submit({ tenantId: "acme", pipeline: "parent", ...context }));
    const child = await pool.result({ tenantId: "acme", executionId: `${parent.executionId}-child` });
    expect([parent.output, child.output]).toEqual([context, context]);
  }
});
