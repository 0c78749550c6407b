import * as fc from "fast-check";
import { expect, test } from "vitest";
import { findGrantTime, recordGrant } from "../../../../projections/grant-log.ts";
import { MAX_RATE_LIMIT_GRANTS } from "../../../../src/protocol/limits.ts";
import { auditEvents } from "../../../support/audit-fixtures.ts";
import { Driver } from "../../../support/driver.ts";

test("a lowered rate limit counts the grants from before the change", async () => {
  const driver = new Driver({ tenants: { a: { rateLimit: { max: 5, perMs: 1_000 } } } });
  const member = driver.registerProcess("m");
  for (let index = 0; index < 16; index += 1) {
    driver.advanceTime(200);
    driver.submit("a", `a${index}`);
    member.release();
  }
  driver.advanceTime(1_000);
  driver.sendRequest("configure", { tenants: { a: { rateLimit: { max: 8, perMs: 600_000 } } } });
  driver.submit("a", "next");
  expect(driver.getExecution("a", "next").blockedBy).toBe("rate_limited");

  const windowEndsAt = Date.parse(driver.listEvents("LeaseGranted").at(-8)!.at) + 600_000;
  driver.advanceTime(windowEndsAt - driver.now - 1);
  expect(driver.listGrantedIds()).toHaveLength(16);
  driver.advanceTime(1);
  expect(member.getRunningId()).toBe("next");
  expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
});

test("the grant log stays small, and rounds an old grant's time up by a bounded number of grants", async () => {
  const property = fc.property(fc.integer({ min: 1, max: 50_000 }), fc.nat(), (grantCount, choice) => {
    const log = { recent: [], levels: [] };
    for (let at = 1; at <= grantCount; at += 1) recordGrant(log, { max: 5, perMs: 3 }, at);
    const count = 1 + (choice % Math.min(grantCount, MAX_RATE_LIMIT_GRANTS));
    const errorMs = findGrantTime(log, count)! - (grantCount - count + 1);
    expect(errorMs).toBeGreaterThanOrEqual(0);
    expect(errorMs).toBeLessThanOrEqual(count / 19);
    expect(findGrantTime(log, grantCount + 1)).toBeUndefined();
    expect(log.levels.flat().length).toBeLessThanOrEqual(200);
  });
  await fc.assert(property, { seed: 1, numRuns: 100 });
});
