// A sequence of operator commands, during which the controller is killed.
import { NonRetryable, RetryAfter } from "leasehold/member";
import { expect, test } from "vitest";
import { startCluster } from "../../support/cluster.ts";
import { createSubmission } from "../../support/gated-work.ts";
import { runCli } from "../../support/processes.ts";
import { waitForAbort, readAllEvents } from "../../support/rig.ts";

test("schedules, deduplication, throttling, delays, progress, state writes and deadlines survive a failover and a restart", async () => {
  const cluster = await startCluster("SQLite", { maxLostLeases: 1 });
  const { pool, connection, dataDir } = cluster;
  const [leader, standby] = [await cluster.addLeader(), await cluster.addController()];
  const env = {
    LEASEHOLD_NATS_URL: connection.servers,
    LEASEHOLD_NATS_TOKEN: connection.token,
    LEASEHOLD_ACTOR: "ops",
  };
  const tryCli = (commandLine: string) => runCli([...commandLine.split(" "), "--json"], { env });
  const runCliJson = async (commandLine: string) => {
    const { code, stdout, stderr } = await tryCli(commandLine);
    expect(code, stderr).toBe(0);
    return JSON.parse(stdout);
  };
  const dedupeCommand = "submit --tenant paused --pipeline sync --dedupe-key shop";
  const setStateCommand = "state set cursor 7 --tenant acme --instance shop";

  await Promise.all([
    runCliJson("pause --tenant paused --reason outage"),
    runCliJson("pool set --tenant-defaults --rate-limit 1/1h --retry-backoff 1h --max-retry-backoff 1h --retries 1"),
    runCliJson("schedule ensure nightly --tenant acme --pipeline sync --cron @yearly --time-zone Asia/Tokyo"),
    runCliJson(setStateCommand),
  ]);
  await pool.configure({ tenants: { acme: { rateLimit: { max: 100, perMs: 1 } } } });
  await pool.ensureSchedule({ tenantId: "paused", scheduleId: "often", everyMs: 200, submit: { pipeline: "tick" } });
  const dedupeRef = await runCliJson(dedupeCommand);
  const member = await cluster.startMember({
    slots: 2,
    // Its deadline passes while no controller runs, and the release must wait for the next one.
    closeGraceMs: 60_000,
    async work({ executionId, attempt, progress, signal, state }) {
      if (executionId === "later") throw new RetryAfter(3_600_000);
      if (executionId === "flaky") throw new Error("try again");
      if (executionId === "fatal" && attempt === 1) throw new NonRetryable("closed");
      if (executionId !== "long") return;
      progress({ from: await state.get("cursor") });
      await waitForAbort(signal);
      signal.throwIfAborted();
    },
  });
  await pool.submit({ ...createSubmission("long"), instance: "shop" });
  for (const id of ["later", "flaky", "fatal"]) await pool.submit(createSubmission(id));
  for (const id of ["first", "second"]) await pool.submit(createSubmission(id, "limited"));
  const getSnapshot = async () => {
    const { entries } = await pool.executions();
    const schedule = (await pool.schedules({ tenantId: "acme" }))[0];
    return { schedule, ...Object.fromEntries(entries.map((entry) => [entry.executionId, entry])) };
  };
  await expect.poll(getSnapshot).toMatchObject({
    schedule: { nextTickAtUtc: expect.stringContaining("-12-31T15:00:00") },
    long: { status: "leased", progress: { from: "7" } },
    later: { status: "scheduled" },
    flaky: { status: "scheduled" },
    fatal: { status: "failed" },
    first: { status: "completed" },
    second: { blockedBy: "rate_limited" },
    [dedupeRef.executionId]: { blockedBy: "tenant_paused" },
  });
  await expect.poll(() => pool.schedules({ tenantId: "paused" })).toMatchObject([{ lastSkipped: "unfinished" }]);
  const before = await getSnapshot();

  await leader.kill();
  expect(await getSnapshot()).toEqual(before);
  await standby.kill();
  await cluster.addController();
  expect(await getSnapshot()).toEqual(before);

  const [joined, queue, shown, rejected, schedules] = await Promise.all([
    runCliJson(`${dedupeCommand} --class interactive`),
    runCliJson("queue --explain --tenant limited"),
    runCliJson("execution show long --tenant acme"),
    tryCli(setStateCommand),
    runCliJson("schedule list --tenant paused"),
  ]);
  expect(joined).toEqual({ ...dedupeRef, duplicate: true });
  expect(await pool.execution(dedupeRef)).toMatchObject({ executionClass: 0 });
  expect(queue.entries).toMatchObject([{ executionId: "second", blockedBy: "rate_limited" }]);
  expect(shown.progress).toEqual({ from: "7" });
  expect(rejected).toMatchObject({ code: 1, stderr: expect.stringContaining("is leased") });
  expect(schedules).toMatchObject([{ scheduleId: "often", lastSkipped: "unfinished" }]);

  const [cancelled, retried] = await Promise.all([
    runCliJson("cancel --all --tenant acme --status scheduled"),
    runCliJson("retry --all-tenants"),
    runCliJson("pool set --tenant-defaults --rate-limit default"),
    runCliJson("resume --tenant paused"),
    runCliJson("schedule remove often --tenant paused"),
  ]);
  expect([cancelled, retried]).toEqual([{ cancelled: 2 }, { retried: 1 }]);
  for (const ref of [dedupeRef, createSubmission("fatal"), createSubmission("second", "limited")]) {
    expect(await pool.result(ref)).toMatchObject({ status: "completed" });
  }

  await runCliJson(`drain ${member.memberId} --deadline 500ms`);
  await (await cluster.findLeader()).kill();
  await cluster.addController();
  await member.closed();
  expect(await pool.execution(createSubmission("long"))).toMatchObject({ status: "queued", error: null });
  const operatorEvents = await readAllEvents(pool, {
    types: ["LeasingPaused", "StateSet", "ScheduleRemoved", "ExecutionRetried"],
  });
  expect(operatorEvents.map(({ actor }) => actor.name)).toEqual(["ops", "ops", "ops", "ops"]);
  expect(await runCliJson(`audit verify --data ${dataDir}`)).toMatchObject({ ok: true });
});
