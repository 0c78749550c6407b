import { definePipelines } from "leasehold";
import { expect, test } from "vitest";
import { z } from "zod";
import { readAllEvents, startRig } from "../../support/rig.ts";
import { runForLines, runInProcess, startCliRig } from "../cli/run-in-process.ts";

const JOB = { tenantId: "acme", executionId: "job", pipeline: "sync" };
const readMessages = (pool, ref = JOB, options = {}) =>
  Array.fromAsync(pool.logs(ref, options), (each) => each.message);

test("lines are readable live, and `follow` continues through a failed attempt until the outcome", async () => {
  const { pool, startMember } = await startRig({ retries: 1, retryBackoffMs: 0 });
  const firstLineRead = Promise.withResolvers<void>();
  await startMember({
    async work({ log, attempt }) {
      log("started", { attempt });
      await firstLineRead.promise;
      for (const page of [1, 2, 3]) log(`page ${page}`);
      throw new Error("no route");
    },
  });
  await pool.submit(JOB);
  const entries = [];
  for await (const entry of pool.logs(JOB, { follow: true })) {
    if (entries.push(entry) > 1) continue;
    expect(await Array.fromAsync(pool.logs(JOB))).toEqual([entry]);
    firstLineRead.resolve();
  }
  const execution = await pool.execution(JOB);
  expect(execution.status).toBe("failed");
  const at = expect.toSatisfy((time) => time >= execution.submittedAtUtc && time <= execution.finishedAtUtc);
  expect(entries).toEqual(
    [1, 2].flatMap((attempt) => [
      { attempt, at, message: "started", fields: { attempt } },
      ...[1, 2, 3].map((page) => ({ attempt, at, message: `page ${page}`, fields: null })),
    ]),
  );
  expect(await Array.fromAsync(pool.logs(JOB, { follow: true }))).toEqual(entries);

  await pool.retry(JOB);
  const attempts = await Array.fromAsync(pool.logs(JOB, { follow: true }), (entry) => entry.attempt);
  expect(attempts).toEqual([1, 2, 3, 4].flatMap((attempt) => Array(4).fill(attempt)));
});

test("`follow` waits for queued work, and ends at its cancellation or at an abort", async () => {
  const { pool } = await startRig();
  await pool.submit(JOB);
  const abort = new AbortController();
  const [aborted, followed] = [abort.signal, undefined].map((signal) =>
    readMessages(pool, JOB, { follow: true, signal }),
  );
  expect(await readMessages(pool)).toEqual([]);
  abort.abort();
  expect(await aborted).toEqual([]);
  await pool.cancel(JOB);
  expect(await followed).toEqual([]);
  await expect(readMessages(pool, { ...JOB, tenantId: "zeta" }, { follow: true })).rejects.toMatchObject({
    code: "not_found",
  });
});

test.for([
  { limit: "lines", text: "", keptCount: 10_000 },
  { limit: "bytes", text: "é".repeat(2_044), keptCount: 512 },
])("past its limit of $limit, an attempt's log ends with a marker", async ({ text, keptCount }) => {
  const { pool, startMember } = await startRig();
  const formatLine = (index) => String(index).padStart(6, "0") + text;
  await startMember({
    work({ log }) {
      for (let index = 0; index < 30_000; index += 1) log(formatLine(index));
      return "done";
    },
  });
  expect(await pool.result(await pool.submit(JOB))).toMatchObject({ output: "done" });
  const entries = await Array.fromAsync(pool.logs(JOB));
  expect(entries.pop()).toMatchObject({ attempt: 1, isTruncated: true, message: expect.stringMatching(/truncated/) });
  expect(entries.map((entry) => entry.message)).toEqual(Array.from({ length: keptCount }, (_, i) => formatLine(i)));
  expect((await readAllEvents(pool, { types: ["LogWritten"] })).length).toBeLessThan(20);
});

