// A duplicate of a request that arrives after its reply, and after a later call, must not undo that call.
import { expect, test } from "vitest";
import type { Pool } from "../../src/sdk/client/pool.ts";
import { CONTAINER_REF, startScenario } from "./scenario.ts";

type Call = (pool: Pool) => Promise<unknown>;

const WORK = { tenantId: "a", executionId: "e", pipeline: "quick" };
const SCHEDULE_REF = { tenantId: "a", scheduleId: "tick" };
const calls = {
  noop: (pool) => pool.info(),
  pause: (pool) => pool.pause(),
  resume: (pool) => pool.resume(),
  setOneRetry: (pool) => pool.configure({ retries: 1 }),
  setTwoRetries: (pool) => pool.configure({ retries: 2 }),
  schedule: (pool) => pool.ensureSchedule({ ...SCHEDULE_REF, everyMs: 3_600_000, submit: { pipeline: "quick" } }),
  unschedule: (pool) => pool.removeSchedule(SCHEDULE_REF),
  ensure: (pool) => pool.ensureContainer(CONTAINER_REF),
  remove: (pool) => pool.removeContainer(CONTAINER_REF),
  submit: (pool) => pool.submit(WORK).catch((error) => expect(error.code).toBe("queue_full")),
  cancel: (pool) => pool.cancel(WORK),
  retry: (pool) => pool.retry(WORK),
  setZeroQuota: (pool) => pool.configure({ tenantDefaults: { maxQueued: 0 } }),
  clearQuota: (pool) => pool.configure({ tenantDefaults: null }),
} satisfies Record<string, Call>;

test.for([
  ["noop", "pause", "resume"],
  ["pause", "pause", "resume"],
  ["pause", "resume", "pause"],
  ["noop", "setOneRetry", "setTwoRetries"],
  ["noop", "schedule", "unschedule"],
  ["schedule", "unschedule", "schedule"],
  ["noop", "ensure", "remove"],
  ["noop", "remove", "ensure"],
  ["submit", "cancel", "retry"],
  ["setZeroQuota", "submit", "clearQuota"],
] as const)("after %s, a delayed duplicate of %s does not undo %s", async ([before, duplicated, after]) => {
  const { simulator, pool, getState, delayNextMessage } = await startScenario();
  await simulator.run<unknown>(calls[before](pool));
  delayNextMessage(/"op":/, [0, 50_000]);
  await simulator.run<unknown>(calls[duplicated](pool));
  await simulator.run<unknown>(calls[after](pool));
  const { position } = getState().progress;
  await simulator.runFor(55_000);
  expect(getState().progress.position).toBe(position);
});
