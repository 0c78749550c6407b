import { startMember } from "leasehold/member";
import { AckPolicy, jetstream, jetstreamManager } from "@nats-io/jetstream";
import { expect, onTestFinished, test } from "vitest";
import { startServer } from "../../../src/server/main.ts";
import { operations } from "../../../src/protocol/operations.ts";
import { waitForAbort, readAllEvents, testLog } from "../../support/rig.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { startSecuredPool } from "./secured-broker.ts";

/** As a subject, this id would be a wildcard for every tenant. */
const OTHER_TENANT_ID = "*";
const OTHER_SUBJECT = "leasehold.v1.etl.tenant.%2A";
const OTHER_INBOX = "leasehold.inbox.tenant.%2A";

test("a tenant cannot read, cancel or subscribe to another's work or state", async () => {
  const flags = ["--tenant", "acme", "--tenant", OTHER_TENANT_ID, "--pool", "etl", "--process", "etl"];
  const { getConnection, pool, connectPool, connectRawClient } = await startSecuredPool(...flags);
  const other = await connectRawClient("tenant", OTHER_TENANT_ID);
  const subjects = [">", "leasehold.>", "leasehold.v1.etl.tenant.*", "leasehold.inbox.tenant.acme.>", "_INBOX.>"];
  subjects.push("leasehold.inbox.tenant.*.>", "leasehold.events.etl.>", "leasehold.v1.etl.push.*");
  const received = subjects.map(other.collectMessages);
  await expect.poll(() => other.deniedSubjects).toEqual(subjects);

  const member = await startMember({
    ...getConnection("process", "etl"),
    pool: "etl",
    async work({ tenantId, state, signal }) {
      if (tenantId !== "acme") return;
      await state.set("cursor", "acme's");
      await waitForAbort(signal);
    },
  });
  onTestFinished(() => member.close());
  const acme = await connectPool({ ...getConnection("tenant", "acme"), tenantId: "acme" });
  const ref = await acme.submit({ tenantId: "acme", executionId: "running", pipeline: "acme's", instance: "shop" });
  await acme.submit({ tenantId: "acme", executionId: "waiting", pipeline: "acme's", input: "acme's" });
  await acme.ensureContainer({ tenantId: "acme", containerId: "c", metadata: "acme's" });
  await acme.ensureSchedule({ tenantId: "acme", scheduleId: "s", cron: "0 0 29 2 *", submit: { pipeline: "acme's" } });
  await expect.poll(() => acme.state({ tenantId: "acme", instance: "shop" })).toHaveLength(1);
  const eventsBefore = await readAllEvents(pool);

  const sendRequest = (body: object) => other.sendRequest(OTHER_SUBJECT, body, OTHER_INBOX);
  for (const op of Object.keys(operations)) {
    expect(await sendRequest({ op, ...ref }), op).toMatchObject({ ok: false, error: { code: "forbidden" } });
  }
  expect(await sendRequest({ op: "results", refs: [{ tenantId: "acme", executionId: "running" }] })).toMatchObject({
    error: { code: "forbidden" },
  });
  // Without `tenantId`, the same ids refer to the caller's tenant.
  for (const executionId of ["running", "waiting"]) {
    for (const op of ["cancel", "interrupt", "retry"])
      expect((await sendRequest({ op, executionId })).result).toBe("not_found");
    for (const op of ["execution", "input"])
      expect((await sendRequest({ op, executionId })).error.code).toBe("not_found");
  }
  expect((await sendRequest({ op: "removeSchedule", scheduleId: "s" })).result).toBe("not_found");
  for (const op of ["executions", "queue", "schedules", "usage", "containers"]) {
    expect((await sendRequest({ op })).result.entries, op).toEqual([]);
  }
  expect((await sendRequest({ op: "state", instance: "shop" })).result.entries).toEqual([]);
  expect((await sendRequest({ op: "events", payloads: true })).result.events).toEqual([]);

  // The broker denies every other subject, which the SDK reports as `forbidden`.
  for (const [tenantId, poolName] of [
    ["acme", "etl"],
    [undefined, "etl"],
    [OTHER_TENANT_ID, "another"],
  ]) {
    const impersonator = await connectPool({ ...getConnection("tenant", OTHER_TENANT_ID), tenantId }, poolName);
    await expect(impersonator.cancel({ tenantId: "acme", executionId: "waiting" })).rejects.toMatchObject({
      code: "forbidden",
    });
  }
  const deniedPublishes = [
    "leasehold.v1.etl.member.m1",
    "leasehold.v1.etl.beacon",
    "leasehold.v1.etl.leader",
    "$JS.API.INFO",
  ];
  for (const subject of deniedPublishes) other.publishRequest(subject, {});
  await expect.poll(() => other.deniedSubjects.slice(subjects.length)).toEqual(deniedPublishes);
  expect(await readAllEvents(pool)).toEqual(eventsBefore);
  expect(received.flat()).toEqual([]);

  // Its own entries and events name no other tenant, although a request from acme triggered its grant.
  const ownPool = await connectPool({ ...getConnection("tenant", OTHER_TENANT_ID), tenantId: OTHER_TENANT_ID });
  const ownRef = await ownPool.submit({ tenantId: OTHER_TENANT_ID, pipeline: "own" });
  const queuedViews = [await sendRequest({ op: "queue", explain: true }), await ownPool.execution(ownRef)];
  expect(queuedViews).toMatchObject([{ result: { entries: [{ tenantsAheadInRotation: 1 }] } }, { status: "queued" }]);
  expect(JSON.stringify(queuedViews)).not.toContain("acme");
  await acme.cancel({ tenantId: "acme", executionId: "waiting" });
  await acme.interrupt(ref);
  expect(await ownPool.result(ownRef)).toMatchObject({ status: "completed" });
  const events = await readAllEvents(ownPool, { payloads: true });
  expect(events.map(({ type }) => type)).toEqual(["ExecutionQueued", "LeaseGranted", "LeaseReleased"]);
  expect(JSON.stringify(events)).not.toContain("acme");

  expect(await ownPool.removeContainer({ tenantId: OTHER_TENANT_ID, containerId: "c" })).toBe("not_found");
  expect(await acme.containers()).toHaveLength(1);
});

