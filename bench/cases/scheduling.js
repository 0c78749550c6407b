// The cost of routing, and the shares of member time that real members give.
import { setTimeout as sleep } from "node:timers/promises";
import { startMember } from "../../dist/src/sdk/member-entry.js";
import { measureInterleaved, measureMs } from "../harness/figures.js";
import { runConcurrently } from "../harness/load.js";
import { withEnvironment } from "../harness/processes.js";
import { startLeasehold } from "../harness/servers.js";

const MEMBER_COUNT = 50;
const EXECUTION_COUNT = 50_000;
const BASELINE = "one pipeline";
/** With 1,000 pipelines, each member is a kind of its own, and two kinds take each pipeline. */
const FLEETS = {
  [BASELINE]: { pipelineCount: 1, declaredCount: 1, unroutedCount: 0 },
  "1,000 pipelines, 50 kinds of member": { pipelineCount: 1_000, declaredCount: 40, unroutedCount: 0 },
  "One pipeline, behind 10,000 tenants that no member serves": {
    pipelineCount: 1,
    declaredCount: 1,
    unroutedCount: 10_000,
  },
};

async function measureGrantRate(environment, { pipelineCount, declaredCount, unroutedCount }) {
  const { address, pool } = await startLeasehold(environment);
  const getPipeline = (index) => `pipeline-${index % pipelineCount}`;
  const finished = Promise.withResolvers();
  let startedCount = 0;
  const work = () => (++startedCount === EXECUTION_COUNT ? finished.resolve() : undefined);
  await pool.configure();
  await pool.pause();
  for (let index = 0; index < MEMBER_COUNT; index += 1) {
    const first = (index * pipelineCount) / MEMBER_COUNT;
    const pipelines = Array.from({ length: declaredCount }, (_, offset) => ({
      name: getPipeline(Math.floor(first) + offset),
    }));
    const member = await startMember({ ...address, pool: "bench", pipelines, work });
    environment.defer(() => member.close());
  }
  let count = 0;
  const submitAll = (total, createWork) =>
    runConcurrently({ count: total, window: 512 }, () => pool.submit(createWork(count++)));
  await submitAll(unroutedCount, (index) => ({ tenantId: `waiting-${index}`, pipeline: "undeclared" }));
  await submitAll(EXECUTION_COUNT, (index) => ({ tenantId: `tenant-${index % 47}`, pipeline: getPipeline(index) }));
  return { rate: (1_000 * EXECUTION_COUNT) / (await measureMs(() => Promise.all([pool.resume(), finished.promise]))) };
}

export async function routing(rounds) {
  const { [BASELINE]: baseline, ...others } = await measureInterleaved(rounds, Object.keys(FLEETS), (name) =>
    withEnvironment((environment) => measureGrantRate(environment, FLEETS[name])),
  );
  return Object.entries(others).map(([name, { rate }]) => ({
    name,
    unit: "grants/s",
    ours: rate,
    other: baseline.rate,
    otherName: BASELINE,
  }));
}

const JOB_MS = { long: 500, short: 10 };
const SHARE_MEASURE_MS = 10_000;
const POOLS = {
  "round robin": { config: {}, slots: 4 },
  "fair share": { config: { scheduling: "fair-share" }, slots: 4 },
  "fair share, 3 slots": { config: { scheduling: "fair-share" }, slots: 3 },
  "fair share, weight 3": { config: { scheduling: "fair-share", tenants: { long: { weight: 3 } } }, slots: 4 },
};

async function measureShare(environment, { config, slots }) {
  const { address, pool } = await startLeasehold(environment);
  await pool.configure(config);
  for (const [tenantId, jobMs] of Object.entries(JOB_MS)) {
    const count = (2 * slots * SHARE_MEASURE_MS) / jobMs;
    await runConcurrently({ count, window: 512 }, () => pool.submit({ tenantId, pipeline: "sleep" }));
  }
  const member = await startMember({
    ...address,
    pool: "bench",
    slots,
    work: ({ tenantId }) => sleep(JOB_MS[tenantId]),
  });
  await sleep(SHARE_MEASURE_MS);
  await member.drain("measured");
  const heldMs = Object.fromEntries((await pool.usage()).map((row) => [row.tenantId, row.heldMs]));
  return { percent: (100 * heldMs.long) / (heldMs.long + heldMs.short) };
}

export async function shares(rounds) {
  const figures = await measureInterleaved(rounds, Object.keys(POOLS), (name) =>
    withEnvironment((environment) => measureShare(environment, POOLS[name])),
  );
  return Object.entries(figures).map(([name, { percent }]) => ({
    name: `Member time of the tenant with 50 times longer jobs, ${name}`,
    unit: "%",
    ours: percent,
  }));
}
