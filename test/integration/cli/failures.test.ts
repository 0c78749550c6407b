import { expect, test } from "vitest";
import { runCli } from "../../support/processes.ts";
import { readAllEvents } from "../../support/rig.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { runInProcess, startCliRig } from "./run-in-process.ts";

const SUBMIT = "submit --tenant acme --pipeline sync";
/** A single line with optional hints in parentheses, which excludes a stack trace. */
const ONE_LINE_ERROR = /^error.*\n(\(.*\)\n)*$/;

const FAILURES: [line: string, code: number, message: RegExp][] = [
  ["quue", 2, /Did you mean queue/],
  ["queue --colour", 2, /unknown option/],
  ["queue --limit ten", 2, /a non-negative integer/],
  ["queue --limit 0", 2, /a positive integer/],
  ["queue --watch --at 1", 2, /cannot be used with/],
  ["submit --tenant acme", 2, /--pipeline/],
  [`${SUBMIT} --input {n:1}`, 2, /not JSON/],
  [`${SUBMIT} --delay 30`, 2, /with its unit/],
  [`${SUBMIT} --class urgent`, 2, /interactive, batch/],
  ["events --since 2027-01-31T09:00", 2, /with its zone/],
  ["events --type Queued", 2, /ExecutionQueued/],
  ["execution show e", 2, /--tenant/],
  ["cancel --tenant acme", 2, /--all/],
  ["cancel --all", 2, /--all-tenants/],
  ["pool set etl --weight 2", 2, /needs --tenant/],
  ["pool set etl --reset", 2, /--reset needs --tenant/],
  ["dev --nats-port 70000", 2, /65535/],
  ["queue --pool other", 1, /\(pool_not_found\).*"other"/],
  [`${SUBMIT} --pool other`, 1, /\(pool_not_found\)/],
  ["submit --tenant stranger --pipeline sync", 1, /\(forbidden\)/],
  [`${SUBMIT} --input '{"id":9007199254740993}'`, 1, /input\.id: .*too large to keep exactly/],
  [`${SUBMIT} --file no-such-file.jsonl`, 1, /no such file.*no-such-file\.jsonl/],
  ["execution show e --tenant acme", 1, /\(not_found\)/],
  ["retry e --tenant acme", 1, /\(not_found\)/],
  ["drain nobody", 1, /\(not_found\)/],
  ["schedule remove s --tenant acme", 1, /\(not_found\)/],
  ["state get n --tenant acme --instance i", 1, /\(not_found\)/],
  ["pool set etl --heartbeat 1h", 1, /heartbeatMs/],
];

test("a usage error exits with 2 and a rejection with 1; each prints a one-line reason, and changes nothing", async () => {
  const { pool } = await startCliRig({ borrowers: ["acme"] });
  const eventsBefore = await readAllEvents(pool);
  for (const [line, code, message] of FAILURES) {
    const failure = await runInProcess(line);
    expect.soft(failure, line).toEqual({ code, stdout: "", stderr: expect.stringMatching(message) });
    expect.soft(failure.stderr, line).toMatch(ONE_LINE_ERROR);
  }
  expect(await readAllEvents(pool)).toEqual(eventsBefore);
});

test("the error states which of the settings, the token, the controller and the broker is missing", async () => {
  const { broker, stopController } = await startCliRig();
  const readFailure = async (env: Record<string, string>) => {
    const { code, stdout, stderr } = await runCli(["queue"], { env, cwd: createTempDir() });
    expect([code, stdout, `${stderr}\n`]).toEqual([1, "", expect.stringMatching(ONE_LINE_ERROR)]);
    return stderr;
  };
  expect(await readFailure({})).toMatch(/no \.leasehold\/env; start `leasehold dev`/);
  expect(await readFailure({ ...broker.env, LEASEHOLD_NATS_TOKEN: "wrong" })).toMatch(/rejected the credentials/);
  await stopController();
  expect(await readFailure(broker.env)).toMatch(/no controller is running/);
  await broker.kill();
  expect(await readFailure(broker.env)).toMatch(/cannot reach NATS/);
  expect((await runCli(["quue"])).code).toBe(2);
});
