// One hostile tenant calls each operation that a tenant may, at the largest legal size. Another tenant's submit-to-result
// time is compared with what it was on the same pool just before.
import { operations } from "../../dist/src/protocol/operations.js";
import { measureInterleaved, median, percentile } from "../harness/figures.js";
import { withEnvironment } from "../harness/processes.js";
import { startLeasehold } from "../harness/servers.js";
import { LOADS } from "../systems/neighbours.js";

const WARM_UP_MS = 1_500;
const SAMPLE_MS = 3_000;

async function measureLoad(environment, name) {
  const { address, pool, controller } = await startLeasehold(environment);
  await pool.configure({ tenants: { hostile: { poolKeys: ["idle"] } } });
  const [members, quiet, hostile] = ["members", "quiet", "hostile"].map((role) =>
    environment.startActor("systems/neighbours.js", role),
  );
  await members.call("callSystem", "startMembers", address);
  await quiet.call("callSystem", "sampleLatencies", address, WARM_UP_MS);
  const quietMs = await quiet.call("callSystem", "sampleLatencies", address, WARM_UP_MS);
  await hostile.call("callSystem", "startLoad", address, name);
  await controller.call("takeLongestStallMs");
  const loadedMs = await quiet.call("callSystem", "sampleLatencies", address, SAMPLE_MS);
  const stallMs = await controller.call("takeLongestStallMs");
  const replyCount = (await hostile.call("callSystem", "stopLoad")) ?? NaN;
  if (replyCount === 0) throw new Error(`the load "${name}" got no answer`);
  return { quietMs: median(quietMs), p50Ms: median(loadedMs), p99Ms: percentile(loadedMs, 0.99), stallMs, replyCount };
}

export async function neighbours(rounds) {
  const covered = new Set(Object.values(LOADS).map(({ op }) => op));
  const missing = Object.keys(operations).filter((op) => operations[op].callers.includes("tenant") && !covered.has(op));
  if (missing.length > 0) throw new Error(`bench/systems/neighbours.js has no load for ${missing.join(", ")}`);
  const names = Object.keys(LOADS).filter((name) => new RegExp(process.env.BENCH_ONLY ?? "").test(name));
  const figures = await measureInterleaved(rounds, names, (name) =>
    withEnvironment((environment) => measureLoad(environment, name)),
  );
  return Object.entries(figures).map(([name, { quietMs, p50Ms, stallMs }]) => ({
    name,
    unit: "ms",
    ours: p50Ms,
    other: quietMs,
    otherName: "quiet",
    atMost: 10,
    aim: 2,
    stallMs,
  }));
}
