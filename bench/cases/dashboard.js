// Every request of the dashboard, on a pool with 1,000,000 queued executions of 10,000 tenants, and on a small one.
import { setTimeout as sleep } from "node:timers/promises";
import { startMember } from "../../dist/src/sdk/member-entry.js";
import { startProducer } from "../harness/cycles.js";
import { measureInterleaved, measureMs, median } from "../harness/figures.js";
import { runConcurrently } from "../harness/load.js";
import { withEnvironment } from "../harness/processes.js";
import { startLeasehold } from "../harness/servers.js";
import { TOKEN } from "../harness/two-sizes.js";

const POOLS = { large: { count: 1_000_000, tenants: 10_000 }, small: { count: 1_000, tenants: 50 } };
const SAMPLES_PER_ROUND = 2;
/** Lets a job finish, so that each sample follows new events. */
const SAMPLE_GAP_MS = 25;
const [SLOTS, JOB_MS] = [16, 200];
const tenantId = "tenant-7";

/** Each tenant has a finished execution, a schedule and state. The members then keep the queue at its depth. */
async function fillPool(environment, { address, pool }, { count, tenants }) {
  await pool.configure();
  let isFilled = false;
  async function work(lease) {
    if (!isFilled) return lease.log("started");
    await pool.submit({ tenantId: lease.tenantId, pipeline: "sync" });
    await sleep(JOB_MS);
  }
  const member = await startMember({ ...address, pool: "bench", slots: SLOTS, closeGraceMs: JOB_MS * 5, work });
  environment.defer(() => member.close());
  await runConcurrently({ count: tenants, window: 512 }, async (index) => {
    const ref = { tenantId: `tenant-${index}` };
    await pool.ensureSchedule({ ...ref, scheduleId: "daily", everyMs: 86_400_000, submit: { pipeline: "sync" } });
    await pool.setState({ ...ref, instance: "shop", name: "cursor", value: "1" });
    await pool.result(await pool.submit({ ...ref, executionId: `0-${index}`, pipeline: "sync" }));
  });
  await pool.pause();
  const producer = await startProducer(environment, "leasehold", address);
  await producer.call("submit", { count, tenants, window: 512 });
  isFilled = true;
  await pool.resume();
}

