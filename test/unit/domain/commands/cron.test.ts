import { Cron } from "croner";
import * as fc from "fast-check";
import { expect, test, vi } from "vitest";
import { findNextTick } from "../../../../src/domain/commands/ticks.ts";
import { TimeZone } from "../../../../src/domain/commands/time-zone.ts";
import { Driver } from "../../../support/driver.ts";

const [MINUTE_MS, HOUR_MS] = [60_000, 3_600_000];
const NOW = "2027-01-08T00:00Z";

function listTicks(cron, timeZone, after, count) {
  const ticks = [];
  for (let at = Date.parse(after); ticks.length < count && (at = findNextTick({ cron, timeZone }, at, 0));) {
    ticks.push(new Date(at).toISOString().slice(0, 19));
  }
  return ticks;
}

function ensureSchedule(cron, timeZone) {
  return new Driver().sendRequest("ensureSchedule", {
    tenantId: "a",
    scheduleId: "s",
    cron,
    timeZone,
    submit: { pipeline: "p" },
  });
}

test.each([
  ["0/20 * * * *", "0,20,40 * * * *"],
  ["/20 * * * *", "0,20,40 * * * *"],
  ["10/25 5/30 1/12 * * ?", "10,35 5,35 1,13 * * *"],
  ["0 15 9 ? * TUE", "15 9 * * 2"],
  ["0 15 9 12 * ?", "15 9 12 * *"],
  ["0 0 * * tue/2", "0 0 * * 2,4,6"],
  ["0 0 1 FEB/5 *", "0 0 1 2,7,12 *"],
  ["0 22-1 * * *", "0 0,1,22,23 * * *"],
  ["0 21-4/2 * * *", "0 1,3,21,23 * * *"],
  ["0 0 * * FRI-MON", "0 0 * * 0,1,5,6"],
  ["0 0 * * 5-7", "0 0 * * 0,5,6"],
  ["0 0 30-2 NOV-FEB *", "0 0 1,2,30,31 1,2,11,12 *"],
  ["0 0 * March,July Monday-Wednesday", "0 0 * 3,7 1-3"],
  ["0 0 L-2,L 4 *", "0 0 28,30 4 *"],
  ["@minutely", "* * * * *"],
  ["@Weekdays", "0 0 * * 1-5"],
])("%s is accepted, and ticks as %s does", (cron, equivalent) => {
  expect(ensureSchedule(cron).cron).toBe(cron);
  const expected = new Cron(equivalent, { utcOffset: 0 }).nextRuns(30, new Date(NOW));
  expect(listTicks(cron, "UTC", NOW, 30)).toEqual(expected.map((date) => date.toISOString().slice(0, 19)));
});

test.each([
  "0 25-2 * * *",
  "0 22-2/0 * * *",
  "0 0 L-31 * *",
  "0 0 * * MONDAYS",
  "* * * *",
  "0 0 0 * * * 10000",
  "0 0 0 * * * */0",
  "@reboot",
  "@every 1h",
])("%s is rejected", (cron) => expect(() => ensureSchedule(cron)).toThrow(/cron: /));

test.each([
  ["* * 2 25-31 3 +SUN", "Europe/Berlin"],
  ["* * 2 8-14 3 +SUN 1-9999", "America/New_York"],
  ["* * * 31W 2,4,6,9,11 * 1-9999", "Asia/Tokyo"],
  ["0 0 0 1 1 * 2020", "UTC"],
])("%s in %s never matches, which a bounded number of offset lookups shows", (cron, timeZone) => {
  using getOffset = vi.spyOn(TimeZone.prototype, "getOffset");
  expect(() => ensureSchedule(cron, timeZone)).toThrow(/matches no future time/);
  expect(getOffset.mock.calls.length).toBeLessThan(2_000);
});

test.each([
  ["0 23 * * SAT", "America/Nuuk", "2027-03-21T12:00Z", ["2027-03-28T01:00:00", "2027-04-04T00:00:00"]],
  ["0 12 30 12 *", "Pacific/Apia", "2011-01-01T00:00Z", ["2011-12-30T10:00:00", "2012-12-29T22:00:00"]],
  ["0 0 29 2 +MON", "UTC", "2072-03-01T00:00Z", ["2112-02-29T00:00:00"]],
  ["0 * 2 8-15 3 +SUN", "America/New_York", NOW, ["2037-03-15T06:00:00"]],
  ["0 0 0 1 7 * 9000", "Europe/Berlin", NOW, ["9000-06-30T22:00:00"]],
  ["0 9 1 4 *", "PST", NOW, ["2027-04-01T16:00:00"]],
  ["0 9 1 4 *", "SystemV/EST5EDT", NOW, ["2027-04-01T14:00:00"]],
  ["0 9 1 4 *", "-03:30", NOW, ["2027-04-01T12:30:00"]],
])("%s in %s after %s", (cron, timeZone, after, expected) => {
  expect(listTicks(cron, timeZone, after, expected.length)).toEqual(expected);
});

