import { userInfo } from "node:os";
import { expect, test } from "vitest";
import { createGatedWork, createSubmission } from "../../support/gated-work.ts";
import { waitForAbort, readAllEvents } from "../../support/rig.ts";
import { runForJson, runInProcess, runForLines, startCliRig, runForTable } from "./run-in-process.ts";

const SUBMIT = "submit --tenant acme --pipeline sync";

test("pool set --reset resets the settings of a tenant that are not specified", async () => {
  await startCliRig();
  await runForLines("pool set etl --tenant a --tenant b --tenant c --weight 3 --max-concurrent 2 --pool-keys crm");
  await runForLines("pool set etl --tenant a --reset");
  await runForLines("pool set etl --tenant b --reset --weight 2");
  expect((await runForJson("pool show etl")).tenants).toMatchObject([
    { tenantId: "b", weight: 2, maxConcurrent: null, poolKeys: [] },
    { tenantId: "c", weight: 3, maxConcurrent: 2, poolKeys: ["crm"] },
  ]);
});

test("pool set creates, merges and resets, and pool show and pool list print the result", async () => {
  await startCliRig();
  await runForLines("pool set crm --retries 2 --lease-ttl 1.5h --lender own --borrower a,b --borrower c");
  await runForLines("pool set crm --tenant a,b --weight 3 --max-concurrent 2 --rate-limit 100/5m");
  await runForLines("pool set crm --retries default --no-lender --tenant a,b --max-concurrent default");
  expect(await runForJson("pool show crm")).toMatchObject({
    settings: { retries: 0, leaseTtlMs: 5_400_000, lender: null, borrowers: ["a,b", "c"] },
    tenants: [{ tenantId: "a,b", weight: 3, maxConcurrent: null, rateLimit: { max: 100, perMs: 300_000 } }],
  });
  expect((await runForLines("pool show crm")).join("\n")).toMatch(
    /^lease-ttl +90m$[^]*^a,b +3 +- +1000000 +1GiB +100\/5m +- +-$/m,
  );

  await runForLines("submit --pool crm --tenant c --pipeline sync");
  expect(await runForTable("pool list")).toMatchObject([
    { POOL: "crm", QUEUED: "1" },
    { POOL: "etl", QUEUED: "0" },
  ]);
  expect(await runForJson("pool list")).toMatchObject([{ pool: "crm" }, { pool: "etl" }]);
  expect(await runInProcess("queue")).toMatchObject({ code: 2, stderr: "error: --pool: choose one of crm, etl\n" });
});

test("submit forwards each flag, prints the id, and records the actor", async () => {
  const { pool } = await startCliRig();
  const flags = "--id e --input '[1,null]' --class interactive --instance shop --pool-key k --pipeline-name Orders";
  expect(await runInProcess(`${SUBMIT} ${flags} --delay 1h`)).toEqual({ code: 0, stdout: "e\n", stderr: "" });
  expect(await runForJson(`${SUBMIT} ${flags} --delay 1h`)).toEqual({
    tenantId: "acme",
    executionId: "e",
    duplicate: true,
  });
  expect(await runForJson("execution show e --tenant acme")).toMatchObject({
    status: "scheduled",
    input: [1, null],
    executionClass: 0,
    instance: "shop",
    poolKey: "k",
    pipelineName: "Orders",
  });
  await runForLines(`${SUBMIT} --actor ada`);
  const actors = (await readAllEvents(pool, { tenantId: "acme" })).map(({ actor }) => actor.name);
  expect(actors).toEqual([userInfo().username, "ada"]);
});

test("submit --wait prints the output or the failure, as do execution list and execution show", async () => {
  const { startMember } = await startCliRig();
  await startMember({ work: ({ input }) => input ?? Promise.reject(new Error("no input")) });
  expect(JSON.parse((await runForLines(`${SUBMIT} --id good --input '{"n":1}' --wait`)).join(""))).toEqual({ n: 1 });
  expect(await runInProcess(`${SUBMIT} --id bad --wait`)).toEqual({
    code: 1,
    stdout: "",
    stderr: "bad: failed (work_failed): no input\n",
  });

  expect(await runForTable("execution list")).toMatchObject([
    { EXECUTION: "good", STATUS: "completed", ATTEMPTS: "1", ERROR: "-" },
    { EXECUTION: "bad", STATUS: "failed", ERROR: "no input" },
  ]);
  expect(await runForJson("execution list --status failed")).toMatchObject({
    entries: [{ executionId: "bad" }],
    next: null,
  });
  expect(await runForLines("execution show good --tenant acme")).toContainEqual(
    expect.stringMatching(/^output +{"n":1}$/),
  );
  expect(await runForLines("execution show bad --tenant acme")).toContain("  Error: no input");
  expect(await runForTable("usage")).toMatchObject([{ TENANT: "acme", LEASES: "2" }]);
});

