// Injects random faults. The seed determines their order and durations, but not the state of the processes.
import { setTimeout as sleep } from "node:timers/promises";
import type { SeededRandom } from "../support/seeded-random.ts";
import type { Target } from "./deployment.ts";

/** From a brief interruption to well above the member timeout and the leader heartbeat timeout. */
const FAULT_DURATIONS_MS = [50, 300, 1_000, 1_900, 2_500, 4_000];
const PAUSES_MS = [0, 300, 1_000, 1_500, 2_500, 4_500];
const KINDS = ["controller", "controller", "controller", "member", "member", "worker", "broker", "client", "database"];

/** Faults overlap, but each target has one at a time. Reverts all of them, and returns the count of each kind. */
export async function injectFaults(
  targets: readonly Target[],
  random: SeededRandom,
  durationMs: number,
  speed: number,
) {
  const counts: Record<string, number> = {};
  const activeFaults = new Map<Target, Promise<unknown>>();
  const kinds = KINDS.filter((kind) => targets.some((target) => target.kind === kind));
  for (const endAt = performance.now() + durationMs; performance.now() < endAt;) {
    const kind = random.pick(kinds);
    const target = random.pick(targets.filter((each) => each.kind === kind));
    const names = Object.keys(target.faults);
    // Signals are a third of a process's fault kinds. They get triple weight, so that they are chosen most often.
    const name = random.pick([
      ...names,
      ...names.filter((each) => /kill|STOP/.test(each)).flatMap((each) => [each, each]),
    ]);
    const faultDurationMs = random.pick(FAULT_DURATIONS_MS);
    await activeFaults.get(target);
    const revert = await target.faults[name]!();
    activeFaults.set(target, sleep(faultDurationMs).then(revert));
    counts[`${kind}: ${name}`] = (counts[`${kind}: ${name}`] ?? 0) + 1;
    await sleep(random.pick(PAUSES_MS) / speed);
  }
  await Promise.all(activeFaults.values());
  return counts;
}
