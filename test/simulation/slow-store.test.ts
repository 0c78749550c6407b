// These tests use the simulated clock and count commits and delays, so they do not depend on machine speed.
import { expect, onTestFinished, test, vi } from "vitest";
import { GroupCommitDelay } from "../../src/server/controller/loop/group-commit-delay.ts";
import { Deployment } from "./deployment.ts";

const WORK = { tenantId: "a", pipeline: "p" };

async function startWithSlowStore() {
  const deployment = new Deployment(1);
  deployment.store.maxLatencyMs = 30;
  deployment.startController("c");
  await deployment.simulator.run(deployment.createClient("operator").pool.configure({}));
  return deployment;
}

test("callers that submit again immediately after each reply converge on shared commits", async () => {
  const deployment = await startWithSlowStore();
  const roundCount = 100;
  async function submitRepeatedly(name: string, startMs: number) {
    const { pool, machine } = deployment.createClient(name);
    await machine.sleep(startMs);
    for (let count = 0; count < roundCount; count += 1) await pool.submit(WORK);
  }
  await deployment.simulator.run(Promise.all([submitRepeatedly("one", 0), submitRepeatedly("two", 10)]));
  expect(deployment.store.history.commits.length).toBeLessThan(1.3 * roundCount);
});

test("a steady stream that does not wait for replies causes no commit delay", async () => {
  const deployment = await startWithSlowStore();
  const getDelayMs = vi.spyOn(GroupCommitDelay.prototype, "getDelayMs");
  onTestFinished(() => getDelayMs.mockRestore());
  const { pool } = deployment.createClient("stream");
  for (let count = 0; count < 1_000; count += 1) {
    void pool.submit(WORK);
    await deployment.simulator.runFor(2);
  }
  expect(new Set(getDelayMs.mock.results.map(({ value }) => value))).toEqual(new Set([0]));
});

test.for([
  ["a slow store", [6, 6], 4],
  ["a very slow one", [900, 900], 10],
  ["a fast one", [1, 1], 0],
  ["a single stall", [0.2, 900], 0],
] as const)(
  "after the appends of %s, %j, the commit delay for callers that have stopped is %d ms",
  ([, appendsMs, expectedDelayMs]) => {
    const commitDelay = new GroupCommitDelay();
    for (let now = 0; now < 5_000; now += 100) {
      commitDelay.recordAppend(8, 6, now);
      commitDelay.recordArrivals(8, now + 1);
      expect(commitDelay.getDelayMs(now + 1)).toBe(0);
    }
    for (const appendMs of appendsMs) {
      commitDelay.recordArrivals(8, 5_000);
      commitDelay.recordAppend(8, appendMs, 5_000);
    }
    commitDelay.recordArrivals(1, 5_000);
    expect([commitDelay.getDelayMs(5_000), commitDelay.getDelayMs(5_010)]).toEqual([expectedDelayMs, 0]);
  },
);
