import { expect, test } from "vitest";
import { readAllEvents, startRig } from "../../support/rig.ts";
import { writeModuleFile, submitAndWait, startRun } from "../../support/supervised.ts";

const SOURCE = `export default () => ({
  work({ pipeline }) {
    if (pipeline === "exit") process.exit(1);
    return process.pid;
  },
});`;

test.for([
  { name: "1,000 crashing jobs", pipelines: ["exit"] },
  { name: "crashing jobs that alternate with successful ones", pipelines: ["exit", "pid"] },
])("$name back off their tenant, and another tenant's work runs", async ({ pipelines }) => {
  const { pool, broker } = await startRig({ maxLostLeases: 1 });
  const refs = await Promise.all(
    Array.from({ length: 1_000 }, (_, index) =>
      pool.submit({ tenantId: "hostile", pipeline: pipelines[index % pipelines.length]! }),
    ),
  );
  await startRun(broker.env, [], writeModuleFile(SOURCE));
  await expect.poll(async () => (await pool.execution(refs.at(-1)!)).blockedBy).toBe("crash_backoff");

  for (const _ of [1, 2, 3])
    expect(await submitAndWait(pool, "pid")).toMatchObject({ status: "completed", attempts: 1 });
  expect(await pool.usage({ tenantId: "acme" })).toMatchObject([{ leases: 3 }]);
  const losses = await readAllEvents(pool, { types: ["LeaseLost"] });
  expect(losses.map(({ data }) => [data.tenantId, data.reason, data.fault?.count])).toEqual(
    losses.map((_, index) => ["hostile", "crashed", index + 1]),
  );
});
