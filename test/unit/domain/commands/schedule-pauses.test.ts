import { expect, test } from "vitest";
import { appendForgedEvents, auditEvents } from "../../../support/audit-fixtures.ts";
import { catchRejection, Driver } from "../../../support/driver.ts";

const ref = { tenantId: "a", scheduleId: "s" };
const definition = { ...ref, everyMs: 1_000, overlap: true, submit: { pipeline: "sync" } };

function createPausedSchedule(overrides = {}) {
  const driver = new Driver();
  const startedAt = driver.now;
  driver.sendRequest("ensureSchedule", { ...definition, ...overrides });
  driver.sendRequest("pause", ref);
  const listTickTimes = () => driver.listEvents("ScheduleTicked").map(({ data }) => data.tickAt - startedAt);
  return { driver, startedAt, listTickTimes };
}

test.each([{}, { everyMs: undefined, cron: "* * * * * *" }])(
  "a paused schedule writes nothing, and resumes at its next regular tick (%o)",
  async (timing) => {
    const { driver, listTickTimes } = createPausedSchedule(timing);
    const { position } = driver.head;
    driver.sendRequest("pause", ref);
    driver.advanceTime(5_000);
    expect(driver.head.position).toBe(position);
    driver.restartFromSnapshot();
    driver.advanceTime(5_500);
    expect(driver.sendRequest("schedules", {}).entries).toMatchObject([{ isPaused: true, nextTickAtUtc: null }]);

    driver.sendRequest("unpause", ref);
    driver.advanceTime(499);
    expect(listTickTimes()).toEqual([]);
    driver.advanceTime(1);
    expect(listTickTimes()).toEqual([11_000]);
    expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
  },
);

test("a pause between two ticks moves neither", () => {
  const { driver, listTickTimes } = createPausedSchedule();
  driver.advanceTime(500);
  driver.sendRequest("unpause", ref);
  driver.advanceTime(500);
  expect(listTickTimes()).toEqual([1_000]);
});

test("ensuring a schedule keeps its pause, and removing it does not", () => {
  const { driver, listTickTimes } = createPausedSchedule();
  for (const everyMs of [1_000, 200])
    expect(driver.sendRequest("ensureSchedule", { ...definition, everyMs })).toMatchObject({ everyMs, isPaused: true });
  driver.advanceTime(5_000);
  expect(listTickTimes()).toEqual([]);
  driver.sendRequest("removeSchedule", ref);
  expect(driver.sendRequest("ensureSchedule", definition).isPaused).toBe(false);
});

test.each(["pause", "unpause"] as const)("%s rejects an unknown or incomplete target", (op) => {
  const { driver } = createPausedSchedule();
  const tenant = { kind: "tenant", id: "a" } as const;
  expect(catchRejection(() => driver.sendRequest(op, { ...ref, scheduleId: "other" }))?.code).toBe("not_found");
  expect(catchRejection(() => driver.sendRequest(op, { scheduleId: "s" }))?.code).toBe("invalid_request");
  expect(catchRejection(() => driver.sendRequest(op, {}, tenant))?.code).toBe("forbidden");
  expect(catchRejection(() => driver.sendRequest(op, { ...ref, tenantId: "b" }, tenant))?.code).toBe("forbidden");
  driver.sendRequest("unpause", ref);
  expect(driver.sendRequest(op, { scheduleId: "s" }, tenant)).toEqual({});
});

test("the checker rejects a tick in a pause, a catch-up tick, and an execution that names a false tick", async () => {
  const { driver, startedAt } = createPausedSchedule();
  const [tickAt, at] = [startedAt + 1_000, new Date(startedAt + 1_000).toISOString()];
  const next = { tickAt, dueAt: tickAt };
  const resume = { type: "ScheduleResumed", data: { ...ref, next } };
  const tick = { type: "ScheduleTicked", data: { ...ref, tickAt, executionId: null, next: null }, at };
  const createSubmit = (executionId: string) => ({
    type: "ExecutionQueued",
    data: { ...ref, tickAt, executionId, pipeline: "sync", executionClass: 1, status: "queued" },
    at,
  });
  for (const [problem, ...events] of [
    [/is paused/, tick],
    [/is paused/, createSubmit("e")],
    [/is not paused/, resume, resume],
    [/due during its pause/, { ...resume, at }],
    [/is not due/, resume, { ...createSubmit("e"), at: undefined }],
    [/a second execution/, resume, createSubmit("e"), createSubmit("f")],
    [/did not submit it/, resume, createSubmit("e"), tick],
  ] as const) {
    const history = appendForgedEvents(driver.history, ...events);
    const expected = { ok: false, position: history.length, problem: expect.stringMatching(problem) };
    expect(await auditEvents(history)).toMatchObject(expected);
  }
});
