// A broker whose `max_payload` is below the 1 MiB that the other limits assume.
import { jetstreamManager } from "@nats-io/jetstream";
import { connect } from "leasehold";
import { startMember, startWorker } from "leasehold/member";
import type { MemberOptions } from "leasehold/member";
import { expect, onTestFinished, test } from "vitest";
import { startTestBroker } from "../../support/broker.ts";
import { startObservedController } from "../../support/observed-controller.ts";
import { runCli } from "../../support/processes.ts";
import { waitForAbort, readAllEvents } from "../../support/rig.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";
import { createTempDir } from "../../support/temp-dir.ts";

const KIB = 1024;
/** Three bytes for each character, so that a limit that counts characters is detected. */
const createContent = (bytes: number) => "€".repeat(bytes / 3);

async function startWithMaxPayload(maxPayloadBytes: number, options: { dataDir?: string; relay?: object } = {}) {
  const token = crypto.randomUUID();
  const broker = await startTestBroker(
    `authorization { token: "${token}" }\nmax_payload: ${maxPayloadBytes}\njetstream { store_dir: "${createTempDir()}" }`,
  );
  const connection = { servers: broker.url, token };
  const observed = await startObservedController({ connection, ...options });
  const client = await connect(connection);
  onTestFinished(() => client.close());
  const pool = client.pool("etl");
  await pool.configure({ retries: 0 });
  return {
    connection,
    observed,
    pool,
    async addMember(work: MemberOptions<any>["work"], slots = 1) {
      const member = await startMember({ ...connection, pool: "etl", closeGraceMs: 100, slots, work });
      onTestFinished(() => member.close());
      return member;
    },
    runExecution: async (input: unknown) => pool.result(await pool.submit({ tenantId: "acme", pipeline: "p", input })),
  };
}

test("an output that does not fit fails its execution after one run, and every smaller one arrives", async () => {
  const { pool, observed, addMember, runExecution } = await startWithMaxPayload(256 * KIB);
  await pool.configure({ retries: 3 });
  let runCount = 0;
  await addMember(({ input }) => ((runCount += 1), createContent(input)));

  for (const bytes of [300_000, 256 * KIB - 300]) {
    expect(await runExecution(bytes)).toMatchObject({
      status: "failed",
      attempts: 1,
      error: { code: "too_large", message: expect.stringMatching(/^output: .*max_payload \(262144\)/) },
    });
  }
  expect((await runExecution(239 * KIB)).output === createContent(239 * KIB)).toBe(true);
  expect(runCount).toBe(3);
  expect(observed.logLines.map(({ msg }) => msg)).toContainEqual(expect.stringContaining("max_payload (262144)"));
});

test("an error that does not fit is shortened, and keeps its code", async () => {
  const { addMember, runExecution } = await startWithMaxPayload(32 * KIB);
  await addMember(() => Promise.reject(Object.assign(new Error(createContent(30_000)), { code: "remote_failed" })));
  expect(await runExecution(null)).toMatchObject({
    status: "failed",
    attempts: 1,
    error: { code: "remote_failed", message: expect.stringMatching(/^€+$/) },
  });
});

test("an input, a child's input or a state value that could not be sent back is rejected", async () => {
  const { connection, pool, addMember } = await startWithMaxPayload(256 * KIB);
  const input = createContent(256 * KIB - 300);
  const submission = { tenantId: "acme", pipeline: "p", input };
  await expect(pool.submit(submission)).rejects.toMatchObject({ code: "too_large" });
  const { requestJson } = await connectPlainClient(connection);
  expect(await requestJson({ op: "submit", correlationId: "c1", ...submission })).toMatchObject({
    error: { code: "too_large" },
  });
  const nested = `{"op":"submit","correlationId":"c2","tenantId":"acme","pipeline":"p","input":${"[".repeat(125_000)}${"]".repeat(125_000)}}`;
  expect(await requestJson(nested)).toMatchObject({ error: { code: "too_large" } });

  await addMember((lease) =>
    Promise.all(
      [lease.state.set("cursor", input), lease.submit({ pipeline: "child", input })].map((call) =>
        call.catch(({ code }) => code),
      ),
    ),
  );
  const ref = await pool.submit({ tenantId: "acme", pipeline: "p", instance: "shop" });
  expect(await pool.result(ref)).toMatchObject({ output: ["too_large", "too_large"] });
});

