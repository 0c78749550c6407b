// The error of start estimates with real members, and what they add to a read.
import { setTimeout as sleep } from "node:timers/promises";
import { startMember } from "../../dist/src/sdk/member-entry.js";
import { waitUntil } from "../harness/cycles.js";
import { measureInterleaved, measureMedianMs, median } from "../harness/figures.js";
import { runConcurrently } from "../harness/load.js";
import { withEnvironment } from "../harness/processes.js";
import { startLeasehold } from "../harness/servers.js";
import { TOKEN } from "../harness/two-sizes.js";

const WARM_UP_MS = 8_000;
const READ_COUNT = 40;
const READ_GAP_MS = 400;
const MODES = ["round-robin", "fair-share"];
const repeat = (length, create) => Array.from({ length }, (_, index) => create(index));
const drawExponential = (mean) => -mean * Math.log(1 - Math.random());
const declare = (slots, ...names) => ({ slots, pipelines: names.map((name) => ({ name })) });

/**
 * A tenant keeps `depth` executions unfinished, or submits at random with a mean gap of `gapMs`. By default there are four
 * slots, and durations are uniform from half to one and a half times `jobMs`.
 */
const LOADS = {
  "equal tenants": { tenants: repeat(4, () => ({ jobMs: 100, depth: 15 })) },
  "jobs of 50 to 1": {
    tenants: repeat(4, (index) => (index % 2 ? { jobMs: 10, depth: 30 } : { jobMs: 500, depth: 10 })),
  },
  "weights 1, 2 and 5": { tenants: [1, 2, 5].map((weight) => ({ jobMs: 100, depth: 20, settings: { weight } })) },
  "shallow queues that refill": { tenants: repeat(7, (index) => ({ jobMs: 100, depth: index === 0 ? 30 : 2 })) },
  "random arrivals": { tenants: [{ jobMs: 100, depth: 30 }, ...repeat(5, () => ({ jobMs: 100, gapMs: 250 }))] },
  "a cap and a rate limit": {
    tenants: [{ maxConcurrent: 1 }, { rateLimit: { max: 5, perMs: 1_000 } }, {}].map((settings) => ({
      jobMs: 100,
      depth: 15,
      settings,
    })),
  },
  "two kinds of member": {
    members: [declare(4, "a"), declare(2, "a", "b")],
    tenants: ["a", "b", "a"].map((pipeline) => ({ jobMs: 150, depth: 15, pipeline })),
  },
  "batches of 8": { members: [{ slots: 3, maxBatchSize: 8 }], tenants: repeat(4, () => ({ jobMs: 50, depth: 50 })) },
  "exponential durations": { drawMs: drawExponential, tenants: repeat(4, () => ({ jobMs: 100, depth: 25 })) },
};

async function measureErrorPercent(environment, { address, client }, poolName, scheduling, load) {
  const { tenants, members = [{ slots: 4 }], drawMs = (jobMs) => jobMs * (0.5 + Math.random()) } = load;
  const pool = client.pool(poolName);
  await pool.configure({
    scheduling,
    tenants: Object.fromEntries(tenants.map(({ settings = {} }, index) => [index, settings])),
  });
  let isSubmitting = true;
  const submit = (index) => pool.submit({ tenantId: String(index), pipeline: tenants[index].pipeline ?? "a" });
  const startTimes = new Map();
  const work = ({ executionId, tenantId }) => {
    startTimes.set(executionId, Date.now());
    return sleep(drawMs(tenants[tenantId].jobMs));
  };
  for (const options of members) {
    const member = await startMember({ ...address, ...options, pool: poolName, work });
    environment.defer(() => member.close());
  }
  const submitting = tenants.flatMap(({ depth = 1, gapMs }, index) =>
    repeat(depth, async () => {
      while (isSubmitting) {
        const ref = await submit(index);
        await (gapMs === undefined ? pool.result(ref) : sleep(drawExponential(gapMs)));
      }
    }),
  );

  await sleep(WARM_UP_MS);
  const estimates = [];
  for (let count = 0; count < READ_COUNT; count += 1) {
    const readAt = Date.now();
    for (const entry of (await pool.queue({ explain: true, limit: 1_000 })).entries)
      if (entry.positionInTenant > 0) estimates.push({ ...entry, readAt });
    await sleep(READ_GAP_MS);
  }
  await waitUntil(() => estimates.every(({ executionId }) => startTimes.has(executionId)));
  isSubmitting = false;
  await Promise.all(submitting);
  const errors = estimates.map(({ executionId, estimatedStartAtUtc, readAt }) => {
    const startAt = startTimes.get(executionId);
    if (estimatedStartAtUtc === null) return Infinity;
    return Math.abs(Date.parse(estimatedStartAtUtc) - startAt) / Math.max(1, startAt - readAt);
  });
  return 100 * median(errors);
}

