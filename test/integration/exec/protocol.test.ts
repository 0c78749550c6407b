import { existsSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { runCli } from "../../support/processes.ts";
import { startSupervisedRig, submitAndWait, writeModuleFile } from "../../support/supervised.ts";
import { createCommand, listLeaseEnds, startProgramRig, startWork } from "./rig.ts";

test("a program has the lease's fields, state, submissions, logs and progress", async () => {
  const { pool } = await startProgramRig();
  const input = { text: "é😀\n\u2028", large: "x".repeat(20_000), zero: -0 };
  const { output } = await submitAndWait(pool, "describe", { executionId: "first", instance: "crm", input });
  expect(output.lease).toMatchObject({ tenantId: "acme", executionId: "first", instance: "crm", attempt: 1 });
  expect(output.lease.input).toMatchObject({ text: input.text, large: input.large });

  const result = await submitAndWait(pool, "send_requests", {
    instance: "crm",
    input: [
      { type: "getState", name: "cursor", id: "a" },
      { type: "setState", name: "cursor", value: "1" },
      { type: "setState", name: "cursor", value: 2 },
      { type: "commit", submit: [{ executionId: "child", pipeline: "describe" }], state: { page: "7" } },
      { type: "submit", work: { pipeline: "describe", tenantId: "zeta" } },
      { type: "extend", ttlMs: 60_000 },
      { type: "getState", name: "cursor" },
      { type: "log", message: "loaded", fields: { rowCount: 3 } },
      { type: "progress", value: { page: 7 } },
      { type: "progress", value: "x".repeat(9_000) },
    ],
  });
  expect(result.output).toMatchObject([
    { id: "a", result: null },
    { result: null },
    { error: { code: "invalid_request", message: expect.stringContaining("must be a string") } },
    { result: [{ executionId: "child", duplicate: false }] },
    { error: { code: "invalid_request", message: expect.stringContaining("tenantId") } },
    { result: null },
    { result: "1" },
  ]);
  expect(await pool.state({ tenantId: "acme", instance: "crm" })).toContainEqual({ name: "page", value: "7" });
  expect(await pool.execution(result)).toMatchObject({ progress: { page: 7 } });
  expect(await Array.fromAsync(pool.logs(result))).toMatchObject([
    { message: "loaded", fields: { rowCount: 3 } },
    { message: expect.stringContaining("a progress report was rejected") },
  ]);
  const child = await pool.result({ tenantId: "acme", executionId: "child" });
  expect(child).toMatchObject({ parentExecutionId: result.executionId, output: { pid: output.pid } });
});

test("each outcome has the effect that it has in a Node.js member", async () => {
  const { pool } = await startProgramRig({}, {}, { retryBackoffMs: 1 });
  const sendOutcome = (input: object, retries = 0) => submitAndWait(pool, "send_outcome", { input, retries });
  const failure = { type: "fail", message: "no account", code: "not_linked", stack: "Traceback" };
  expect(await sendOutcome(failure)).toMatchObject({
    status: "failed",
    error: { message: "no account", code: "not_linked", stack: "Traceback" },
  });
  expect(await sendOutcome(failure, 1)).toMatchObject({ status: "completed", attempts: 2 });
  expect(await sendOutcome({ type: "fail", message: "closed", isRetryable: false }, 1)).toMatchObject({
    attempts: 1,
    error: { code: "non_retryable" },
  });
  expect(await sendOutcome({ type: "retryAfter", delayMs: 20 })).toMatchObject({ status: "completed", attempts: 2 });
  expect(await sendOutcome({ type: "yield" })).toMatchObject({ status: "completed", attempts: 2 });
  expect((await listLeaseEnds(pool)).flatMap(({ reason }) => reason ?? [])).toEqual(["retry_after", "yielded"]);

  const cancelled = await startWork(pool, "wait_for", { input: "abort" });
  await pool.interrupt(cancelled.ref);
  expect(await pool.result(cancelled.ref)).toMatchObject({ status: "cancelled" });
  const drained = await startWork(pool, "wait_for", { input: "draining" });
  expect(drained.pids).toEqual(cancelled.pids);
  await pool.drain((await pool.members())[0]!.memberId, "deploy");
  expect(await pool.result(drained.ref)).toMatchObject({ status: "completed", attempts: 2 });
});

test("a failure after an unavailable controller is requeued without penalty", async () => {
  const rig = await startProgramRig({}, { requestTimeoutMs: 1_500 });
  // The program creates the file that the instance names once a request has failed.
  const instance = join(rig.dataDir, "failed");
  const input = [{ type: "getState", name: "cursor" }];
  const { ref } = await startWork(rig.pool, "read_until_error", { instance, input });
  await rig.stopController();
  await expect.poll(() => existsSync(instance)).toBe(true);
  await rig.startController();
  expect(await rig.pool.result(ref)).toMatchObject({ status: "completed", attempts: 2 });
});

test("a value that JSON cannot hold fails only its own execution", async () => {
  const { pool } = await startProgramRig();
  const { pid } = (await submitAndWait(pool, "describe")).output;
  const complete = (output: string, before = "") =>
    submitAndWait(pool, "write_raw", { input: `${before}{"type":"complete","token":TOKEN,"output":${output}}\r\n` });
  expect(await complete('"NaN"', "\r\n\xef\xbb\xbf")).toMatchObject({ output: "NaN" });
  for (const literal of ["NaN", "-Infinity", "12345678901234567891"])
    expect((await complete(`{"total":${literal}}`)).error!.message).toMatch(/^output.total: is NaN, infinite, or an/);
  const logged = await complete(
    "1",
    '{"type":"log","token":TOKEN,"message":"m","fields":{"a":NaN,"b":12345678901234567891}}\n',
  );
  expect(await Array.fromAsync(pool.logs(logged))).toMatchObject([{ fields: { a: "NaN", b: "12345678901234567891" } }]);
  expect((await submitAndWait(pool, "describe")).output.pid).toBe(pid);
});

test("a protocol error fails the attempt, and the program is replaced", async () => {
  const { pool } = await startProgramRig({}, { min: 2 });
  const cases = [
    ["write_raw", '{"type":"complete","token":1}\n', "the token 1, which no lease had"],
    ["write_endless_line", null, "longer than the limit of 4 MiB"],
    ["ignore_replies", null, "16 MiB of replies unread"],
  ] as const;
  for (const [pipeline, input, problem] of cases) {
    expect(await submitAndWait(pool, pipeline, { tenantId: pipeline, input })).toMatchObject({
      attempts: 1,
      error: { code: "program_protocol_error", message: expect.stringContaining(problem) },
    });
  }
});

test("a shell script works, with quoting in the command, and may exit after each lease", async () => {
  const { supervisor, pool } = await startSupervisedRig({}, { maxLostLeases: 1 });
  const script = writeModuleFile(String.raw`
    read -r line <&3
    echo '{"type":"ready"}' >&3
    read -r line <&3
    token=$(echo "$line" | sed 's/.*"token":\([0-9]*\).*/\1/')
    printf '{"type":"complete","token":%s,"output":"%s"}\n' "$token" "$GREETING $1" | cat >&3
  `);
  await supervisor.run({ pool: pool.name, exec: `cd / && GREETING=hello sh "${script}" 'two  words' # comment` });
  const results = await Promise.all([1, 2].map(() => submitAndWait(pool, "greet")));
  expect(results.map(({ output }) => output)).toEqual(["hello two  words", "hello two  words"]);
});

test("a program can open its output by path, and its exit is its execution's error", async () => {
  const { supervisor, pool } = await startSupervisedRig({}, { maxLostLeases: 1 });
  const script = writeModuleFile(`
    set -e
    echo '{"type":"ready"}' >&3
    read -r start <&3 && read -r work <&3
    : > /dev/stdout
    echo "out of memory" > /dev/stderr
    kill -KILL $$
  `);
  await supervisor.run({ pool: pool.name, exec: `sh "${script}"` });
  expect((await submitAndWait(pool, "allocate")).error).toMatchObject({
    message: expect.stringContaining("SIGKILL"),
    stack: expect.stringContaining("\nout of memory"),
  });
});

test("a program that cannot start is reported with the cause", async () => {
  const { supervisor, broker } = await startSupervisedRig();
  const run = (pool: string, exec: string, options = {}) => supervisor.run({ pool, exec }, options);
  await Promise.all([
    expect(run("a", "no-such-program")).rejects.toThrow(/exited with code 127 before it sent "ready"\n.*not found/),
    expect(run("b", "echo hello >&3; sleep 600")).rejects.toThrow("sent a line that is not JSON\nhello"),
    expect(run("c", "sleep 600", { startTimeoutMs: 500 })).rejects.toThrow('did not get "ready" from its program'),
    expect(run("d", createCommand({ maxBatchSize: 0 }))).rejects.toThrow("maxBatchSize"),
    expect(run("stdin", "while read -r line; do :; done")).rejects.toThrow(/did not read "start".*"<&3 >&3"/),
    expect(run("e", " ")).rejects.toThrow("exec: must be a shell command"),
    expect(supervisor.run({ pool: "f", exec: "true", module: "a.js" })).rejects.toThrow("cannot be combined"),
  ]);
  const unquoted = await runCli(["run", "--exec", "python3", "worker.py", "--pool", "etl"], { env: broker.env });
  expect(unquoted).toMatchObject({ code: 2, stderr: expect.stringContaining("in quotes") });
});
