import { expect, onTestFinished, test } from "vitest";
import { connect } from "leasehold";
import { startMember, startWorker } from "leasehold/member";
import { startServer } from "../../../src/server/main.ts";
import { createMetrics } from "../../../src/server/metrics/metrics.ts";
import { startTestBroker } from "../../support/broker.ts";
import { parseMetrics } from "../../support/metrics.ts";
import { waitForAbort, readAllEvents, testLog } from "../../support/rig.ts";
import { createTempDir } from "../../support/temp-dir.ts";

async function setUpMetrics() {
  const { connection } = await startTestBroker();
  const dataDir = createTempDir();
  const client = await connect(connection);
  onTestFinished(() => client.close());
  async function startController() {
    const server = await startServer({ connection, dataDir, log: testLog });
    onTestFinished(() => server.close());
    const registry = createMetrics(server.controller);
    const scrapeMetrics = async () => parseMetrics(await registry.metrics());
    return { ...server, registry, scrapeMetrics };
  }
  return { connection, client, startController };
}

test("the counters agree with the ledger, and no series has a tenant or member label", async () => {
  const { connection, client, startController } = await setUpMetrics();
  const { scrapeMetrics, registry } = await startController();
  const pool = client.pool("etl");
  await pool.configure({ tenants: { full: { maxQueued: 0 } } });
  const initialSeries = Object.keys(await scrapeMetrics());
  const member = await startMember({
    ...connection,
    pool: "etl",
    slots: 3,
    async work({ input }) {
      await new Promise((resolve) => setTimeout(resolve, 2));
      if (input === 0) throw new Error("no");
    },
  });
  onTestFinished(() => member.close());
  const worker = await startWorker({ ...connection, pool: "etl", run: ({ signal }) => waitForAbort(signal) });
  onTestFinished(() => worker.close());
  await pool.ensureContainer({ tenantId: "acme", containerId: "poller" });
  const refs = await Promise.all(
    Array.from({ length: 40 }, (_, index) =>
      pool.submit({ tenantId: `tenant-${index}`, pipeline: `p${index}`, input: index % 4 }),
    ),
  );
  await Promise.all(refs.map((ref) => pool.result(ref)));
  expect(Object.keys(await scrapeMetrics())).toEqual(initialSeries);

  await expect(pool.submit({ tenantId: "full", pipeline: "p" })).rejects.toMatchObject({ code: "queue_full" });
  await expect(pool.submit({ tenantId: "", pipeline: "p" })).rejects.toMatchObject({ code: "invalid_request" });
  for (const name of ["typo-1", "typo-2"]) await expect(client.pool(name).info()).rejects.toThrow();

  const events = await readAllEvents(pool);
  const releases = await readAllEvents(pool, { types: ["LeaseReleased"] });
  const sumSeconds = (field) => releases.reduce((sum, { data }) => sum + data[field], 0) / 1000;
  const samples = await scrapeMetrics();
  expect(sumSeconds("workMs")).toBeGreaterThan(0);
  expect(samples).toMatchObject({
    'submitted_total{pool="etl"}': 40,
    'grants_total{pool="etl"}': 40,
    'releases_total{pool="etl",outcome="completed"}': 30,
    'releases_total{pool="etl",outcome="failed"}': 10,
    'releases_total{pool="etl",outcome="lost"}': 0,
    'waited_seconds_total{pool="etl"}': sumSeconds("waitedMs"),
    'held_seconds_total{pool="etl"}': sumSeconds("heldMs"),
    'work_seconds_total{pool="etl"}': sumSeconds("workMs"),
    'container_assignments_total{pool="etl"}': 1,
    // The pool's creation and the election are appended before the loop starts.
    'events_total{pool="etl"}': events.length - 2,
    'refusals_total{pool="etl",code="queue_full"}': 1,
    'refusals_total{pool="etl",code="invalid_request"}': 1,
    'refusals_total{pool="",code="pool_not_found"}': 2,
    'members{pool="etl",status="idle"}': 3,
    'workers{pool="etl",status="leased"}': 1,
    'containers{pool="etl",status="assigned"}': 1,
  });
  const buckets = Object.entries(samples).flatMap(([series, count]) => (series.includes("_bucket{") ? [count] : []));
  expect(buckets).toEqual(buckets.toSorted((a, b) => a - b));
  expect(samples['commit_duration_seconds_bucket{pool="etl",le="+Inf"}']).toBeGreaterThan(3);
  expect(samples['commit_duration_seconds_count{pool="etl"}']).toBe(buckets.at(-1));
  expect(samples['commit_duration_seconds_sum{pool="etl"}']).toBeGreaterThan(0);
  expect(await registry.metrics()).not.toMatch(/typo|tenant-|member-/);
  expect(await registry.metrics()).toMatch(/^process_resident_memory_bytes \d+$/m);
});

