import { expect, test } from "vitest";
import { Quota } from "../../../../src/server/controller/resources/quota.ts";
import { TimeShare } from "../../../../src/server/controller/resources/time-share.ts";

/**
 * Returns the fraction of 10 s given to a sender that always has a 5 ms request, while another sends one every 100 ms.
 */
function getShare(getHeavyTenant: (now: number) => string | undefined, lightTenant: string | undefined) {
  const timeShare = new TimeShare();
  let [busyMs, lightAt] = [0, 0];
  for (let now = 0; now < 10_000;) {
    if (now >= lightAt) [lightAt] = [now + 100, timeShare.charge("light", lightTenant, 0.1, now)];
    if (timeShare.getDelayMs("heavy", now) > 0) now += 0.5;
    else {
      [now, busyMs] = [now + 5, busyMs + 5];
      timeShare.charge("heavy", getHeavyTenant(now), 5, now);
    }
  }
  return busyMs / 10_000;
}

test("a heavy tenant gets a fifth of the time when a light one is active, and all of it otherwise", () => {
  expect(getShare(() => "a", "b")).toBeCloseTo(0.2, 1);
  expect(getShare(() => "a", "a")).toBe(1);
  expect(getShare(() => "a", undefined)).toBe(1);
});

test("an operator, and a sender that serves several tenants, are not limited", () => {
  expect(getShare(() => undefined, "b")).toBe(1);
  expect(getShare((now) => (now % 1_000 === 10 ? "c" : "a"), "b")).toBe(1);
});

test("each owner of a quota gets half of what the earlier ones left, and a closed scope returns its bytes", () => {
  const quota = new Quota(1_024);
  const scope = quota.openScope();
  const exhaustQuota = (owner: string) => {
    let bytes = 0;
    for (; scope.admits(owner); bytes += 1) scope.add(owner, 1);
    return bytes;
  };
  expect(["a", "b", "c"].map(exhaustQuota)).toEqual([512, 256, 128]);
  expect([quota.admits("b"), quota.admits("b", true)]).toEqual([false, true]);
  scope.close();
  scope.add("a", 2_000);
  expect(quota.admits("a")).toBe(true);
});
