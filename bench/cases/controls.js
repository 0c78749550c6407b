// Pauses of instances and schedules, and requeues, each at one size and at ten times that.
import { once } from "node:events";
import { startMember } from "../../dist/src/sdk/member-entry.js";
import { waitUntil } from "../harness/cycles.js";
import { runConcurrently } from "../harness/load.js";
import { measureAtTwoSizes, TOKEN } from "../harness/two-sizes.js";

const CALLS_PER_REQUEST = 100;
const tenantId = "acme";

async function postAll({ httpUrl }, operation, bodies) {
  for (let start = 0; start < bodies.length; start += CALLS_PER_REQUEST) {
    const response = await fetch(`${httpUrl}/v1/pools/bench/${operation}`, {
      method: "POST",
      headers: { authorization: `Bearer ${TOKEN}` },
      body: JSON.stringify(bodies.slice(start, start + CALLS_PER_REQUEST)),
    });
    const replies = await response.json();
    if (!response.ok || replies.some(({ ok }) => !ok)) throw new Error(JSON.stringify(replies));
  }
}

function callForEach(items, action) {
  const remaining = items.values();
  return runConcurrently({ count: items.length }, () => action(remaining.next().value));
}

export const pauses = measureAtTwoSizes(1_000, "pauses", async ({ pool, count, measureStep, runCli, controller }) => {
  const instances = Array.from({ length: count }, (_, index) => ({ tenantId, instance: `i${index}` }));
  await callForEach(instances, (ref) => pool.submit({ ...ref, pipeline: "noop" }));
  await measureStep("Pause an instance", () => callForEach(instances, (ref) => pool.pause(ref)));
  await measureStep("`paused-instances`", () => runCli("paused-instances"));
  await measureStep("HTTP resume, 100 a request", () => postAll(controller, "unpause", instances));

  const schedules = instances.map(({ instance }) => ({ tenantId, scheduleId: instance }));
  await callForEach(schedules, (ref) => pool.ensureSchedule({ ...ref, cron: "@yearly", submit: { pipeline: "noop" } }));
  await measureStep("Pause a schedule", () => callForEach(schedules, (ref) => pool.pause(ref)));
  await measureStep("Resume a schedule", () => callForEach(schedules, (ref) => pool.resume(ref)));
});

export const requeues = measureAtTwoSizes(
  100,
  "requeues",
  async ({ address, pool, count, measureStep, runCli, controller, closeAtEnd }) => {
    let startCount = 0;
    const work = ({ signal }) => ((startCount += 1), once(signal, "abort"));
    await closeAtEnd(startMember({ ...address, pool: "bench", slots: count, work }));
    const refs = Array.from({ length: count }, (_, index) => ({ tenantId, executionId: `e${index}` }));
    const restartAll = async (action) => {
      startCount = 0;
      await action();
      await waitUntil(() => startCount === count);
    };
    await restartAll(() => callForEach(refs, (ref) => pool.submit({ ...ref, pipeline: "noop" })));
    const steps = {
      "Requeue and restart": () => callForEach(refs, (ref) => pool.interrupt(ref, { requeue: true })),
      "HTTP requeue, 100 a request": () =>
        postAll(
          controller,
          "interrupt",
          refs.map((ref) => ({ ...ref, requeue: true })),
        ),
      "`interrupt --requeue`": () =>
        runCli("interrupt", "--requeue", "--tenant", tenantId, ...refs.map((ref) => ref.executionId)),
    };
    for (const [name, action] of Object.entries(steps)) await measureStep(name, () => restartAll(action));
  },
);