test("a process cannot release or write for another", async () => {
  const { pool, connectRawClient } = await startSecuredPool(
    "--process",
    "etl/m1",
    "--process",
    "etl/m2",
    "--process",
    "another",
  );
  const [m1, m2, otherPoolProcess] = [
    await connectRawClient("process", "etl/m1"),
    await connectRawClient("process", "etl/m2"),
    await connectRawClient("process", "another"),
  ];
  const sendRequest = (process: typeof m1, id: string, body: object) =>
    process.sendRequest(
      `leasehold.v1.etl.member.${id}`,
      { incarnation: "i1", ...body },
      `leasehold.inbox.member.etl.${id}`,
    );
  const ref = await pool.submit({ tenantId: "acme", pipeline: "sync", instance: "shop" });
  const { token } = (await sendRequest(m1, "m1", { op: "register" })).result.grants[0];
  await sendRequest(m2, "m2", { op: "register" });
  const eventsBefore = await readAllEvents(pool);

  // Both have the same incarnation, so only the subject distinguishes them.
  const calls = [
    { op: "release", outcome: "completed" },
    { op: "commit", sequence: 1, state: { cursor: "m2" } },
    { op: "commit", submit: [{ executionId: "e", pipeline: "sync" }] },
    { op: "getState", name: "cursor" },
    { op: "listState" },
    { op: "extend", ttlMs: 1 },
    { op: "progress", sequence: 1, progress: 1 },
  ];
  for (const call of calls)
    expect((await sendRequest(m2, "m2", { ...call, token })).error.code, call.op).toBe("lease_lost");
  expect((await sendRequest(m2, "m2", { op: "cancel", ...ref })).error.code).toBe("forbidden");

  const [deniedPublishes, deniedSubscriptions] = [
    [
      "leasehold.v1.etl.member.m1",
      "leasehold.v1.etl.push.m1",
      "leasehold.v1.etl.admin",
      "leasehold.v1.etl.tenant.acme",
    ],
    ["leasehold.v1.etl.push.m1", "leasehold.inbox.member.etl.m1.>"],
  ];
  for (const process of [m2, otherPoolProcess]) {
    for (const subject of deniedPublishes)
      process.publishRequest(subject, { op: "release", incarnation: "i1", token, outcome: "failed" });
    deniedSubscriptions.forEach(process.collectMessages);
    await expect.poll(() => process.deniedSubjects).toEqual([...deniedPublishes, ...deniedSubscriptions]);
  }
  expect(await readAllEvents(pool)).toEqual(eventsBefore);

  await sendRequest(m1, "m1", { op: "release", token, outcome: "completed", output: "m1" });
  expect(await pool.result(ref)).toMatchObject({ status: "completed", output: "m1" });
});

