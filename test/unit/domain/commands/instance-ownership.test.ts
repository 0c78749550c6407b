import { readFileSync } from "node:fs";
import { describe, expect, test } from "vitest";
import { PoolState } from "../../../../projections/pool-state.ts";
import { auditEvents } from "../../../support/audit-fixtures.ts";
import { Driver, catchRejection, replayEvents } from "../../../support/driver.ts";
import type { DrivenProcess } from "../../../support/driver.ts";

const SHOP = { instance: "shop" };

const INTERRUPTIONS: Record<string, (member: DrivenProcess, driver: Driver) => unknown> = {
  "a retry's backoff": (member) => member.release("failed"),
  RetryAfter: (member) => member.release("returned", { delayMs: 1_000 }),
  "a yield": (member) => member.release("returned", { delayMs: 0 }),
  "a return": (member) => member.release("returned"),
  "a lost lease": (member) => member.timeOut(),
  "an expired lease": (_, driver) => driver.advanceTime(10_000),
};

function startOwner(name: string) {
  const driver = new Driver({ retries: 1, leaseTtlMs: 10_000 });
  const member = driver.registerProcess("m");
  driver.submit("a", "owner", SHOP);
  driver.submit("a", "waiting", SHOP);
  driver.sendRequest("drain", { memberId: "m", reason: "test" });
  INTERRUPTIONS[name]!(member, driver);
  driver.submit("a", "urgent", { ...SHOP, executionClass: 0 });
  driver.saveCheckpoint();
  driver.restart();
  return driver;
}

describe.for(Object.keys(INTERRUPTIONS))("through %s", (name) => {
  test("a started execution keeps its instance until its outcome", async () => {
    const driver = startOwner(name);
    const write = { tenantId: "a", ...SHOP, name: "cursor", value: "0" };
    expect(catchRejection(() => driver.sendRequest("setState", write))?.code).toBe("instance_leased");
    const member = driver.registerProcess("m2", { slots: 3 });
    for (const executionId of ["waiting", "urgent"]) {
      expect(driver.getExecution("a", executionId)).toMatchObject({ status: "held", heldBehind: "owner" });
    }
    driver.advanceTime(2_000);
    for (const _ of [1, 2, 3]) member.release();
    expect(driver.listGrantedIds()).toEqual(["owner", "owner", "urgent", "waiting"]);
    expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
  });

  test("cancelling the owner frees the instance, and its retry waits like new work", async () => {
    const driver = startOwner(name);
    driver.sendRequest("cancel", { tenantId: "a", executionId: "owner" });
    driver.sendRequest("retry", { tenantId: "a", executionId: "owner" });
    expect(driver.getExecution("a", "owner")).toMatchObject({ status: "held", heldBehind: "urgent" });
    expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
  });
});

test("a submit is merged into an owner that has written no state, but not into one that continues from its cursor", () => {
  const driver = new Driver();
  const member = driver.registerProcess("m");
  const work = { ...SHOP, dedupeKey: "sync" };
  driver.submit("a", "owner", work);
  member.release("returned", { delayMs: 1_000 });
  expect(driver.submit("a", "early", work)).toMatchObject({ executionId: "owner", duplicate: true });
  driver.advanceTime(1_000);
  member.sendRequest("commit", { token: member.listLeases()[0]!.token, sequence: 1, state: { cursor: "3" } });
  member.release("returned", { delayMs: 1_000 });
  driver.saveCheckpoint();
  driver.restart();
  expect(driver.submit("a", "late", work)).toMatchObject({ executionId: "late", duplicate: false });
  expect(driver.submit("a", "later", work)).toMatchObject({ executionId: "late", duplicate: true });
});

// In this history, which the first release wrote, `second` ran while `first` was delayed, an operator wrote to their
// instance, and `third` was queued while `second` was delayed. A lost lease was billed until its holder's timeout.
test("a history with rules version 1 verifies, keeps its usage, and continues under the current rules", async () => {
  const history = JSON.parse(readFileSync(new URL("../../../fixtures/rules-version-1.json", import.meta.url), "utf8"));
  expect(await auditEvents(history)).toMatchObject({ ok: true });

  const driver = new Driver();
  driver.history.splice(0, Infinity, ...history);
  driver.now = replayEvents(new PoolState(), history).progress.at;
  driver.restart();
  expect(driver.sendRequest("usage", { tenantId: "zeta" }).entries).toMatchObject([{ leases: 1, heldMs: 30_000 }]);
  driver.sendRequest("cancel", { tenantId: "zeta", executionId: "lost" });
  driver.sendRequest("unpause", { tenantId: "acme" });
  const member = driver.registerProcess("m2");
  expect(driver.getExecution("acme", "third")).toMatchObject({ status: "held", heldBehind: "second" });
  for (const _ of [1, 2]) member.release();
  driver.advanceTime(3_600_000);
  expect(driver.listGrantedIds().slice(-3)).toEqual(["second", "third", "first"]);
  expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
});
