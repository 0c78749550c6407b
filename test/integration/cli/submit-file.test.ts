import { spawn } from "node:child_process";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { text as readText } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";
import { expect, onTestFinished, test } from "vitest";
import { CLI, runCli } from "../../support/processes.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { runForJson, runInProcess, runForLines, startCliRig, runForTable } from "./run-in-process.ts";

const ROWS = [
  '{"tenantId":"müller","pipeline":"sync","executionId":"e1","input":{"name":"Zoë 日本"}}',
  '{"tenantId":"acme","pipeline":"load","executionId":"e2"}',
];

function writeInputFile(content: string | Buffer) {
  const file = join(createTempDir(), "work.jsonl");
  writeFileSync(file, content);
  return file;
}

test("a file parses identically from stdin, with Windows encodings, and with blank lines", async () => {
  const { pool, broker } = await startCliRig();
  const piped = await runCli(["submit", "--file", "-"], { env: broker.env, input: `${ROWS.join("\n")}\n` });
  expect(piped).toEqual({ code: 0, stdout: "2 submitted, 0 duplicate, 0 rejected", stderr: "" });
  expect((await pool.execution({ tenantId: "müller", executionId: "e1" })).input).toEqual({ name: "Zoë 日本" });

  // Any difference in the parsed rows would cause a conflict or a new execution.
  const windowsContent = `\ufeff${ROWS.join("\r\n")}\r\n`;
  for (const content of [
    windowsContent,
    Buffer.from(windowsContent, "utf16le"),
    ROWS.join("\r"),
    `\n \t\n${ROWS.join(" \n\n")}`,
  ]) {
    expect(await runForLines("submit --file", writeInputFile(content))).toEqual([
      "0 submitted, 2 duplicate, 0 rejected",
    ]);
  }
});

test("a UTF-16 character may span two chunks, and a file that ends inside one is rejected", async () => {
  const { pool } = await startCliRig();
  const input = "😀x".repeat(40_000);
  const bytes = Buffer.from(`\ufeff${JSON.stringify({ executionId: "e", input })}\r\n`, "utf16le");
  const submit = (content: Buffer) => runInProcess("submit --tenant a --pipeline p --file", writeInputFile(content));
  expect(await submit(bytes.subarray(0, -1))).toMatchObject({
    code: 1,
    stderr: expect.stringContaining("is truncated"),
  });
  expect((await pool.executions()).entries).toEqual([]);
  expect(await submit(bytes)).toMatchObject({ code: 0 });
  expect((await pool.execution({ tenantId: "a", executionId: "e" })).input).toBe(input);
});

test("an encoding that has no BOM and is not UTF-8 is reported once, with the fix", async () => {
  const { pool } = await startCliRig();
  const text = ROWS.toReversed().join("\r\n");
  const encodedFiles = [
    [Buffer.from(text, "utf16le"), 1],
    [Buffer.from(text, "latin1"), 2],
  ] as const;
  for (const [bytes, line] of encodedFiles) {
    expect(await runInProcess("submit --file", writeInputFile(bytes))).toMatchObject({
      code: 1,
      stderr: `error (invalid_request): line ${line}: is not UTF-8, so nothing was submitted; save the file as UTF-8\n`,
    });
  }
  expect((await pool.executions()).entries).toEqual([]);
});

test("each invalid row is reported with its line number, and no row is submitted", async () => {
  const { pool } = await startCliRig();
  const invalidRows = ['{"tenantId":', "[]", '{"tenant":"a"}', "{}", '{"tenantId":"a","input":[9007199254740993]}'];
  const file = writeInputFile([ROWS[0], "", ...invalidRows, '{"tenantId":"a","op":"drain"}', ROWS[1]].join("\r\n"));
  const { code, stderr } = await runInProcess("submit --pipeline sync --file", file);
  expect([code, ...stderr.trimEnd().split("\n")]).toEqual([
    1,
    expect.stringMatching(/^line 3: is not JSON/),
    expect.stringMatching(/^line 4: must be one object/),
    "line 5: tenant: is not a known field",
    "line 6: tenantId: is required",
    expect.stringMatching(/^line 7: input\[0\]: .*too large to keep exactly/),
    "line 8: op: is not a known field",
    "error (invalid_request): 6 rows are invalid, so nothing was submitted",
  ]);
  expect((await pool.executions()).entries).toEqual([]);
});