test("the gauges distinguish runnable executions from blocked ones", async () => {
  const { connection, client, startController } = await setUpMetrics();
  const { scrapeMetrics } = await startController();
  const pool = client.pool("etl");
  await pool.configure({ tenants: { capped: { maxConcurrent: 2 } } });
  await pool.pause({ tenantId: "paused" });
  const submit = (tenantId, options = {}) => pool.submit({ tenantId, pipeline: "p", ...options });
  await submit("paused");
  expect(await scrapeMetrics()).toMatchObject({
    'oldest_wait_seconds{pool="etl"}': 0,
    'runnable_executions{pool="etl"}': 0,
  });

  await submit("acme", { instance: "shop" });
  await expect.poll(async () => (await scrapeMetrics())['oldest_wait_seconds{pool="etl"}']).toBeGreaterThan(0.2);
  // A newer execution is now ahead of it, and must not reset `oldest_wait_seconds`.
  await submit("acme", { executionClass: 0 });
  expect((await scrapeMetrics())['oldest_wait_seconds{pool="etl"}']).toBeGreaterThan(0.2);

  await Promise.all([submit("acme", { instance: "shop" }), submit("acme", { delayMs: 3_600_000 })]);
  await Promise.all([1, 2, 3, 4, 5].map(() => submit("capped")));
  await Promise.all([submit("acme", { poolKey: "k" }), submit("acme", { poolKey: "k" })]);
  const work = ({ signal }) => waitForAbort(signal);
  const member = await startMember({ ...connection, pool: "etl", poolKey: "k", work });
  onTestFinished(() => member.close());
  expect(await scrapeMetrics()).toMatchObject({
    'executions{pool="etl",status="queued"}': 9,
    'executions{pool="etl",status="held"}': 1,
    'executions{pool="etl",status="scheduled"}': 1,
    'executions{pool="etl",status="leased"}': 1,
    'runnable_executions{pool="etl"}': 4,
    'runnable_executions{pool="etl",pool_key="k"}': 1,
    'busy_members{pool="etl"}': 0,
    'busy_members{pool="etl",pool_key="k"}': 1,
    'members{pool="etl",status="leased"}': 1,
  });

  await pool.drain(member.memberId);
  await pool.pause();
  expect(await scrapeMetrics()).toMatchObject({
    'members{pool="etl",status="draining"}': 1,
    'members{pool="etl",status="leased"}': 0,
    'pool_paused{pool="etl"}': 1,
    'busy_members{pool="etl",pool_key="k"}': 1,
    'unroutable_executions{pool="etl"}': 0,
    'runnable_executions{pool="etl",pool_key="k"}': 0,
    'runnable_executions{pool="etl"}': 0,
    'oldest_wait_seconds{pool="etl"}': 0,
  });
});

