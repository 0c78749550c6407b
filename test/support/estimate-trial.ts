// Runs a load on a `Driver` in virtual time, and compares the start estimates with the starts that follow.
import { Driver } from "./driver.ts";
import type { DrivenProcess } from "./driver.ts";

export interface TenantLoad {
  readonly durationMs: number;
  readonly pipeline?: string;
  /** It submits again whenever one of this many executions has finished. */
  readonly depth?: number;
  /** The mean gap of Poisson arrivals. */
  readonly gapMs?: number;
  /** Submitted once, after the warm-up. */
  readonly burstSize?: number;
  readonly settings?: object;
}

export interface Trial {
  readonly scheduling: "round-robin" | "fair-share";
  readonly members: readonly object[];
  readonly tenants: readonly TenantLoad[];
  /** Scales a duration, given a uniform fraction. */
  readonly scaleDuration: (fraction: number) => number;
  readonly warmUpMs: number;
  readonly readCount: number;
  readonly readGapMs: number;
}

/** Returns (estimated wait - actual wait) / actual wait for each entry of each read, by tenant. */
export function runTrial(trial: Trial, getFraction: () => number) {
  const { scheduling, tenants, warmUpMs, readCount, readGapMs } = trial;
  const driver = new Driver({
    scheduling,
    tenants: Object.fromEntries(tenants.map(({ settings = {} }, index) => [index, settings])),
  });
  const timers: { at: number; run: () => void }[] = [];
  const setTimer = (delayMs: number, run: () => void) => timers.push({ at: driver.now + Math.round(delayMs), run });
  const processes = trial.members.map((registration, index) => driver.registerProcess(`m${index}`, registration));
  const startTimes = new Map<string, number>();
  const estimates: { executionId: string; tenantIndex: number; readAt: number; startAt: number }[] = [];
  let submitCount = 0;
  let remainingReadCount = readCount;
  const submit = (index: number, count = 1) => {
    for (; count > 0; count -= 1)
      driver.submit(String(index), `e${++submitCount}`, { pipeline: tenants[index]!.pipeline ?? "sync" });
  };

  /** The leases of one slot are a batch, which runs in order and is released at once. */
  function startLeases(process: DrivenProcess) {
    const unstarted = process.listLeases().filter(({ executionId }) => !startTimes.has(executionId!));
    for (const batch of Map.groupBy(unstarted, ({ slot }) => slot).values()) {
      const tenantIndex = Number(batch[0]!.tenantId);
      const { durationMs, depth } = tenants[tenantIndex]!;
      let totalMs = 0;
      const releases = batch.map(({ token, executionId }) => {
        const workMs = Math.round(durationMs * trial.scaleDuration(getFraction()));
        startTimes.set(executionId!, driver.now + totalMs);
        totalMs += workMs;
        return { token, workMs };
      });
      setTimer(totalMs, () => {
        for (const release of releases) process.release("completed", release);
        if (depth !== undefined) submit(tenantIndex, batch.length);
      });
    }
  }

  function readEstimates() {
    for (const entry of driver.sendRequest("queue", { explain: true, limit: 10_000 }).entries) {
      if (entry.positionInTenant === 0) continue;
      const [tenantIndex, startAt] = [Number(entry.borrowerTenantId), Date.parse(entry.estimatedStartAtUtc!)];
      estimates.push({ executionId: entry.executionId, tenantIndex, readAt: driver.now, startAt });
    }
    if (--remainingReadCount > 0) setTimer(readGapMs * (0.5 + getFraction()), readEstimates);
  }

  for (const [index, { depth, gapMs, burstSize }] of tenants.entries()) {
    const submitAndRepeat = () => {
      submit(index);
      setTimer(-gapMs! * Math.log(1 - getFraction()), submitAndRepeat);
    };
    if (gapMs !== undefined) submitAndRepeat();
    else submit(index, depth ?? 6);
    if (burstSize !== undefined) setTimer(warmUpMs - 1, () => submit(index, burstSize));
  }
  setTimer(warmUpMs, readEstimates);
  for (let startedCount = 0; remainingReadCount > 0 || startedCount < estimates.length;) {
    processes.forEach(startLeases);
    const throttleEndAt = driver.state.throttling.throttlesByExpiry.first()?.until ?? Infinity;
    timers.sort((a, b) => a.at - b.at);
    const timer = (timers[0]?.at ?? Infinity) <= throttleEndAt ? timers.shift() : undefined;
    driver.advanceTime((timer?.at ?? throttleEndAt) - driver.now);
    timer?.run();
    processes.forEach(startLeases);
    while (startTimes.has(estimates[startedCount]?.executionId as string)) startedCount += 1;
  }

  const errors = tenants.map((): number[] => []);
  for (const { executionId, tenantIndex, readAt, startAt } of estimates) {
    const actualAt = startTimes.get(executionId)!;
    errors[tenantIndex]!.push((startAt - actualAt) / Math.max(1, actualAt - readAt));
  }
  return errors;
}

export function getMedian(values: readonly number[]) {
  return values.toSorted((a, b) => a - b)[values.length >> 1]!;
}
