import { expect, test } from "vitest";
import { Driver } from "../../support/driver.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";

test("usage is aggregated by the hour in which a lease ended, across checkpoints", () => {
  const pool = new Driver({ leaseTtlMs: 7_200_000 });
  const member = pool.registerProcess("m");
  for (const id of ["a1", "b1", "a2", "a3"]) pool.submit(id[0]!, id);
  for (const heldMs of [1_000, 2_000, 3_000, 3_600_000]) {
    pool.advanceTime(heldMs);
    member.release("completed", { workMs: 500 });
    pool.saveCheckpoint();
  }
  const [first, second] = ["2027-01-01T00:00:00.000Z", "2027-01-01T01:00:00.000Z"];
  const rows = [
    { tenantId: "a", hourUtc: first, leases: 2, waitedMs: 3_000, heldMs: 4_000, workMs: 1_000 },
    { tenantId: "b", hourUtc: first, leases: 1, waitedMs: 1_000, heldMs: 2_000, workMs: 500 },
    { tenantId: "a", hourUtc: second, leases: 1, waitedMs: 6_000, heldMs: 3_600_000, workMs: 500 },
  ].map((row) => ({ ...row, runningMs: 0 }));
  expect(pool.sendRequest("usage", {}).entries).toEqual(rows);
  expect(pool.sendRequest("usage", { until: second }).entries).toEqual(rows.slice(0, 2));
  expect(pool.sendRequest("usage", { since: second }).entries).toEqual([rows[2]]);
  const page = pool.sendRequest("usage", { limit: 1 }, { kind: "tenant", id: "a" });
  expect([...page.entries, ...pool.sendRequest("usage", { tenantId: "a", after: page.next }).entries]).toEqual([
    rows[0],
    rows[2],
  ]);
});

test("usage for any span equals the sum of its events", async () => {
  const { pool, startMember } = await startRig();
  await startMember({ work: () => {} });
  for (const tenantId of ["a", "b", "a", "a", "b", "a"])
    await pool.result(await pool.submit({ tenantId, pipeline: "p" }));
  const endEvents = await readAllEvents(pool, { types: ["LeaseReleased"] });
  const [middleTime, pastTime] = [endEvents[3]!.at, "2020-01-01T00:30:00Z"];

  for (const span of [
    {},
    { since: middleTime },
    { until: middleTime },
    { since: pastTime, until: new Date(Date.now() + 9e6) },
  ]) {
    const eventsInSpan = await readAllEvents(pool, { ...span, types: ["LeaseReleased"], tenantId: "a" });
    const heldMs = eventsInSpan.reduce((sum, { data }) => sum + data.heldMs, 0);
    const [entry = { leases: 0, heldMs: 0 }] = await pool.usage({ ...span, tenantId: "a" });
    expect(entry).toMatchObject({ leases: eventsInSpan.length, heldMs });
  }
  expect((await pool.usage({ period: "month" }))[0]!.periodStartUtc).toBe(
    `${endEvents[0]!.at.slice(0, 7)}-01T00:00:00.000Z`,
  );
  await expect(pool.usage({ since: "yesterday" })).rejects.toThrow(/^since: /);
});