test("queue shows running executions and both positions, a page at a time, now or in the past", async () => {
  const { pool, startMember, dataDir } = await startCliRig();
  await startMember({ memberId: "m", work: ({ signal }) => waitForAbort(signal) });
  for (const id of ["a1", "a2", "a3", "b1"]) await pool.submit(createSubmission(id, id[0]));
  const rows = await runForTable("queue");
  expect(rows.map((row) => [row.EXECUTION, row["TENANTS AHEAD"], row.POSITION, row["LEASED ON"]].join(" "))).toEqual([
    "a1 0 0 m",
    "a2 0 1 -",
    "a3 0 2 -",
    "b1 1 1 -",
  ]);
  expect(await runForJson("queue")).toEqual(await pool.queue());
  expect(await runForTable("queue --tenant b")).toEqual(rows.slice(3));
  const [, next] = /--after (\S+)/.exec((await runInProcess("queue --limit 3")).stderr)!;
  expect(await runForTable("queue --after", next!)).toEqual(rows.slice(3));

  const { position } = await pool.info();
  await pool.cancel(createSubmission("a2", "a"));
  expect(await runForTable(`queue --at ${position} --data`, dataDir)).toEqual(rows);
});

test("cancel, interrupt and retry print their result, and exit with 1 on a rejection", async () => {
  const { pool, startMember } = await startCliRig();
  const gate = createGatedWork();
  await startMember({ work: gate.work });
  for (const id of ["running", "w1", "w2", "w3"]) await pool.submit(createSubmission(id));
  const run = await gate.waitForStart();
  expect(await runInProcess("cancel running w1 --tenant acme")).toMatchObject({
    code: 1,
    stdout: "w1: cancelled\n",
    stderr: expect.stringMatching(/^error \(already_leased\): running: .*interrupt/),
  });
  expect(await runInProcess("interrupt w2 --tenant acme")).toMatchObject({ code: 1, stdout: "" });
  expect(await runForJson("cancel --all --tenant acme")).toEqual({ cancelled: 2 });

  expect(await runForLines("interrupt running --tenant acme")).toEqual(["running: interrupted"]);
  await waitForAbort(run.lease.signal);
  run.fail(run.lease.signal.reason);
  expect((await pool.result(createSubmission("running"))).status).toBe("cancelled");
  expect(await runForJson("retry w1 --tenant acme")).toEqual([
    { tenantId: "acme", executionId: "w1", result: "retried" },
  ]);
  expect((await gate.waitForStart(2)).lease.executionId).toBe("w1");
  expect(await runForLines("retry --all-tenants --status cancelled")).toEqual(["3 retried"]);
});

test("members lists each member's lease, and drain reaches the process", async () => {
  const { pool, startMember } = await startCliRig();
  const gate = createGatedWork();
  const handle = await startMember({ memberId: "m", work: gate.work });
  await pool.submit(createSubmission("e"));
  const run = await gate.waitForStart();
  expect(await runForJson("members")).toMatchObject([{ memberId: "m", role: "member", status: "leased" }]);
  expect(await runForLines("drain m --reason 'new kernel'")).toEqual(["m: draining"]);
  expect(await runForTable("members")).toMatchObject([
    { STATUS: "draining: new kernel", TENANT: "acme", EXECUTION: "e" },
  ]);
  run.finish();
  await handle.closed();
  expect([handle.drainReason, await runForTable("members")]).toEqual(["new kernel", []]);
});

