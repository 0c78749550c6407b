import { describe, expect, test } from "vitest";
import { findNextTick } from "../../../../src/domain/commands/ticks.ts";
import { Driver, catchRejection } from "../../../support/driver.ts";

const ref = { tenantId: "acme", scheduleId: "sync" };
const submit = { pipeline: "sync", input: { shop: 1 } };
const listTickResults = (driver: Driver) =>
  driver.listEvents("ScheduleTicked").map(({ data }) => data.skipped ?? "ran");

describe("a schedule", () => {
  test("submits its work on each tick", () => {
    const driver = new Driver();
    const member = driver.registerProcess("m");
    driver.sendRequest("ensureSchedule", { ...ref, everyMs: 5_000, submit });
    driver.advanceTime(4_999);
    expect(listTickResults(driver)).toEqual([]);
    driver.advanceTime(1);
    expect(driver.sendRequest("input", { tenantId: "acme", executionId: member.getRunningId()! })).toEqual({
      input: { shop: 1 },
    });
    member.release();
    driver.advanceTime(5_000);
    expect(listTickResults(driver)).toEqual(["ran", "ran"]);
  });

  test.each([
    [false, ["ran", "unfinished"], 2],
    [true, ["ran", "ran", "ran"], 0],
  ])("with overlap %s, and its last run unfinished, ticks as %j", (overlap, expected, skippedCount) => {
    const driver = new Driver();
    driver.sendRequest("ensureSchedule", { ...ref, everyMs: 1_000, overlap, submit });
    for (const _ of [1, 2, 3]) driver.advanceTime(1_000);
    expect(listTickResults(driver)).toEqual(expected);
    expect(driver.sendRequest("schedules", {}).entries).toMatchObject([{ skippedCount }]);
  });

  test("with more jitter than its pattern's interval, runs every tick of a day", () => {
    const driver = new Driver();
    driver.sendRequest("ensureSchedule", { ...ref, cron: "*/5 * * * *", jitterMs: 15 * 60_000, overlap: true, submit });
    for (let minute = 0; minute < 24 * 60 + 4; minute += 1) driver.advanceTime(60_000);
    expect(listTickResults(driver)).toEqual(Array(288).fill("ran"));
  });

  test("does not run a tick after a failover that the last leader had skipped", () => {
    const driver = new Driver();
    driver.sendRequest("ensureSchedule", { ...ref, everyMs: 60_000, submit });
    for (const _ of [1, 2, 3, 4]) driver.advanceTime(60_000);
    driver.advanceTime(1_000);
    driver.registerProcess("m").release();
    driver.restart(1_000);
    expect(listTickResults(driver)).toEqual(["ran", "unfinished"]);
    driver.advanceTime(58_000);
    expect(driver.listEvents("ScheduleTicked").at(-1)!.data).toMatchObject({
      skippedBefore: 3,
      executionId: expect.any(String),
    });
  });

  test.each([{ everyMs: 60_000 }, { cron: "* * * * *" }])(
    "%j fires once for an outage, and keeps its phase",
    (timing) => {
      const driver = new Driver();
      driver.sendRequest("ensureSchedule", { ...ref, ...timing, overlap: true, submit });
      driver.saveCheckpoint();
      driver.restart(3_630_000);
      driver.restart();
      expect(listTickResults(driver)).toEqual(["ran"]);
      expect(driver.sendRequest("schedules", {}).entries).toMatchObject([
        { nextTickAtUtc: "2027-01-01T01:01:00.000Z" },
      ]);
    },
  );

  test("writes no event when ensured again, and keeps its next tick when its work changes", () => {
    const driver = new Driver();
    const first = driver.sendRequest("ensureSchedule", { ...ref, everyMs: 5_000, submit });
    driver.advanceTime(3_000);
    const { position } = driver.head;
    expect(driver.sendRequest("ensureSchedule", { ...ref, everyMs: 5_000, submit })).toEqual(first);
    expect(driver.head.position).toBe(position);
    const changed = driver.sendRequest("ensureSchedule", { ...ref, everyMs: 5_000, submit: { pipeline: "other" } });
    expect(changed).toMatchObject({ nextTickAtUtc: first.nextTickAtUtc, submit: { pipeline: "other" } });
  });

  test("is delayed by its jitter, without drifting", () => {
    const driver = new Driver();
    driver.sendRequest("ensureSchedule", { ...ref, everyMs: 1_000, jitterMs: 1_000, overlap: true, submit });
    const start = driver.now;
    for (let step = 0; step < 35; step += 1) driver.advanceTime(100);
    const fired = driver
      .listEvents("ScheduleTicked")
      .map(({ at, data }) => [data.tickAt - start, Date.parse(at) - start]);
    expect(fired).toEqual([1_000, 2_000, 3_000].map((tickAt) => [tickAt, tickAt + 500]));
  });

  test("reports why a tick was skipped, and stops when it is removed", () => {
    const driver = new Driver({ tenants: { acme: { maxQueued: 0 } } });
    driver.sendRequest("ensureSchedule", { ...ref, everyMs: 1_000, submit });
    driver.advanceTime(1_000);
    expect(driver.sendRequest("schedules", { tenantId: "acme" }).entries).toMatchObject([
      { lastSkipped: "queue_full" },
    ]);
    expect([driver.sendRequest("removeSchedule", ref), driver.sendRequest("removeSchedule", ref)]).toEqual([
      "removed",
      "not_found",
    ]);
    driver.advanceTime(5_000);
    expect(listTickResults(driver)).toEqual(["queue_full"]);
  });

  test.each([
    [{}, /exactly one/],
    [{ cron: "* * * * *", everyMs: 1_000 }, /exactly one/],
    [{ cron: "61 * * * *" }, /^cron: /],
    [{ cron: "2027-06-01T10:00:00" }, /^cron: /],
    [{ cron: "0 0 30 2 *" }, /^cron: matches no future time/],
    [{ cron: "* * * * *", timeZone: "Mars/Olympus" }, /^timeZone: /],
    [{ everyMs: 1 }, /^everyMs: /],
    [{ everyMs: 1_000, jitterMs: 1_001 }, /^jitterMs: /],
  ])("%j is rejected", (timing, message) => {
    const driver = new Driver();
    const rejection = catchRejection(() => driver.sendRequest("ensureSchedule", { ...ref, ...timing, submit }));
    expect(rejection).toEqual({ code: "invalid_request", message: expect.stringMatching(message) });
  });
});

