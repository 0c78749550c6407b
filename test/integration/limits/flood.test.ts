// Some callers exceed the controller's capacity. They are throttled or rejected, and the others are served.
import { fileURLToPath } from "node:url";
import { expect, test } from "vitest";
import { ADMIN, getInboxPrefix, getRequestSubject } from "../../../src/protocol/subjects.ts";
import type { Caller } from "../../../src/protocol/subjects.ts";
import { startNode } from "../../support/processes.ts";
import { runInParallel, startMeasuredPool } from "./measured-pool.ts";

const FLOODER = fileURLToPath(new URL("./flooder.js", import.meta.url));
/** No member has this key, so the work waits. */
const unservedSubmission = { tenantId: "heavy", pipeline: "p", poolKey: "none" };

function createFlood(name: string, caller: Caller, request: object, requestsPerMessage = 500) {
  return {
    name,
    subject: getRequestSubject("etl", caller),
    inboxPrefix: getInboxPrefix("etl", caller),
    request,
    requestsPerMessage,
  };
}

const createTenantCaller = (id: string): Caller => ({ kind: "tenant", id });
const rareSchedule = { scheduleId: "s", cron: "0 0 1 * +1#5", submit: { pipeline: "p" } };

test.each([
  ["submits", [createFlood("submits", ADMIN, { op: "submit", ...unservedSubmission }, 50)]],
  [
    "requests that are small but expensive",
    [
      createFlood("pages", createTenantCaller("heavy"), { op: "queue", limit: 10_000 }),
      createFlood("scans", createTenantCaller("scanner"), { op: "events" }),
      createFlood("patterns", createTenantCaller("scheduler"), { op: "ensureSchedule", ...rareSchedule }),
    ],
  ],
  [
    "waits",
    [createFlood("waits", ADMIN, { op: "results", refs: [{ tenantId: "heavy", executionId: "0" }], waitMs: 30_000 })],
  ],
])("a plain NATS client's flood of %s is rejected, and starves neither heartbeats nor others", async (_, floods) => {
  const { broker, pool, startMember } = await startMeasuredPool({ heartbeatMs: 200 });
  await runInParallel(3_000, 512, (index) => pool.submit({ ...unservedSubmission, executionId: String(index) }));
  const handle = await startMember({ work: ({ input }) => input });

  const flooder = startNode([FLOODER, JSON.stringify(floods)], { env: broker.env });
  for (const { name } of floods) await flooder.waitForLine(new RegExp(`^${name}: overloaded$`));

  const result = await pool.result(await pool.submit({ tenantId: "quiet", pipeline: "p", input: "served" }));
  expect(result.output).toBe("served");
  const getLastHeartbeatTime = async () => (await pool.members())[0]!.lastHeartbeatAtUtc!;
  await expect.poll(async () => (await getLastHeartbeatTime()) > result.finishedAtUtc!).toBe(true);
  expect(handle.isFenced).toBe(false);
  expect(flooder.child.exitCode).toBeNull();
});

test("the SDK applies backpressure itself, so the controller rejects only submits beyond maxQueued", async () => {
  const maxQueued = 55_000;
  const { pool, listMetricSeries } = await startMeasuredPool({ tenants: { heavy: { maxQueued } } });
  const outcomes = await Promise.allSettled(
    Array.from({ length: maxQueued + 1 }, () => pool.submit(unservedSubmission)),
  );
  expect(outcomes.filter(({ status }) => status === "rejected")).toMatchObject([{ reason: { code: "queue_full" } }]);
  expect((await pool.info()).counts.queued).toBe(maxQueued);
  const rejections = (await listMetricSeries()).filter((line) => /code="/.test(line) && !line.endsWith(" 0"));
  expect(rejections).toEqual([expect.stringContaining('code="queue_full"')]);
});
