// Runs one seed: load and faults, then recovery, then the final checks.
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { isDeepStrictEqual } from "node:util";
// `verifyPool` imports it on demand. Loading it then would take real time, during which simulated timeouts expire.
import "../../src/audit/recompute-snapshots.ts";
import { verifyPool } from "../../src/audit/verify-pool.ts";
import { POOL, StoreLink } from "./environment/store.ts";
import { Machine } from "./environment/simulator.ts";
import { readPoolState, findRecoveryProblem } from "./checks/recovery.ts";
import { checkPoolDeletion } from "./pool-deletion.ts";
import { FaultInjector } from "./faults.ts";
import { Fleet } from "./fleet.ts";
import { runHostileTenant } from "./hostile-tenant.ts";
import { Deployment } from "./deployment.ts";
import { Workload } from "./workload.ts";

/**
 * A ledger that was replaced by an empty one has the default member timeout of 30 s, and a container's backoff can be
 * as long.
 */
const RECOVERY_MS = 120_000;
/** What a controller reserves before it has a memory budget for its tenants. */
const BASELINE_HEAP_BYTES = 32 * 2 ** 20;
const HOSTILE_PROBABILITY = 0.1;
const DELETION_PROBABILITY = 0.15;

export interface Report {
  readonly seed: number;
  /** The violated guarantee and its details. */
  readonly problem: string | undefined;
  /** A hash of every message of the run and its send time. */
  readonly digest: string;
  readonly steps: number;
  readonly simulatedMs: number;
  readonly counters: ReadonlyMap<string, number>;
}

/** Runs must not overlap in one process, because a step ends only when the microtask queue is empty. */
export async function simulate(seed: number, print?: (line: string) => void): Promise<Report> {
  const deployment = new Deployment(seed, print);
  const { simulator, network, store } = deployment;
  const onRejection = (error: unknown): void =>
    simulator.reportUnexpectedError("a promise without a rejection handler", error);
  const checkpointDirectory = simulator.random.nextBoolean(0.15)
    ? mkdtempSync(join(tmpdir(), "leasehold-sim-"))
    : undefined;
  network.maxLatencyMs = simulator.random.pick([1, 5, 30]);
  store.maxLatencyMs = simulator.random.pick([1, 5, 30]);
  deployment.requestTimeoutMs = simulator.random.pick([1_500, 4_000, 30_000]);
  if (simulator.random.nextBoolean(0.5))
    deployment.heapBytes = BASELINE_HEAP_BYTES + simulator.random.pick([40_000, 150_000]);
  deployment.snapshotIntervalEvents = simulator.random.pickOptional(0.5, 30);
  let problem: string | undefined;
  process.on("unhandledRejection", onRejection);
  try {
    const fleet = new Fleet(deployment, checkpointDirectory);
    const workload = new Workload(deployment, fleet);
    await runFaultPhase(deployment, fleet, workload);
    await waitForRecovery(deployment, fleet, workload);
    // A large checkpoint file is written by a real thread, whose timing is not deterministic.
    if (simulator.random.nextBoolean(HOSTILE_PROBABILITY) && checkpointDirectory === undefined) {
      await runHostileTenant(deployment, workload.operator);
      await waitForRecovery(deployment, fleet, workload);
    }
    await checkRebuild(deployment, fleet, workload);
    deployment.removals.checkNothingElseRemoved();
    await checkStoredHistory(deployment);
    if (simulator.random.nextBoolean(DELETION_PROBABILITY) && checkpointDirectory === undefined)
      await checkPoolDeletion(deployment, fleet);
  } catch (error) {
    problem = (error as Error).message;
  } finally {
    process.off("unhandledRejection", onRejection);
    if (checkpointDirectory !== undefined) rmSync(checkpointDirectory, { recursive: true });
  }
  return {
    seed,
    problem,
    digest: network.digest,
    steps: simulator.steps,
    simulatedMs: simulator.now,
    counters: simulator.counters,
  };
}

async function runFaultPhase(deployment: Deployment, fleet: Fleet, workload: Workload): Promise<void> {
  const { simulator } = deployment;
  const { random } = simulator;
  const repeatRandomly = (meanMs: number, action: () => void): void =>
    void simulator.scheduleAfter(random.nextInteger(0, 2 * meanMs), () => {
      if (deployment.isQuiescent) return;
      action();
      repeatRandomly(meanMs, action);
    });
  deployment.isQuiescent = false;
  workload.start();
  if (random.nextBoolean(0.25)) void workload.subscribe();
  repeatRandomly(random.pick([200, 400]), () => workload.runRandomAction());
  await simulator.runFor(random.nextInteger(0, 1_000));

  const faults = new FaultInjector(deployment, fleet, workload);
  repeatRandomly(random.pick([300, 600, 1_200]), () => faults.injectFault());
  await simulator.runFor(random.pick([3_000, 5_000, 8_000]));
  simulator.trace?.("RECOVERY", "no more faults, and no more work");
  deployment.isQuiescent = true;
  faults.stop();
  await simulator.runFor(Math.max(0, simulator.faultsEndAt - simulator.now));
}

async function waitForRecovery(deployment: Deployment, fleet: Fleet, workload: Workload): Promise<void> {
  const { simulator, store } = deployment;
  const deadline = simulator.now + RECOVERY_MS;
  // A request from the fault phase may still be retried, and restore a pause, a limit or a schedule.
  const hasRestrictions = (): boolean => {
    const { throttling, instancePauses, schedules, settings } = store.history.state;
    const hasRetention = (settings.pool.retentionMs ?? settings.pool.contentRetentionMs) !== null;
    return (
      hasRetention ||
      throttling.pauses.size + instancePauses.table.size + schedules.table.size + settings.tenants.size > 0
    );
  };
  let problem: string | undefined;
  do {
    if (problem === undefined || hasRestrictions()) workload.removeRestrictions();
    await simulator.runFor(500);
    problem =
      findRecoveryProblem(deployment, fleet, workload) ??
      (hasRestrictions() ? "a pause, a tenant limit, a schedule or a retention remains" : undefined);
  } while (problem !== undefined && simulator.now < deadline);
  if (problem !== undefined) simulator.fail("recovers", `${RECOVERY_MS / 1000} s after the last fault, ${problem}`);
}

/** Kills every controller and discards the projections. A new controller must return the same state. */
async function checkRebuild({ simulator }: Deployment, fleet: Fleet, workload: Workload): Promise<void> {
  const before = await simulator.run(readPoolState(workload.operator));
  simulator.trace?.("REBUILD", "all controllers restart without their projections");
  fleet.checkpointDirectory = undefined;
  for (const [index, service] of fleet.controllers.entries()) service.kill(index === 0 ? 1 : Infinity);
  const after = await simulator.run(readPoolState(workload.operator));
  if (!isDeepStrictEqual(after, before))
    simulator.fail("replayable", "clients read different state after the projections are rebuilt");
  await simulator.runFor(0);
}

/** Runs `audit verify` on what the store retains, which starts from a snapshot and recomputes the others. */
async function checkStoredHistory({ simulator, store }: Deployment): Promise<void> {
  const result = await simulator.run(verifyPool(new StoreLink(store, new Machine(simulator, "auditor")), POOL));
  if (!result.ok) simulator.fail("replayable", `audit verify fails at position ${result.position}: ${result.problem}`);
  else if (result.snapshots) simulator.count("check: a snapshot was recomputed");
  await simulator.runFor(0);
}
