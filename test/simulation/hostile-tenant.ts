// A phase without machine faults, in which one tenant overloads and crashes the pool while another's latency is
// checked.
import type { Pool } from "../../src/sdk/client/pool.ts";
import { hasCode } from "../../src/protocol/errors.ts";
import type { Deployment } from "./deployment.ts";
import { HOSTILE_PIPELINES } from "./tenant-code.ts";

const HOSTILE_ID = "hostile";
const NEIGHBOUR_ID = "neighbour";
const DURATION_MS = 15_000;
const NEIGHBOUR_INTERVAL_MS = 400;
/** From a submit to its result. The first crashes have no backoff, and each costs a restart of up to 1 s. */
const NEIGHBOUR_DEADLINE_MS = 10_000;
const SMALL_HEAP_BYTES = 2 ** 26;
const SCHEDULE_COUNT = 40;
const LARGE_INPUT = "x".repeat(200_000);

/** Waits for every call, and then throws the first error. */
async function runConcurrently(count: number, createCall: (index: number) => Promise<unknown>): Promise<void> {
  const calls = Array.from({ length: count }, (_, index) => createCall(index));
  await Promise.allSettled(calls);
  await Promise.all(calls);
}

/** Each runs every 1.5 s. `pipeline` is a random one of the seed's hostile pipelines. */
export const HOSTILE_LOADS: Record<string, (pool: Pool, pickPipeline: () => string) => Promise<unknown>> = {
  "a flood of submits": (pool, pickPipeline) =>
    runConcurrently(100, () => pool.submit({ tenantId: HOSTILE_ID, pipeline: pickPipeline() })),
  "large inputs": (pool, pickPipeline) =>
    runConcurrently(4, () => pool.submit({ tenantId: HOSTILE_ID, pipeline: pickPipeline(), input: LARGE_INPUT })),
  "many schedules": (pool, pickPipeline) =>
    runConcurrently(SCHEDULE_COUNT, (index) => {
      const timing = index === 0 ? { everyMs: 100, overlap: true } : { everyMs: 1_000 };
      const submit = { pipeline: pickPipeline() };
      return pool.ensureSchedule({ tenantId: HOSTILE_ID, scheduleId: `s${index}`, ...timing, submit });
    }),
  "large reads": (pool) =>
    runConcurrently(2, (index) => pool[index === 0 ? "queue" : "executions"]({ tenantId: HOSTILE_ID, limit: 10_000 })),
};

async function runHostileClient(
  { simulator, heapBytes }: Deployment,
  { pool, machine }: ReturnType<Deployment["createClient"]>,
): Promise<void> {
  const { random } = simulator;
  // Requeued work reaches the memory limit only in a small heap, and only if no crash backoff slows the tenant first.
  const pipelines = random.nextBoolean(heapBytes < SMALL_HEAP_BYTES ? 0.7 : 0.1)
    ? ["always-later"]
    : [random.pick(HOSTILE_PIPELINES), ...random.pickSubset([...HOSTILE_PIPELINES, "quick"], 0.4)];
  const pickPipeline = (): string => random.pick(pipelines);
  const loadNames = random.pickSubset(Object.keys(HOSTILE_LOADS), 0.6);
  for (const name of [...loadNames, ...pipelines]) simulator.count(`hostile: ${name}`);
  const runLoad = (name: string): Promise<unknown> =>
    HOSTILE_LOADS[name]!(pool, pickPipeline).catch((error: unknown) => {
      if (!hasCode(error, "queue_full", "unavailable")) throw error;
      simulator.count(`hostile: rejected with ${error.code}`);
    });
  await runLoad("a flood of submits");
  for (const endAt = simulator.now + DURATION_MS; simulator.now < endAt;) {
    const loads = loadNames.map(runLoad);
    await Promise.all([...loads, machine.sleep(1_500)]);
  }
}

async function runNeighbourClient(
  { simulator }: Deployment,
  { pool, machine }: ReturnType<Deployment["createClient"]>,
): Promise<void> {
  const executionCount = Math.floor(DURATION_MS / NEIGHBOUR_INTERVAL_MS);
  await runConcurrently(executionCount, async (index) => {
    await machine.sleep(index * NEIGHBOUR_INTERVAL_MS);
    const submittedAt = simulator.now;
    const { status, executionId } = await pool.result(await pool.submit({ tenantId: NEIGHBOUR_ID, pipeline: "quick" }));
    const latencyMs = Math.round(simulator.now - submittedAt);
    if (status === "completed" && latencyMs <= NEIGHBOUR_DEADLINE_MS) return;
    simulator.fail(
      "contained",
      `execution ${executionId} of the hostile tenant's neighbour is ${status} after ${latencyMs} ms`,
    );
  });
}

/** The neighbour is billed only for completed leases. A draining member returns a grant without running it. */
function checkNeighbourCharges({ simulator, store }: Deployment): void {
  for (const { grant, ending } of store.history.leases.values()) {
    if (grant.tenantId !== NEIGHBOUR_ID || ending === undefined) continue;
    const { outcome, reason, isWaived, heldMs } = ending.data;
    if (outcome === "completed" || (isWaived && heldMs === 0)) continue;
    if (reason === "draining" || reason === "left") continue;
    simulator.fail(
      "isolated",
      `lease ${grant.token} of the hostile tenant's neighbour is charged as ${outcome} (${reason})`,
    );
  }
}

export async function runHostileTenant(deployment: Deployment, operator: Pool): Promise<void> {
  const { simulator, store } = deployment;
  simulator.trace?.("HOSTILE", "a hostile tenant starts");
  const [hostile, neighbour] = [HOSTILE_ID, NEIGHBOUR_ID].map((tenantId) =>
    deployment.createClient(tenantId, { tenantId, requestTimeoutMs: 30_000 }),
  );
  await simulator.run(
    Promise.all([runHostileClient(deployment, hostile!), runNeighbourClient(deployment, neighbour!)]),
  );
  checkNeighbourCharges(deployment);

  const target = { tenantId: HOSTILE_ID };
  await simulator.run(operator.pause(target));
  await simulator.run(
    runConcurrently(SCHEDULE_COUNT, (index) => operator.removeSchedule({ ...target, scheduleId: `s${index}` })),
  );
  const { counts } = store.history.state.executions;
  await simulator.runUntil(() => counts.leased === 0, 60_000);
  await simulator.run(operator.cancelMany(target));
  await simulator.run(operator.resume(target));
}