test("pause, resume and schedule", async () => {
  const { pool } = await startCliRig();
  await pool.submit(createSubmission("e"));
  expect(await runForLines("pause --tenant acme")).toEqual(['tenant "acme": paused']);
  expect((await runForTable("queue"))[0]!["BLOCKED BY"]).toMatch(/paused/);
  expect(await runForJson("resume --tenant acme")).toEqual({ pool: "etl", tenantId: "acme", result: "resumed" });

  await runForLines(
    "schedule ensure nightly --tenant acme --pipeline sync --cron '0 6 1 1 *' --time-zone Europe/Berlin",
  );
  expect(await runForTable("schedule list")).toMatchObject([
    { SCHEDULE: "nightly", WHEN: "0 6 1 1 * (Europe/Berlin)" },
  ]);
  expect(await runForLines("schedule remove nightly --tenant acme")).toEqual(["nightly: removed"]);
  expect(await runForJson("schedule list")).toEqual([]);
});

test("container and state", async () => {
  await startCliRig();
  await runForLines(`container ensure poller --tenant acme --metadata '{"table":"orders"}'`);
  expect(await runForTable("container list")).toMatchObject([{ CONTAINER: "poller", METADATA: '{"table":"orders"}' }]);
  expect(await runForLines("container remove poller --tenant acme")).toEqual(["poller: removed"]);
  expect(await runForJson("container list")).toEqual([]);
  expect((await runInProcess("container remove poller --tenant acme")).code).toBe(1);

  const shop = "--tenant acme --instance shop";
  await runForLines(`state set cursor 42 ${shop}`);
  expect(await runForLines(`state get cursor ${shop}`)).toEqual(["42"]);
  expect(await runForTable(`state list ${shop}`)).toEqual([{ NAME: "cursor", VALUE: "42" }]);
  await runForLines(`state delete cursor ${shop}`);
  expect(await runForJson(`state list ${shop}`)).toEqual([]);
});

test("events prints one line per event, with payloads only on request", async () => {
  const { pool } = await startCliRig();
  await pool.submit({ ...createSubmission("e"), input: "two words" });
  await pool.cancel(createSubmission("e"));
  const [queued, ...others] = await runForLines("events --type ExecutionQueued");
  expect([queued, others]).toEqual([expect.stringMatching(/^ +3 +\S+Z +ExecutionQueued +.*executionId=e /), []]);
  expect(queued).not.toContain("two words");
  expect((await runForLines("events --tenant acme --payloads"))[0]).toContain('input="two words"');
  const events = (await runForLines("events --json")).map((line) => JSON.parse(line));
  expect(events).toEqual(await readAllEvents(pool));
  expect(await runForJson("events --after", events.at(-2).cursor)).toEqual(events.at(-1));
});

test("user strings cannot inject terminal escapes or newlines, and are unchanged in JSON", async () => {
  const { pool, startMember } = await startCliRig();
  const unsafeString = "a\u001b[2J\u009b31m\nFORGED\r\u202e\u2028";
  const tenantId = "t\u202e";
  await startMember({
    memberId: "m",
    work: () => Promise.reject(Object.assign(new Error(unsafeString), { stack: "\u001b[2J" })),
  });
  await pool.result(await pool.submit({ ...createSubmission("e", tenantId), input: unsafeString }));
  await pool.submit({ ...createSubmission("waiting", tenantId), poolKey: "k" });
  await pool.setState({ tenantId, instance: "i", name: "n", value: unsafeString });
  await pool.ensureContainer({ tenantId, containerId: "c", metadata: unsafeString });

  const commands = ["queue", "execution list", "execution show e", "container list", "events --payloads", "usage"];
  for (const command of [...commands, "state list --instance i", "state get n --instance i", "cancel e"]) {
    for (const format of ["", "--json"]) {
      const { stdout, stderr } = await runInProcess(`${command} ${format} --tenant`, tenantId);
      expect(stdout + stderr, command).toMatch(/\S/);
      expect((stdout + stderr).replaceAll(/\n(?!FORGED)/g, ""), command).not.toMatch(/[\p{Cc}\u202e\u2028]/u);
    }
  }
  expect(await runForJson("execution show e --tenant", tenantId)).toMatchObject({
    input: unsafeString,
    error: { message: unsafeString },
  });
  expect((await runInProcess("queue", "--\u001b[2J")).stderr).toContain("--\\u001b[2J");
});