describe("across a daylight saving transition", () => {
  function listTicksBetween(cron: string, timeZone: string, from: string, to: string) {
    const found = [];
    let at = Date.parse(from);
    while ((at = findNextTick({ cron, timeZone }, at, 0)!) < Date.parse(to))
      found.push(new Date(at).toISOString().slice(5, 16));
    return found;
  }

  test("a repeated local time fires once", () => {
    expect(listTicksBetween("30 2 * * *", "Europe/Berlin", "2027-10-30T00:00Z", "2027-11-02T00:00Z")).toEqual([
      "10-30T00:30",
      "10-31T00:30",
      "11-01T01:30",
    ]);
    expect(listTicksBetween("30 1 * * *", "America/New_York", "2027-11-07T00:00Z", "2027-11-09T00:00Z")).toEqual([
      "11-07T05:30",
      "11-08T06:30",
    ]);
  });

  test("a time in a list fires once, whether it is repeated or skipped", () => {
    const listTicksOn = (day: string) =>
      listTicksBetween("30 2,14 * * *", "Europe/Berlin", `${day}T00:00Z`, `${day}T23:00Z`);
    expect(listTicksOn("2027-10-31")).toEqual(["10-31T00:30", "10-31T13:30"]);
    expect(listTicksOn("2027-03-28")).toEqual(["03-28T01:00", "03-28T12:30"]);
  });

  test("a repeated local time does not fire again after a failover in the repeated hour", () => {
    for (const minute of ["00:31", "00:59", "01:00", "01:10", "01:30", "01:59"]) {
      expect(listTicksBetween("30 2 * * *", "Europe/Berlin", `2027-10-31T${minute}Z`, "2027-11-02T00:00Z")).toEqual([
        "11-01T01:30",
      ]);
    }
  });

  test("a skipped local time fires once, after the gap", () => {
    expect(listTicksBetween("30 2 * * *", "Europe/Berlin", "2027-03-27T00:00Z", "2027-03-30T00:00Z")).toEqual([
      "03-27T01:30",
      "03-28T01:00",
      "03-29T00:30",
    ]);
  });

  test.each([
    ["Europe/Berlin", "2027-10-30T22:00Z", "2027-10-31T04:00Z"],
    ["America/New_York", "2027-11-07T03:00Z", "2027-11-07T09:00Z"],
    ["Europe/Berlin", "2027-03-27T22:00Z", "2027-03-28T04:00Z"],
    ["Australia/Lord_Howe", "2027-04-03T12:00Z", "2027-04-03T18:00Z"],
  ])("a pattern for every hour keeps its interval in %s from %s", (zone, from, to) => {
    expect(listTicksBetween("*/15 * * * *", zone, from, to)).toEqual(listTicksBetween("*/15 * * * *", "UTC", from, to));
  });
});