/** The path and the fields of each request, by name. */
async function listRequests(pool) {
  const [{ position }, finished, [queued]] = [
    await pool.info(),
    await pool.execution({ tenantId, executionId: "0-7" }),
    (await pool.executions({ tenantId, status: "queued", limit: 5 })).entries.reverse(),
  ];
  const ref = { tenantId, executionId: queued.executionId };
  const readOperation = (name, fields) => [`v1/pools/bench/${name}`, fields];
  const readRoute = (name, fields) => [`dashboard/pools/bench/${name}`, fields];
  const readViews = (views, fields) => readRoute("snapshot", { views: ["info", ...views].join(), ...fields });
  const readHistory = ({ executionId, submittedAtUtc: since, finishedAtUtc: until }) =>
    readRoute("story", { tenantId, executionId, since, ...(until && { until }), at: position });
  const readTenants = (fields) => readOperation("tenantSummaries", { limit: 25, ...fields });
  return {
    "Every section: pools": ["v1/pools"],
    "Every section: status": readViews([]),
    "Overview: ring": readViews(["rotation", "queue"], { limit: 5 }),
    "Overview: timeline": readViews(["timeline", "members"], { limit: 128 }),
    "Overview: usage": readViews(["usage"]),
    "Work: queue": readViews(["queue"]),
    "Work: one tenant's queue": readViews(["queue", "queueCount"], { tenantId }),
    "Work: newest": readViews(["executions"], { order: "newest" }),
    "Work: completed": readViews(["executions"], { status: "completed" }),
    "Work: count of completed": readViews(["executionCount"], { status: "completed" }),
    "Work: a pipeline without a match": readViews(["executions"], { pipeline: "other" }),
    "Members: members": readViews(["members"]),
    "Members: containers": readViews(["containers"]),
    "Execution: summary": readViews(["execution"], { storyTenantId: tenantId, storyExecutionId: ref.executionId }),
    "Execution: input": readOperation("input", ref),
    "Execution: log": readOperation("logs", { tenantId, executionId: finished.executionId }),
    "Execution: children": readViews(["executions"], { tenantId, parentExecutionId: ref.executionId }),
    "Execution: history, finished": readHistory(finished),
    "Execution: history, queued": readHistory(queued),
    "Find: execution id": readRoute("search", { executionId: ref.executionId }),
    "Go to a time": readRoute("position", { time: Date.parse(finished.submittedAtUtc) }),
    "Activity: hour": readOperation("activity", { range: "hour" }),
    "Activity: day": readOperation("activity", { range: "day" }),
    "Tenants: defaults": readOperation("pool"),
    "Tenants: by backlog": readTenants({ order: "backlog" }),
    "Tenants: by member time": readTenants({ order: "memberTime" }),
    "Tenants: search": readTenants({ search: "t-7" }),
    Schedules: readOperation("schedules", { limit: 25 }),
    "State: instances": readOperation("instances", { limit: 25 }),
    "State: paused instances": readOperation("pausedInstances", { limit: 25 }),
    "State: values": readOperation("state", { tenantId, instance: "shop", limit: 25 }),
    "System: storage": readOperation("storage"),
    "System: projection lag": readViews(["lag"]),
    "System: controllers, which waits 1.5 s for replies": ["v1/controllers"],
    "Overview: the past, by a replay of a tenth of the history": readViews(["rotation", "queue"], {
      limit: 5,
      at: Math.floor(position / 10),
    }),
  };
}

async function measureRequests(environment, size, sampleCount) {
  const rig = await startLeasehold(environment, { env: { LEASEHOLD_HTTP_TOKEN: TOKEN }, args: ["--port", "0"] });
  const { controller, pool } = rig;
  await fillPool(environment, rig, size);
  async function sendRequest([path, fields]) {
    const url = `${controller.httpUrl}/${path}?${new URLSearchParams(fields)}`;
    const response = await fetch(url, { headers: { authorization: `Bearer ${TOKEN}` } });
    const body = await response.text();
    if (!response.ok) throw new Error(`${url}: ${body}`);
  }
  const requests = await listRequests(pool);
  // Starts the process that reads the ledger.
  await sendRequest(requests["Go to a time"]);
  const figures = {};
  for (const [name, request] of Object.entries(requests)) {
    await controller.call("takeLongestStallMs");
    const samples = [];
    // A request that takes a second needs no further sample.
    while (samples.length < sampleCount && samples.every((ms) => ms < 1_000)) {
      await sleep(SAMPLE_GAP_MS);
      samples.push(await measureMs(() => sendRequest(request)));
    }
    figures[name] = median(samples);
    figures[`${name}: first`] = samples[0];
    figures[`${name}: stall`] = await controller.call("takeLongestStallMs");
  }
  return figures;
}

/** Filling the large pool takes most of the time, so further rounds only add samples. */
export async function dashboard(rounds) {
  const { large, small } = await measureInterleaved(1, Object.keys(POOLS), (name) =>
    withEnvironment((environment) => measureRequests(environment, POOLS[name], 1 + rounds * SAMPLES_PER_ROUND)),
  );
  const createRow = (name, figure) => ({
    name,
    unit: "ms",
    ours: large[figure],
    other: small[figure],
    otherName: "a small pool",
  });
  return Object.keys(large)
    .filter((name) => !/: (first|stall)$/.test(name))
    .flatMap((name) => [
      { ...createRow(name, name), stallMs: large[`${name}: stall`] },
      // The controller caches these results.
      ...(/usage|by backlog/.test(name) ? [createRow(`${name}, first request`, `${name}: first`)] : []),
    ]);
}
