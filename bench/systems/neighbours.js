// The three parties of the `neighbours` case: a hostile tenant, a quiet one, and the members that they share.
import { setTimeout as sleep } from "node:timers/promises";
import { connect } from "../../dist/src/sdk/client/index.js";
import { RpcClient } from "../../dist/src/sdk/rpc/rpc-client.js";
import { startMember } from "../../dist/src/sdk/member-entry.js";
import { MAX_CONTENT_BYTES, MAX_PAGE_ENTRIES } from "../../dist/src/protocol/limits.js";
import { getInboxPrefix, getRequestSubject } from "../../dist/src/protocol/subjects.js";
import { createSystemRuntime } from "../../dist/src/platform/runtime.js";
import { connectTransport } from "../../dist/src/platform/nats/nats.js";
import { runConcurrently, nowMs } from "../harness/load.js";

const POOL = "bench";
const tenantId = "hostile";
/** No member has this key, so the work stays queued. */
const poolKey = "idle";
const LARGE_TEXT = "x".repeat(MAX_CONTENT_BYTES - 64);
const LARGE_JSON = JSON.stringify(LARGE_TEXT);
/** The most values that the limit allows, which is what costs most to parse and to check. */
const DENSE_JSON = JSON.stringify(Array.from({ length: (MAX_CONTENT_BYTES - 2) / 3 }, () => ({})));
const limit = MAX_PAGE_ENTRIES;
const largeRef = { tenantId, executionId: "large" };

let client;
let requester;
let isStopped = false;
let running = Promise.resolve();

const call = (op, fields, payload) => requester.callUntyped(op, fields, { payload });
const seed = (count, action) => runConcurrently({ window: 256, count }, action);
const seedQueue = () => seed(limit, (index) => call("submit", { pipeline: "p", poolKey, executionId: `q${index}` }));
const seedLarge = async () => {
  await call("submit", { executionId: "large", pipeline: "large", input: LARGE_TEXT, instance: "large" });
  await client.pool(POOL).result(largeRef);
};
const ensureSchedule = (index, fields, input) =>
  call("ensureSchedule", { scheduleId: `s${index}`, ...fields, submit: { pipeline: "p", poolKey, input } });
const seedSchedules = () => seed(limit, (index) => ensureSchedule(index, { cron: "@yearly" }));
const seedContainers = () => seed(limit, (index) => call("ensureContainer", { containerId: `c${index}` }));
const runInLease = (pipeline) => async (index) =>
  client.pool(POOL).result(await call("submit", { pipeline, instance: `i${index % 2}` }));