test("in UTC, every pattern has the same next tick as croner computes", async () => {
  const arbitraryList = (...items) =>
    fc.array(fc.oneof(...items), { minLength: 1, maxLength: 3 }).map((all) => all.join());
  const arbitraryField = (min, max, ...extras) => {
    const value = fc.integer({ min, max });
    const range = fc.tuple(value, value).map((ends) => ends.sort((a, b) => a - b).join("-"));
    const step = fc
      .tuple(fc.oneof(fc.constant("*"), range), fc.integer({ min: 1, max: 7 }))
      .map((parts) => parts.join("/"));
    return fc.oneof(fc.constant("*"), arbitraryList(value, range, step, ...extras), arbitraryList(value, ...extras));
  };
  const pattern = fc.tuple(
    arbitraryField(0, 59),
    arbitraryField(0, 59),
    arbitraryField(0, 23),
    arbitraryField(1, 31, fc.constantFrom("*", "L", "LW", "1W", "15W", "30W", "31W")),
    arbitraryField(1, 12, fc.constantFrom("JAN", "feb-Apr")),
    fc
      .tuple(
        fc.constantFrom("", "+"),
        arbitraryField(0, 7, fc.constantFrom("*", "5L", "1#2", "SUN#5", "7L", "FRI-SUN", "THU-SUN/3", "1-3#L")),
      )
      .map((parts) => parts.join("")),
    fc.oneof(fc.constant(""), arbitraryField(2026, 2040)),
  );
  const instant = fc.integer({ min: Date.parse(NOW), max: Date.parse("2033-01-01") });
  const property = fc.property(pattern, instant, (fields, after) => {
    const cron = fields.join(" ");
    expect(findNextTick({ cron }, after, 0)).toBe(new Cron(cron, { utcOffset: 0 }).nextRun(new Date(after))?.getTime());
  });
  await fc.assert(property, { seed: 20270108, numRuns: 1_500 });
});

test("around every zone's transitions, the ticks match a reference that samples local time every 15 minutes", async () => {
  const STEP_MS = 15 * MINUTE_MS;
  const timing = fc.record({
    minutes: fc.constantFrom("0", "30", "15,45", "*/15", "0/30"),
    hours: fc.oneof(fc.constant("*"), fc.subarray([0, 1, 2, 3, 4, 22, 23], { minLength: 1 }).map(String)),
    weekdays: fc.constantFrom("*", "*", "0", "6", "4,5"),
  });
  const MINUTES = { "*/15": "0,15,30,45", "0/30": "0,30" };
  const includes = (arbitraryField, value) =>
    arbitraryField === "*" || arbitraryField.split(",").includes(String(value));
  let seed = 0;
  for (const timeZone of Intl.supportedValuesOf("timeZone")) {
    const getZoned = (instant) => Temporal.Instant.fromEpochMilliseconds(instant).toZonedDateTimeISO(timeZone);
    const first = getZoned(Date.parse(NOW)).getTimeZoneTransition("next");
    for (const transition of [first, first?.getTimeZoneTransition("next")].filter(Boolean)) {
      const [start, end] = [-6, 6].map((hours) => transition.epochMilliseconds + hours * HOUR_MS);
      for (const { minutes, hours, weekdays } of await fc.sample(timing, { seed: ++seed, numRuns: 3 })) {
        const cron = `${minutes} ${hours} * * ${weekdays}`;
        const isFixedTime = !/[*/]/.test(minutes + hours);
        const matches = (localTime) => {
          const date = new Date(localTime);
          const isTime =
            includes(MINUTES[minutes] ?? minutes, date.getUTCMinutes()) && includes(hours, date.getUTCHours());
          return isTime && includes(weekdays, date.getUTCDay());
        };
        const expected = [];
        let reached;
        for (let instant = start; instant <= end; instant += STEP_MS) {
          const localTime = instant + getZoned(instant).offsetNanoseconds / 1e6;
          const newlyReached = [];
          for (reached ??= localTime - STEP_MS; reached < localTime;) newlyReached.push((reached += STEP_MS));
          if ((isFixedTime ? newlyReached : [localTime]).some(matches)) expected.push(instant);
        }
        // A search may start anywhere, as after a failover.
        const starts = [
          start - 1,
          ...expected,
          ...[-1, 0, 40 * MINUTE_MS].map((ms) => transition.epochMilliseconds + ms),
        ];
        const actual = starts
          .map((after) => findNextTick({ cron, timeZone }, after, 0))
          .map((at) => (at <= end ? at : undefined));
        expect(actual, `${cron} in ${timeZone}`).toEqual(starts.map((after) => expected.find((at) => at > after)));
      }
    }
  }
  expect(seed).toBeGreaterThan(200);
});
