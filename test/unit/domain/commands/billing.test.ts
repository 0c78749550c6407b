import { expect, test } from "vitest";
import { auditEvents } from "../../../support/audit-fixtures.ts";
import { Driver } from "../../../support/driver.ts";
import type { DrivenProcess } from "../../../support/driver.ts";

const TTL_MS = 60_000;

/** Each case begins 3 s after the grant, and 1 s after the holder's last event. */
const CASES: [name: string, act: (driver: Driver, member: DrivenProcess) => unknown, heldMs: number][] = [
  ["a release", (_, member) => member.release(), 3_000],
  ["a timeout of its process", (_, member) => member.timeOut(), 2_000],
  ["a crash", (_, member) => member.sendRequest("leave", { crash: {} }), 2_000],
  ["an expiry", (driver) => driver.advanceTime(TTL_MS), 2_000],
  ["an outage and a timeout", (driver, member) => [driver.restart(30_000), member.timeOut()], 2_000],
  ["an outage and a return", (driver, member) => [driver.restart(30_000), member.release("returned")], 2_000],
  [
    "an outage in which the work ended",
    (driver, member) => [driver.restart(30_000), member.release("completed", { workMs: 5_000 })],
    5_000,
  ],
  [
    "an outage past its TTL",
    (driver, member) => [driver.restart(600_000), member.release("completed", { workMs: 600_000 })],
    TTL_MS,
  ],
];

test.for(CASES)("a lease that ends after %s is billed only for the time that it was held", async ([, act, heldMs]) => {
  const driver = new Driver({ leaseTtlMs: TTL_MS });
  const member = driver.registerProcess("m");
  driver.submit("a", "a1");
  driver.advanceTime(2_000);
  member.sendRequest("progress", { token: member.listLeases()[0]!.token, sequence: 1, progress: 1 });
  driver.advanceTime(1_000);
  driver.saveCheckpoint();
  act(driver, member);
  expect(driver.sendRequest("usage", {}).entries).toMatchObject([{ leases: 1, heldMs }]);
  expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
});

test("tenants with open leases are merged into each page of usage once", () => {
  const driver = new Driver();
  const member = driver.registerProcess("m", { slots: 4 });
  for (const tenantId of ["b", "😀", "d"]) {
    driver.submit(tenantId, "finished");
    member.release();
  }
  for (const tenantId of ["a", "d", "\uffee", "😁"]) driver.submit(tenantId, "open");
  driver.advanceTime(1_000);
  const rows = [];
  let after: string | null = null;
  do {
    const page = driver.sendRequest("usage", { limit: 1, after });
    rows.push(...page.entries.map(({ tenantId, leases, runningMs }) => [tenantId, leases, runningMs]));
    after = page.next;
  } while (after !== null);
  expect(rows).toEqual([
    ["a", 0, 1_000],
    ["b", 1, 0],
    ["d", 1, 1_000],
    ["\uffee", 0, 1_000],
    ["😀", 1, 0],
    ["😁", 0, 1_000],
  ]);
});