test("pages, event pages, results and grants are split to fit", async () => {
  const { pool, addMember } = await startWithMaxPayload(128 * KIB);
  const content = createContent(50 * KIB);
  const names = ["a", "b", "c", "d", "e", "f"];
  const refs = [];
  for (const name of names) {
    await pool.setState({ tenantId: "acme", instance: "shop", name, value: content });
    await pool.ensureContainer({ tenantId: "acme", containerId: name, metadata: content });
    refs.push(await pool.submit({ tenantId: "acme", pipeline: "p", input: content }));
  }
  await addMember(({ input }) => input, 3);
  for (const ref of refs) await pool.result(ref);

  const results = await Promise.all(refs.map((ref) => pool.result(ref)));
  expect(results.map(({ output, attempts }) => output === content && attempts)).toEqual(names.map(() => 1));
  expect((await pool.state({ tenantId: "acme", instance: "shop" })).map(({ name }) => name)).toEqual(names);
  expect((await pool.containers()).map(({ containerId }) => containerId)).toEqual(names);
  const listedIds = [];
  for (let after: string | null | undefined; after !== null;) {
    const page = await pool.executions({ after });
    listedIds.push(...page.entries.map(({ executionId }) => executionId));
    after = page.next;
  }
  expect(listedIds).toEqual(refs.map(({ executionId }) => executionId));
  const events = await readAllEvents(pool, { payloads: true });
  expect(events.map(({ position }) => position)).toEqual(events.map((_, index) => index + 1));
  expect(events.filter(({ type }) => type === "LeaseReleased")).toHaveLength(names.length);
});

test("content stored under a higher max_payload fails or is reported, and blocks nothing else", async () => {
  const dataDir = createTempDir();
  const content = createContent(300_000);
  const before = await startWithMaxPayload(1024 * KIB, { dataDir });
  const member = await before.addMember(() => content);
  const largeOutput = await before.runExecution(null);
  await member.close();
  const refs = [];
  // The first is offered in the reply to a registration, and the third in the reply to a release.
  for (const input of [content, "small", content, "small"]) {
    refs.push(await before.pool.submit({ tenantId: "acme", pipeline: "p", input }));
  }
  await before.pool.ensureContainer({ tenantId: "acme", containerId: "large", metadata: content });
  await before.pool.ensureContainer({ tenantId: "acme", containerId: "small" });
  await before.observed.close();

  const { connection, pool, observed, addMember } = await startWithMaxPayload(256 * KIB, {
    dataDir,
    relay: { payloads: true },
  });
  await addMember(({ input }) => input);
  const tooLarge = { status: "failed", attempts: 1, error: { code: "too_large" } };
  const completed = { status: "completed", output: "small" };
  const [largeResult, ...results] = await Promise.allSettled([largeOutput, ...refs].map((ref) => pool.result(ref)));
  expect(largeResult).toMatchObject({ reason: { code: "too_large" } });
  expect(results).toMatchObject([tooLarge, completed, tooLarge, completed].map((value) => ({ value })));

  const startedIds: string[] = [];
  const worker = await startWorker({
    ...connection,
    pool: "etl",
    run: ({ containerId, signal }) => (startedIds.push(containerId), waitForAbort(signal)),
  });
  onTestFinished(() => worker.close());
  await expect.poll(() => startedIds).toEqual(["small"]);
  await expect.poll(observed.listFaultKinds).toEqual(["container_undeliverable", "message_too_large"]);

  const { streams } = await jetstreamManager((await connectPlainClient(connection)).nats);
  const events = await readAllEvents(pool);
  await expect.poll(async () => (await streams.info("LEASEHOLD_EVENTS_etl")).state.last_seq).toBe(events.length);
  const getRelayed = async (executionId: string) => {
    const { position } = events.find(
      ({ type, data }) => type === "ExecutionQueued" && data.executionId === executionId,
    )!;
    return (await streams.getMessage("LEASEHOLD_EVENTS_etl", { seq: position }))!.json<any>();
  };
  expect(await getRelayed(refs[0].executionId)).toMatchObject({ payloadomitted: true });
  expect(await getRelayed(refs[1].executionId)).toMatchObject({ data: { payload: { input: "small" } } });
  expect(await runCli(["audit", "verify", "--pool", "etl", "--data", dataDir])).toMatchObject({ code: 0 });
});
