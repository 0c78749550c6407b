import { expect, test } from "vitest";
import { CHUNKS_PER_PAGE, MAX_LIVE_PAGES } from "../../../../projections/logs.ts";
import { Checker } from "../../../../src/audit/checker/checker.ts";
import { SnapshotRows } from "../../../../src/audit/checker/snapshot-rows.ts";
import { MAX_LOG_BYTES, MAX_LOG_LINES } from "../../../../src/events/log-limits.ts";
import { catchRejection, Driver } from "../../../support/driver.ts";

const JOB = { tenantId: "acme", executionId: "job" };

function startAttempt() {
  const driver = new Driver();
  driver.submit("acme", "job");
  const member = driver.registerProcess("m");
  const sendLines = (firstLine, lines, token = member.listLeases()[0].token) =>
    member.sendRequest("log", { token, firstLine, lines });
  const log = (firstLine, ...messages) =>
    sendLines(
      firstLine,
      messages.map((message) => ({ message })),
    );
  const readPage = (fields = {}) => driver.sendRequest("logs", { ...JOB, ...fields });
  const readMessages = (fields = {}) => readPage(fields).entries.map((entry) => entry.message);
  const countLivePayloads = () => driver.saveCheckpoint() && [...driver.store.listLivePayloads()].length;
  return { driver, member, sendLines, log, readPage, readMessages, countLivePayloads };
}

test.for(["restart", "restartFromSnapshot"])(
  "a repeated or late batch adds no line twice, also after %s",
  (restart) => {
    const { driver, log, readMessages } = startAttempt();
    log(0, "a", "b");
    driver.saveCheckpoint();
    log(2, "c");
    driver[restart]();
    log(2, "c", "d");
    log(0, "a", "b");
    log(4);
    expect(readMessages()).toEqual(["a", "b", "c", "d"]);
    expect(driver.listEvents("LogWritten").map(({ data }) => data.firstLine)).toEqual([0, 2, 3]);
  },
);

test("only the current lease's holder logs, and an invalid batch records nothing", () => {
  const { driver, member, sendLines, log, readMessages } = startAttempt();
  const [{ token }] = member.listLeases();
  const getCode = (call) => catchRejection(call)?.code;
  const other = driver.registerProcess("other", { pipelines: [{ name: "none" }] });
  const request = { token, firstLine: 0, lines: [{ message: "a" }] };
  expect(getCode(() => other.sendRequest("log", request))).toBe("lease_lost");
  const deep = JSON.parse(`${'{"a":'.repeat(40)}1${"}".repeat(40)}`);
  expect([
    getCode(() => log(0, "valid", "é".repeat(5_000))),
    getCode(() => log(0, ...Array(20).fill("x".repeat(8_000)))),
    getCode(() => sendLines(0, [{ message: "", fields: deep }])),
    getCode(() => sendLines(0, [{ message: "", fields: [] }])),
    getCode(() => sendLines(0, [{ message: "forged", isTruncated: true }])),
  ]).toEqual(["too_large", "too_large", "too_large", "invalid_request", "invalid_request"]);
  member.release("returned");
  expect(getCode(() => member.sendRequest("log", request))).toBe("lease_lost");
  expect(readMessages()).toEqual([]);
});

test("a line's time is within its lease, whatever the member's clock says", () => {
  const { driver, sendLines, readPage } = startAttempt();
  const grantedAt = driver.now;
  driver.advanceTime(100);
  const times = [0, grantedAt + 40, grantedAt + 10, 2 ** 53 - 1];
  sendLines(
    0,
    times.map((at) => ({ at, message: "" })),
  );
  expect(readPage().entries.map(({ at }) => Date.parse(at) - grantedAt)).toEqual([0, 40, 40, 100]);
});

test("the controller truncates each attempt once, and the next attempt starts anew", () => {
  const { driver, member, log, readPage } = startAttempt();
  expect(log(MAX_LOG_LINES - 2, "a")).toEqual({ isTruncated: false });
  expect(log(MAX_LOG_LINES - 1, "b", "dropped")).toEqual({ isTruncated: true });
  driver.restartFromSnapshot();
  expect(log(MAX_LOG_LINES + 1, "dropped")).toEqual({ isTruncated: true });
  member.release("returned");
  log(0, "c");
  expect(readPage().entries.map(({ attempt, message, isTruncated }) => [attempt, isTruncated ?? message])).toEqual([
    [1, "a"],
    [1, "b"],
    [1, true],
    [2, "c"],
  ]);
});