test("a key whose only member is draining keeps both series that the KEDA query adds", async () => {
  const { connection, client, startController } = await setUpMetrics();
  const { scrapeMetrics } = await startController();
  const work = ({ signal }) => waitForAbort(signal);
  const member = await startMember({ ...connection, pool: "etl", poolKey: "k", work });
  onTestFinished(() => member.close());
  const pool = client.pool("etl");
  await pool.submit({ tenantId: "acme", pipeline: "p", poolKey: "k" });
  await pool.drain(member.memberId);
  expect(await scrapeMetrics()).toMatchObject({
    'busy_members{pool="etl",pool_key="k"}': 1,
    'runnable_executions{pool="etl",pool_key="k"}': 0,
  });
});

test("unroutable work has its own gauges, and each pool key its own series", async () => {
  const { connection, client, startController } = await setUpMetrics();
  const { scrapeMetrics } = await startController();
  const pool = client.pool("etl");
  for (const poolKey of [undefined, "__proto__"]) {
    const member = await startMember({ ...connection, pool: "etl", poolKey, pipelines: [{ name: "sync" }], work() {} });
    onTestFinished(() => member.close());
  }
  await pool.pause({ tenantId: "paused" });
  for (const tenantId of ["acme", "acme", "paused"]) await pool.submit({ tenantId, pipeline: "report" });
  await pool.submit({ tenantId: "acme", pipeline: "sync", poolKey: "unserved" });
  const unservedWait = 'oldest_wait_seconds{pool="etl",pool_key="unserved"}';
  await expect.poll(async () => (await scrapeMetrics())[unservedWait]).toBeGreaterThan(0);

  const samples = await scrapeMetrics();
  expect(samples['oldest_unroutable_wait_seconds{pool="etl"}']).toBeGreaterThan(0);
  expect(samples).toMatchObject({
    'runnable_executions{pool="etl"}': 0,
    'oldest_wait_seconds{pool="etl"}': 0,
    'unroutable_executions{pool="etl"}': 2,
    'runnable_executions{pool="etl",pool_key="__proto__"}': 0,
    'unroutable_executions{pool="etl",pool_key="__proto__"}': 0,
    'runnable_executions{pool="etl",pool_key="unserved"}': 1,
    'unroutable_executions{pool="etl",pool_key="unserved"}': 1,
  });
});

test("a pool's gauges move to its new leader", async () => {
  const { client, startController } = await setUpMetrics();
  const first = await startController();
  for (const name of ["a", "b"]) {
    await client.pool(name).configure();
    await client.pool(name).submit({ tenantId: "acme", pipeline: "p" });
  }
  const second = await startController();
  await expect.poll(() => [...second.controller.getRoles().values()]).toContain("leader");
  const [movedPool] = [...second.controller.getRoles()].find(([, role]) => role === "leader")!;
  const keptPool = movedPool === "a" ? "b" : "a";
  const formatQueuedSeries = (pool) => `executions{pool="${pool}",status="queued"}`;

  await expect.poll(first.scrapeMetrics).toMatchObject({
    [formatQueuedSeries(keptPool)]: 1,
    [`pool_role{pool="${movedPool}",role="standby"}`]: 1,
    [`submitted_total{pool="${movedPool}"}`]: 1,
    [`projection_lag_events{pool="${movedPool}",store="memory"}`]: 0,
    [`projection_lag_events{pool="${keptPool}",store="disk"}`]: 0,
  });
  expect(await first.scrapeMetrics()).not.toHaveProperty([formatQueuedSeries(movedPool)]);
  expect(await first.scrapeMetrics()).not.toHaveProperty([`pool_role{pool="${movedPool}",role="leader"}`]);
  // A standby checkpoints rarely, so the events that it has read since it started are only in memory.
  await client.pool(keptPool).submit({ tenantId: "acme", pipeline: "p" });
  await expect
    .poll(async () => (await second.scrapeMetrics())[`projection_lag_events{pool="${keptPool}",store="disk"}`])
    .toBeGreaterThan(0);
  expect(await second.scrapeMetrics()).toMatchObject({
    [formatQueuedSeries(movedPool)]: 1,
    [`submitted_total{pool="${movedPool}"}`]: 0,
  });
  expect(await second.scrapeMetrics()).not.toHaveProperty([formatQueuedSeries(keptPool)]);
});