test("flags are defaults for the rows, and a row that the pool rejects does not stop the others", async () => {
  await startCliRig({ tenants: { full: { maxQueued: 0 } } });
  const file = writeInputFile(['{"executionId":"own"}', '{"tenantId":"full"}', ROWS[1]].join("\n"));
  expect(await runInProcess("submit --tenant flag --pipeline sync --file", file)).toEqual({
    code: 1,
    stdout: "2 submitted, 0 duplicate, 1 rejected\n",
    stderr: expect.stringMatching(/^line 2 \(queue_full\): .*\n$/),
  });
  expect(await runForTable("execution list")).toMatchObject([
    { TENANT: "flag", PIPELINE: "sync" },
    { TENANT: "acme", PIPELINE: "load" },
  ]);
});

test("a long file keeps its order, and shows its progress on a terminal", async () => {
  await startCliRig();
  const ids = Array.from({ length: 2_001 }, (_, index) => `e${index}`);
  const file = writeInputFile(ids.map((executionId) => JSON.stringify({ executionId })).join("\n"));
  const { isTTY } = process.stderr;
  process.stderr.isTTY = true;
  onTestFinished(() => void (process.stderr.isTTY = isTTY));
  const { stderr } = await runInProcess("submit --tenant acme --pipeline sync --file", file);
  expect(stderr.match(/\d+ of \d+/g)).toEqual(["0 of 2001", "1000 of 2001", "2000 of 2001"]);
  expect((await runForJson("queue --limit 3000")).entries.map((entry: any) => entry.executionId)).toEqual(ids);
});

test("--wait prints the result of each row", async () => {
  const { startMember } = await startCliRig();
  await startMember({ work: ({ pipeline }) => pipeline });
  expect(await runForTable("submit --wait --file", writeInputFile(ROWS.join("\n")))).toMatchObject([
    { EXECUTION: "e1", STATUS: "completed", RESULT: '"sync"' },
    { EXECUTION: "e2", STATUS: "completed", RESULT: '"load"' },
  ]);
});

test("a null field is absent, so that its flag or default applies, and a null input is a value", async () => {
  const { pool } = await startCliRig();
  const row = { tenantId: null, executionId: "e", instance: null, retries: null, executionClass: null, input: null };
  const command = "submit --tenant acme --pipeline sync --instance shop --input 7 --file";
  expect(await runForLines(command, writeInputFile(JSON.stringify(row)))).toEqual([
    "1 submitted, 0 duplicate, 0 rejected",
  ]);
  const execution = await pool.execution({ tenantId: "acme", executionId: "e" });
  expect(execution).toMatchObject({ instance: "shop", executionClass: 1, input: null });
  expect((await runInProcess(command, writeInputFile('{"instanse":null}'))).stderr).toContain(
    "instanse: is not a known field",
  );
});

test("line numbers count a CRLF once when it spans two chunks", async () => {
  await startCliRig();
  const content = `${"{}".padEnd(65_535)}\r\n[]\r\n`;
  expect((await runInProcess("submit --tenant a --pipeline p --file", writeInputFile(content))).stderr).toMatch(
    /^line 2: /,
  );
});

test.each([
  ["line", "x".repeat(100), "line 2: is longer than the limit of 4 MiB"],
  ["series of rows", "{}\n", "line 1000001: exceeds the limit of 1000000 lines"],
  ["series of blank lines", "\n", "line 1000001: exceeds the limit of 1000000 lines"],
  ["series of large rows", `{"input":"${"x".repeat(100_000)}"}\n`, "exceeds the limit of 256 MiB"],
])("an endless %s is rejected under a 64 MB heap", async (_, unit, message) => {
  const args = ["--max-old-space-size=64", CLI, ..."submit --pool etl --tenant a --pipeline p --file -".split(" ")];
  const child = spawn(process.execPath, args, { cwd: createTempDir(), stdio: ["pipe", "ignore", "pipe"] });
  onTestFinished(() => void child.kill());
  const chunk = Buffer.from(unit.repeat(Math.ceil(65_536 / unit.length)));
  // The write fails with EPIPE once the command has exited.
  pipeline(function* () {
    yield "{}\n";
    for (;;) yield chunk;
  }, child.stdin).catch(() => {});
  const [stderr, [code]] = await Promise.all([readText(child.stderr), once(child, "exit")]);
  expect({ code, stderr }).toEqual({ code: 1, stderr: expect.stringContaining(message) });
});