test("pages of any size return each line once, across attempts and runs", () => {
  const { driver, member, log, readPage } = startAttempt();
  const expected = [];
  const logBatches = (batchCount) => {
    for (let index = 0; index < batchCount; index += 1) {
      const messages = [0, 1, 2].map((offset) => String(expected.length + offset));
      log(3 * index, ...messages);
      expected.push(...messages);
    }
  };
  logBatches(CHUNKS_PER_PAGE + 1);
  member.release("failed", { isFinal: true });
  expect(readPage({ limit: 1_000 })).toMatchObject({ next: null, followAfter: null });
  driver.sendRequest("retry", JOB);
  const { followAfter } = readPage();
  logBatches(CHUNKS_PER_PAGE);
  expect(readPage({ after: followAfter, limit: 1 }).entries).toMatchObject([{ attempt: 2, message: "195" }]);
  for (const limit of [1, 3, 7, 1_000]) {
    const messages = [];
    let page = { next: null } as any;
    do messages.push(...(page = readPage({ limit, after: page.next })).entries.map((entry) => entry.message));
    while (page.next !== null);
    expect(messages).toEqual(expected);
    expect(readPage({ after: page.followAfter })).toEqual({ entries: [], next: null, followAfter: page.followAfter });
  }
  expect(catchRejection(() => readPage({ after: "7" }))?.code).toBe("invalid_request");

  // The first run's pages are history rows, which a store from a snapshot lacks until it is indexed.
  driver.restartFromSnapshot();
  expect(catchRejection(readPage)?.code).toBe("unavailable");
  expect(readPage({ after: followAfter, limit: 1_000 }).entries).toHaveLength(3 * CHUNKS_PER_PAGE);
});

test("the live payloads of a run with endless attempts are bounded, and its outcome releases them", () => {
  const { member, log, readPage, countLivePayloads } = startAttempt();
  // Each batch fills a page.
  const messages = Array(9).fill("x".repeat(8_000));
  for (let batch = 0; batch < MAX_LIVE_PAGES + 20; batch += 1) {
    log(9 * (batch % 20), ...messages);
    if (batch % 20 === 19) member.release("returned");
  }
  expect(countLivePayloads()).toBe(MAX_LIVE_PAGES);
  expect(readPage({ limit: 1 }).entries).toMatchObject([{ attempt: 1 }]);
  member.release();
  expect(countLivePayloads()).toBe(0);
});

test.for([
  ["a repeated line", "logs", { firstLine: 1 }],
  ["too many lines", "logs", { lineCount: MAX_LOG_LINES - 1 }],
  ["too many bytes", "logs", { bytes: MAX_LOG_BYTES }],
  ["a negative size", "logs", { bytes: -1 }],
  ["another attempt", "logs", { attempt: 2 }],
  ["a line after the marker", "logs", { isTruncated: true }, { firstLine: 3 }],
  ["another lease", "no-stale-write", { token: 1 }],
  ["another tenant", "no-stale-write", { tenantId: "zeta" }],
] as const)("the checker rejects %s, from the first event and from a snapshot", ([, rule, ...forgeries]) => {
  const { driver, log } = startAttempt();
  log(0, "a", "b");
  driver.saveCheckpoint();
  const rows = new SnapshotRows();
  for (const batch of driver.store.listLiveRows()) for (const entry of batch) rows.add(entry);
  log(2, "c");
  const events = driver.listEvents().map((event) => ({ ...event, at: Date.parse(event.at) })) as any[];
  const last = events.pop();
  for (const isFromSnapshot of [false, true]) {
    const checkTail = (changes: readonly object[]) => {
      const checker = new Checker(new Map());
      if (isFromSnapshot) checker.restore(rows);
      else for (const event of events) checker.check(event);
      for (const change of changes) checker.check({ ...last, data: { ...last.data, ...change } });
    };
    checkTail([{}]);
    expect(() => checkTail(forgeries)).toThrow(expect.objectContaining({ rule }));
  }
});