/** `action` is kept `window` times in flight. `op` is the operation that it stands for. */
export const LOADS = {
  "`submit`, 512 KiB": {
    op: "submit",
    action: () => call("submit", { pipeline: "p", poolKey }, `{"input":${LARGE_JSON}}`),
  },
  "`submit`, 174,000 values": { action: () => call("submit", { pipeline: "p", poolKey }, `{"input":${DENSE_JSON}}`) },
  "`submit`, 1,024 small ones at a time": { window: 1_024, action: () => call("submit", { pipeline: "p", poolKey }) },
  "`submit`, all falling due at once": {
    prepare() {
      const dueAt = nowMs() + 6_000;
      const submit = () =>
        call("submit", { pipeline: "p", poolKey, delayMs: Math.max(1, Math.round(dueAt - nowMs())) });
      return runConcurrently({ window: 1_024, forMs: 5_500 }, submit);
    },
  },
  "`execution`": { op: "execution", prepare: seedLarge, action: () => call("execution", largeRef) },
  "`input`": { op: "input", prepare: seedLarge, action: () => call("input", largeRef) },
  "`results`": { op: "results", prepare: seedLarge, action: () => call("results", { refs: Array(64).fill(largeRef) }) },
  "`executions`": { op: "executions", prepare: seedQueue, action: () => call("executions", { limit }) },
  "`queue`": { op: "queue", prepare: seedQueue, action: () => call("queue", { limit, explain: true }) },
  "`cancel`": { op: "cancel", prepare: seedLarge, window: 1_024, action: () => call("cancel", largeRef) },
  "`interrupt`": { op: "interrupt", prepare: seedLarge, window: 1_024, action: () => call("interrupt", largeRef) },
  "`retry`": {
    op: "retry",
    prepare: seedQueue,
    window: 1_024,
    action: (index) => call(Math.floor(index / limit) % 2 ? "retry" : "cancel", { executionId: `q${index % limit}` }),
  },
  "`ensureSchedule`, 512 KiB": {
    op: "ensureSchedule",
    action: (index) => ensureSchedule(index % 64, { everyMs: 1e9 + index }, LARGE_TEXT),
  },
  "`ensureSchedule`, a pattern that never matches": {
    action: (index) => ensureSchedule(index, { cron: `${index % 60} * 2 25-31 3 +SUN`, timeZone: "Europe/Berlin" }),
  },
  "2,000 schedules of 108 KB that tick each second": {
    prepare: () =>
      seed(2_000, (index) => ensureSchedule(index, { everyMs: 1_000, overlap: true }, "x".repeat(108_000))),
  },
  "`removeSchedule`": {
    op: "removeSchedule",
    window: 1_024,
    action: (index) =>
      index % 2 ? call("removeSchedule", { scheduleId: `s${index - 1}` }) : ensureSchedule(index, { cron: "@yearly" }),
  },
  "`schedules`": { op: "schedules", prepare: seedSchedules, action: () => call("schedules", { limit }) },
  "`usage`": { op: "usage", prepare: seedLarge, window: 1_024, action: () => call("usage", { limit }) },
  "`ensureContainer`": {
    op: "ensureContainer",
    action: (index) => call("ensureContainer", { containerId: `c${index}` }, `{"metadata":${DENSE_JSON}}`),
  },
  "`removeContainer`": {
    op: "removeContainer",
    window: 1_024,
    action: (index) => call("removeContainer", { containerId: `c${index}` }),
  },
  "`containers`": { op: "containers", prepare: seedContainers, action: () => call("containers", { limit }) },
  "`state`": { op: "state", prepare: seedLarge, action: () => call("state", { instance: "large", limit }) },
  "`events`": { op: "events", prepare: seedQueue, action: () => call("events", { limit, payloads: true }) },
  "Work that returns 512 KiB": { window: 2, action: runInLease("output") },
  "Work that writes 512 KiB of state again and again": { window: 2, action: runInLease("write") },
};

export async function startMembers(address) {
  const pipelines = {
    large: async ({ state, input }) => (await state.set("value", input), input),
    output: () => LARGE_TEXT,
    write: ({ state }) => runConcurrently({ window: 4, forMs: 500 }, () => state.set("value", LARGE_TEXT)),
  };
  const work = (lease) => pipelines[lease.pipeline]?.(lease);
  await Promise.all([1, 2, 3, 4].map(() => startMember({ ...address, pool: POOL, work })));
}

export async function startLoad(address, name) {
  const { prepare, action, window = 64 } = LOADS[name];
  const caller = { kind: "tenant", id: tenantId };
  client = await connect({ ...address, tenantId });
  requester = new RpcClient(createSystemRuntime(await connectTransport(address)), {
    subject: getRequestSubject(POOL, caller),
    inboxPrefix: getInboxPrefix(POOL, caller),
  });
  await prepare?.();
  let [index, replyCount] = [0, 0];
  const repeat = async () => {
    while (!isStopped) {
      await action(index++).catch(() => {});
      if (!isStopped) replyCount += 1;
    }
  };
  if (action !== undefined) running = Promise.all(Array.from({ length: window }, repeat)).then(() => replyCount);
}

/** Resolves with the number of answers that the load has had. */
export async function stopLoad() {
  isStopped = true;
  requester.close();
  await client.close();
  return running;
}

/** Submit-to-result times. The pause between two is longer than one takes, so most meet the pool at a random moment. */
export async function sampleLatencies(address, durationMs) {
  client ??= await connect({ ...address, tenantId: "quiet" });
  const pool = client.pool(POOL);
  const samplesMs = [];
  for (const endAt = nowMs() + durationMs; nowMs() < endAt; await sleep(5 + 10 * Math.random())) {
    const startedAt = nowMs();
    await pool.result(await pool.submit({ tenantId: "quiet", pipeline: "noop" }));
    samplesMs.push(nowMs() - startedAt);
  }
  return samplesMs;
}