test("lines that are written during an outage arrive once, before the outcome", async () => {
  const rig = await startRig();
  const { pool } = rig;
  const [outage, workEnded] = [Promise.withResolvers<void>(), Promise.withResolvers<void>()];
  await rig.startMember({
    requestTimeoutMs: 300,
    async work({ log }) {
      log("before");
      await outage.promise;
      log("during");
      workEnded.resolve();
    },
  });
  await pool.submit(JOB);
  const messages = [];
  for await (const { message } of pool.logs(JOB, { follow: true })) {
    if (messages.push(message) > 1) continue;
    await rig.stopController();
    outage.resolve();
    await workEnded.promise;
    // It fails after the log's first request has timed out.
    await expect(rig.startMember({ work() {}, requestTimeoutMs: 400 })).rejects.toMatchObject({ code: "unavailable" });
    await rig.startController();
  }
  expect(messages).toEqual(["before", "during"]);
  expect(await pool.execution(JOB)).toMatchObject({ status: "completed", attempts: 1 });
});

test("typed handlers and participants log to their own execution, until its lease has ended", async () => {
  const { pool, startMember } = await startRig();
  const refs = await Promise.all([1, 2, 3].map((input) => pool.submit({ tenantId: "acme", pipeline: "sync", input })));
  const leases = [];
  await startMember({
    participants: [{ name: "db", enter: ({ log }) => log("enter"), leave: ({ log }) => log("leave") }],
    ...definePipelines({ sync: { input: z.number() } }).implement({
      sync: (lease) => lease.log(`input ${leases.push(lease) && lease.input}`),
    }),
  });
  await Promise.all(refs.map((ref) => pool.result(ref)));
  for (const lease of leases) lease.log("after the end");
  expect(await Promise.all(refs.map((ref) => readMessages(pool, ref)))).toEqual(
    [1, 2, 3].map((input) => ["enter", `input ${input}`, "leave"]),
  );
});

test("each execution of a batch has its own log", async () => {
  const { pool, startMember } = await startRig();
  const refs = await Promise.all([1, 2, 3].map((input) => pool.submit({ tenantId: "acme", pipeline: "sync", input })));
  await startMember({
    maxBatchSize: 3,
    maxBatchMs: 10_000,
    participants: [{ name: "db", enter: ({ log }) => log("enter") }],
    work: ({ log, input }) => log(`input ${input}`),
  });
  const logs = await Promise.all(refs.map((ref) => readMessages(pool, ref, { follow: true })));
  expect(logs).toEqual([["enter", "input 1"], ["input 2"], ["input 3"]]);
});

test("`follow` continues while a parent waits for its children", async () => {
  const { pool, startMember } = await startRig();
  await startMember({
    async work(lease) {
      lease.log(`${lease.pipeline} with ${lease.children.completed} children`);
      if (lease.pipeline === "page" || lease.children.total > 0) return undefined;
      await lease.submit({ pipeline: "page" });
      return lease.waitForChildren();
    },
  });
  await pool.submit(JOB);
  expect(await readMessages(pool, JOB, { follow: true })).toEqual(["sync with 0 children", "sync with 1 children"]);
});

test("the CLI prints each entry on one line, with control characters as text", async () => {
  const { pool, startMember } = await startCliRig();
  const message = "a\x1b[2J\nb\r\u009b\u202e";
  await pool.submit(JOB);
  await startMember({
    work({ log }) {
      log(message, { "\x07": "\u009d" });
      log("end");
    },
  });
  const lines = await runForLines("logs job --tenant acme --follow");
  expect(lines.map((line) => line.replace(/^[\d:.TZ-]{24} {2}/, ""))).toEqual([
    String.raw`attempt 1  a\u001b[2J\u000ab\u000d\u009b\u202e  {"\u0007":"\u009d"}`,
    "attempt 1  end",
  ]);
  const jsonLines = await runForLines("logs job --tenant acme --json");
  expect(jsonLines.join("")).toMatch(/^[ -~]+$/);
  expect(jsonLines.map((line) => JSON.parse(line))).toEqual(await Array.fromAsync(pool.logs(JOB)));
  expect(await runInProcess("logs job --tenant zeta")).toMatchObject({ code: 1, stdout: "" });

  await pool.eraseTenant({ tenantId: "acme" });
  expect(await runInProcess("logs job --tenant acme")).toEqual({
    code: 0,
    stdout: "",
    stderr: "the content of this execution was erased or has expired\n",
  });
});