/** The members only sleep, so all loads run at once, each in a pool of its own. */
export async function estimateError(rounds) {
  const cases = Object.entries(LOADS).flatMap(([name, load]) => MODES.map((mode) => [`${name}, ${mode}`, mode, load]));
  const { errors } = await measureInterleaved(rounds, ["errors"], () =>
    withEnvironment(async (environment) => {
      const rig = await startLeasehold(environment);
      const measure = async ([name, mode, load], index) => [
        name,
        await measureErrorPercent(environment, rig, `p${index}`, mode, load),
      ];
      return Object.fromEntries(await Promise.all(cases.map(measure)));
    }),
  );
  return Object.entries(errors).map(([name, ours]) => ({ name: `Median error: ${name}`, unit: "%", ours, atMost: 25 }));
}

const QUEUED_PER_TENANT = 100;

async function measureReads(environment, tenantCount) {
  const { address, controller, pool, runCli } = await startLeasehold(environment, {
    env: { LEASEHOLD_HTTP_TOKEN: TOKEN },
  });
  await pool.configure();
  const work = ({ input, signal }) => sleep(input ? 3_600_000 : 0, undefined, { signal });
  const member = await startMember({ ...address, pool: "bench", slots: 64, closeGraceMs: 100, work });
  environment.defer(() => member.close());
  const submit = (index, input) => pool.submit({ tenantId: `tenant-${index % tenantCount}`, pipeline: "sync", input });
  await runConcurrently({ count: tenantCount, window: 512 }, async (index) => pool.result(await submit(index)));
  await runConcurrently({ count: tenantCount * QUEUED_PER_TENANT, window: 1_024 }, (index) => submit(index, 1));
  const ref = await submit(0, 1);

  const readPage = async (explain) => {
    for (let count = 0, after; count < 10_000;) {
      const page = await pool.queue({ explain, limit: 10_000 - count, after });
      [count, after] = [count + page.entries.length, page.next];
    }
  };
  const readHttp = async () => {
    const url = `${controller.httpUrl}/v1/pools/bench/execution?tenantId=${ref.tenantId}&executionId=${ref.executionId}`;
    const response = await fetch(url, { headers: { authorization: `Bearer ${TOKEN}` } });
    if (!(await response.json()).estimatedStartAtUtc) throw new Error(`${url} returned no estimate`);
  };
  await controller.call("takeLongestStallMs");
  return {
    "`execution()`, which builds the model": await measureMedianMs(1, () => pool.execution(ref)),
    "`execution()`, polled": await measureMedianMs(5_000, () => pool.execution(ref)),
    "Longest stall while it is polled": await controller.call("takeLongestStallMs"),
    "`execution` over HTTP": await measureMedianMs(100, readHttp),
    "10,000 entries of `queue`": await measureMedianMs(3, () => readPage(false)),
    "10,000 entries of `queue` with `explain`": await measureMedianMs(3, () => readPage(true)),
    "`leasehold queue`": await measureMedianMs(1, () => runCli("queue")),
  };
}

export async function estimateCost(rounds) {
  const { 1_000: small, 10_000: large } = await measureInterleaved(rounds, [1_000, 10_000], (tenantCount) =>
    withEnvironment((environment) => measureReads(environment, tenantCount)),
  );
  return Object.keys(large).map((name) => ({
    name: `${name}, 1,000,000 queued by 10,000 tenants`,
    unit: "ms",
    ours: large[name],
    other: small[name],
    otherName: "a tenth",
  }));
}