test("a reply subject that is malformed or outside the caller's inbox gets no reply", async () => {
  const { pool, connectRawClient } = await startSecuredPool("--tenant", "a", "--process", "etl/m1");
  const observer = await connectRawClient("controller");
  const targets = ["leasehold.inbox.tenant.b.r", "leasehold.inbox.tenant.ab.r", "leasehold.inbox.admin.r"];
  targets.push("leasehold.inbox.member.etl.m10.r", "leasehold.inbox.member.other.m1.r", "leasehold.v1.etl.push.m2");
  const received = targets.map(observer.collectMessages);
  const operator = await connectRawClient("operator");
  received.push(operator.collectMessages("_INBOX.r"));
  await Promise.all([observer.nats.flush(), operator.nats.flush()]);
  const eventsBefore = await readAllEvents(pool);

  const callers = [
    [await connectRawClient("tenant", "a"), "tenant.a", "tenant.a", { op: "submit", pipeline: "sync" }],
    [await connectRawClient("process", "etl/m1"), "member.m1", "member.etl.m1", { op: "register", incarnation: "i1" }],
  ] as const;
  for (const [caller, subject, inbox, request] of callers) {
    const malformedSubjects = [`leasehold.inbox.${inbox}..r`, `leasehold.inbox.${inbox}.r.`];
    for (const reply of [...targets, "_INBOX.r", ...malformedSubjects]) {
      for (const body of [request, { op: "unknown" }])
        caller.publishRequest(`leasehold.v1.etl.${subject}`, body, reply);
    }
    await caller.sendRequest(`leasehold.v1.etl.${subject}`, { op: "unknown" }, `leasehold.inbox.${inbox}`);
  }
  // The loop processes this read after all of the requests above.
  expect(await readAllEvents(pool)).toEqual(eventsBefore);
  await Promise.all([observer.nats.flush(), operator.nats.flush()]);
  expect(received.flat()).toEqual([]);
});

test("a subscriber follows one pool's events, live or through its consumer, and reaches nothing else", async () => {
  const { pool, connectRawClient } = await startSecuredPool(
    "--subscriber",
    "etl/billing",
    "--subscriber",
    "etl/alerts",
  );
  const [operator, billing] = [await connectRawClient("operator"), await connectRawClient("subscriber", "etl/billing")];
  const liveMessages = billing.collectMessages("leasehold.events.etl.ExecutionQueued.*");
  await billing.nats.flush();
  await pool.submit({ tenantId: "acme", executionId: "e1", pipeline: "sync" });
  await expect.poll(() => liveMessages).toEqual([expect.stringContaining('"e1"')]);

  const { consumers } = await jetstreamManager(operator.nats);
  await consumers.add("LEASEHOLD_EVENTS_etl", { durable_name: "billing", ack_policy: AckPolicy.Explicit });
  const consumer = await jetstream(billing.nats, { apiPrefix: "leasehold.jetstream" }).consumers.get(
    "LEASEHOLD_EVENTS_etl",
    "billing",
  );
  const types = [];
  for await (const message of await consumer.fetch({ max_messages: 3 })) {
    types.push(message.subject.split(".")[3]);
    await message.ackAck();
  }
  expect(types).toEqual(["PoolCreated", "ControllerElected", expect.any(String)]);
  expect((await consumer.info()).ack_floor.stream_seq).toBe(3);

  // If JetStream shared the controller's account, its reply to this would be published on the admin subject.
  const adminMessages = (await connectRawClient("controller")).collectMessages("leasehold.v1.etl.admin");
  billing.publishRequest(
    "leasehold.jetstream.CONSUMER.INFO.LEASEHOLD_EVENTS_etl.billing",
    {},
    "leasehold.v1.etl.admin",
  );
  const deniedPublishes = [
    "leasehold.v1.etl.admin",
    "leasehold.events.etl.LeaseReleased.acme",
    "leasehold.jetstream.CONSUMER.MSG.NEXT.LEASEHOLD_EVENTS_etl.alerts",
    "$JS.API.CONSUMER.CREATE.LEASEHOLD_EVENTS_etl",
    "$JS.API.STREAM.PURGE.LEASEHOLD_EVENTS_etl",
  ];
  for (const subject of deniedPublishes) billing.publishRequest(subject, {});
  billing.collectMessages("leasehold.events.another.>");
  await expect.poll(() => billing.deniedSubjects).toEqual([...deniedPublishes, "leasehold.events.another.>"]);
  await consumer.info();
  await pool.info();
  await expect.poll(() => adminMessages).toEqual([expect.stringContaining('"op":"pool"')]);
});

test("a controller under another user's key fails to start", async () => {
  const { getConnection } = await startSecuredPool();
  const startup = startServer({ connection: getConnection("operator"), dataDir: createTempDir(), log: testLog });
  await expect(startup).rejects.toThrow(/does not let this user be a controller/);
});
