// A hostile tenant and its neighbour in a supervised pool, which shares the controllers and the broker with the run.
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { connect } from "leasehold";
import type { Pool } from "leasehold";
import { onTestFinished } from "vitest";
import { createSeededRandom } from "../support/seeded-random.ts";
import { CLI, startNode } from "../support/processes.ts";
import { readAllEvents } from "../support/rig.ts";

const POOL = "hostile";
const MODULE = fileURLToPath(new URL("./hostile-work.mjs", import.meta.url));
const PIPELINES = ["exit", "kill", "reject", "leak", "quick"];
const LARGE_INPUT = "x".repeat(400_000);
/** Half of the member timeout, which a crash would cost the neighbour if it were not reported. */
const NEIGHBOUR_DEADLINE_MS = 15_000;
const MIN_TIMED_EXECUTION_COUNT = 3;

function ignoreOverload(error: any) {
  if (error.code !== "unavailable" && error.code !== "queue_full") throw error;
}

export async function startHostileTenant(
  { connection, env }: { connection: { servers: string; token: string }; env: Record<string, string> },
  seed: number,
) {
  async function connectAs(tenantId: string | undefined): Promise<Pool> {
    const client = await connect({ ...connection, tenantId });
    onTestFinished(() => client.close());
    return client.pool(POOL);
  }
  const [operator, hostile, neighbour] = await Promise.all([
    connectAs(undefined),
    connectAs("hostile"),
    connectAs("neighbour"),
  ]);
  const supervisor = startNode([CLI, "run", MODULE, "--pool", POOL], { env });
  await supervisor.waitForLine(/"msg":"ready"/);

  const random = createSeededRandom(`${seed} hostile`);
  const createWork = () => ({ tenantId: "hostile", pipeline: random.pick(PIPELINES) });
  const runConcurrently = (count: number, call: (index: number) => Promise<unknown>) =>
    Promise.all(Array.from({ length: count }, (_, index) => call(index).catch(ignoreOverload)));
  const loads = [
    () => runConcurrently(300, () => hostile.submit(createWork())),
    () => runConcurrently(4, () => hostile.submit({ ...createWork(), input: LARGE_INPUT })),
    () =>
      runConcurrently(50, (index) => {
        const submit = { pipeline: random.pick(PIPELINES) };
        return hostile.ensureSchedule({ tenantId: "hostile", scheduleId: `s${index}`, everyMs: 1_000, submit });
      }),
    () => runConcurrently(4, (index) => hostile[index % 2 === 0 ? "queue" : "executions"]({ limit: 10_000 })),
  ];

  const problems: string[] = [];
  let isStopped = false;
  let haveFaultsEnded = false;
  onTestFinished(() => void (isStopped = true));

  async function runHostileClient() {
    for (const pipeline of PIPELINES)
      await hostile.submit({ tenantId: "hostile", pipeline, executionClass: 0 }).catch(ignoreOverload);
    for (let index = 0; !isStopped; index += 1) await Promise.all([loads[index % loads.length]!(), sleep(1_000)]);
  }

  /** Only work that is submitted after the faults have ended has a deadline. */
  async function runNeighbourClient() {
    for (let timedCount = 0; timedCount < MIN_TIMED_EXECUTION_COUNT && !isStopped; await sleep(200)) {
      const [isTimed, submittedAt] = [haveFaultsEnded, performance.now()];
      const ref = await neighbour.submit({ tenantId: "neighbour", pipeline: "quick" }).catch(ignoreOverload);
      if (!ref) continue;
      const { status, lateError } = await neighbour.result(ref);
      const latencyMs = Math.round(performance.now() - submittedAt);
      if (status !== "completed" || lateError !== null || (isTimed && latencyMs > NEIGHBOUR_DEADLINE_MS)) {
        problems.push(`the neighbour's execution ${ref.executionId} is ${status} after ${latencyMs} ms`);
      }
      if (isTimed) timedCount += 1;
    }
  }

  const clients = [runHostileClient(), runNeighbourClient()] as const;
  // Both are awaited in `finish`.
  for (const client of clients) client.catch(() => {});

  return {
    /** Call it after the faults have ended. Resolves with the violated guarantees. */
    async finish() {
      haveFaultsEnded = true;
      await clients[1];
      isStopped = true;
      await clients[0];
      const endings = await readAllEvents(operator, { types: ["LeaseReleased", "LeaseLost", "LeaseExpired"] });
      for (const { data } of endings.filter(({ data }) => data.tenantId === "neighbour")) {
        const isUnbilled = data.isWaived || data.outcome === "returned" || data.reason === "left";
        if (data.fault !== undefined || !(isUnbilled || data.outcome === "completed")) {
          problems.push(`the neighbour is charged for lease ${data.token}: ${data.outcome} (${data.reason})`);
        }
      }
      if (!endings.some(({ data }) => data.fault !== undefined)) problems.push("the hostile tenant has no fault");
      await supervisor.kill("SIGTERM");
      return problems;
    },
  };
}
