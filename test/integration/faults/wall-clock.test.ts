// The controller and the member share this process, so both see its wall clock jump.
import { expect, onTestFinished, test, vi } from "vitest";
import { listLossEvents } from "../../support/cluster.ts";
import { FAST_HEARTBEATS } from "../../support/containers.ts";
import { createGatedWork, createSubmission } from "../../support/gated-work.ts";
import { waitForAbort, readAllEvents, startRig } from "../../support/rig.ts";

const HOUR_MS = 3_600_000;

async function startLeaseAndShiftClock(leaseTtlMs: number, jumpMs: number) {
  const { pool, startMember } = await startRig(FAST_HEARTBEATS);
  const gate = createGatedWork();
  await startMember({ work: gate.work });
  await pool.submit({ ...createSubmission("e"), leaseTtlMs });
  const run = await gate.waitForStart();
  const { now } = Date;
  const nowSpy = vi.spyOn(Date, "now").mockImplementation(() => now() + jumpMs);
  onTestFinished(() => nowSpy.mockRestore());
  return { pool, run };
}

test.for([HOUR_MS, -HOUR_MS])("a jump of %d ms neither ends a lease nor is billed", async (jumpMs) => {
  const { pool, run } = await startLeaseAndShiftClock(HOUR_MS / 2, jumpMs);
  const getLastHeartbeatTime = async () => Date.parse((await pool.members())[0]!.lastHeartbeatAtUtc!);
  await expect
    .poll(getLastHeartbeatTime)
    .toBeGreaterThan((await getLastHeartbeatTime()) + 2 * FAST_HEARTBEATS.heartbeatMs);
  expect(run.lease.signal.aborted).toBe(false);
  run.finish();
  expect(await pool.result(createSubmission("e"))).toMatchObject({ status: "completed", attempts: 1 });
  const [released] = await readAllEvents(pool, { types: ["LeaseReleased"] });
  expect(released!.data.heldMs).toBeGreaterThan(0);
  expect(released!.data.heldMs).toBeLessThan(HOUR_MS / 2);
  expect(await listLossEvents(pool)).toEqual([]);
});

test("a backward jump does not extend a lease", async () => {
  const { pool, run } = await startLeaseAndShiftClock(1_000, -HOUR_MS);
  await waitForAbort(run.lease.signal);
  await expect.poll(() => listLossEvents(pool)).toMatchObject([{ type: "LeaseExpired" }]);
});
