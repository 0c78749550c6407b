// Runs the example that uses no SDK against a real broker and controller. Every message between them must
// match the schemas that the package ships.
import { readdirSync, readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { fileURLToPath } from "node:url";
import { Ajv2020 } from "ajv/dist/2020.js";
import { expect, test } from "vitest";
import { startNode } from "../../support/processes.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";

const EXAMPLE_DIRECTORY = fileURLToPath(new URL("../../../examples/stock-member/", import.meta.url));
const MEMBER_ID = "zoë.west *>";
const FOREVER_MS = 3_600_000;
const submission = { tenantId: "acme", pipeline: "add", instance: "apples" };
const ajv = new Ajv2020({ validateFormats: false, allowUnionTypes: true });
const require = createRequire(import.meta.url);

function listSchemaViolations(file: string, value: unknown) {
  const validate = ajv.compile(require(`leasehold/schemas/${file}.json`));
  return validate(value) ? [] : [{ file, value, errors: validate.errors }];
}

async function startExampleRig(config = {}) {
  const rig = await startRig(config);
  const { nats } = await connectPlainClient(rig.connection);
  const [checkedSchemas, violations, opsByCorrelationId] = [
    new Set<string>(),
    [] as unknown[],
    new Map<string, string>(),
  ];
  const validateMessage = (file: string, value: unknown) => {
    checkedSchemas.add(file);
    violations.push(...listSchemaViolations(file, value));
  };
  const callback = (_, message) => {
    if (message.subject.startsWith("leasehold.inbox.controller.") || message.data.length === 0) return;
    for (const item of [message.json()].flat()) {
      if (message.subject.includes(".push.")) {
        validateMessage("push", item);
      } else if (item.op !== undefined) {
        opsByCorrelationId.set(item.correlationId, item.op);
        validateMessage(`requests/${item.op}`, item);
      } else {
        validateMessage(
          item.ok ? `results/${opsByCorrelationId.get(item.correlationId)}` : "error",
          item.result ?? item.error,
        );
      }
    }
  };
  // Not the leader's subject: a listener there would look to a new controller like the old one.
  for (const subject of ["v1.etl.admin", "v1.etl.*.*", "inbox.>"]) nats.subscribe(`leasehold.${subject}`, { callback });
  await nats.flush();
  const startExample = () => startNode([`${EXAMPLE_DIRECTORY}main.js`, "etl", MEMBER_ID], { env: rig.broker.env });
  const member = startExample();
  return {
    ...rig,
    member,
    startExample,
    runExecution: async (input: unknown) => rig.pool.result(await rig.pool.submit({ ...submission, input })),
    /** Resolves once the work has written its state and waits. */
    async startExecution(input: object, fields = {}, memberProcess = member) {
      const ref = await rig.pool.submit({ ...submission, input, ...fields });
      await memberProcess.waitForLine(new RegExp(`added for ${ref.executionId}`));
      return ref;
    },
    /** Also ends the message capture. */
    async expectSchemasToMatch(...files: string[]) {
      for (const event of await readAllEvents(rig.pool, { payloads: true }))
        validateMessage(`events/${event.type}`, event);
      await nats.drain();
      expect(violations).toEqual([]);
      expect([...checkedSchemas]).toEqual(expect.arrayContaining(files));
    },
  };
}

test("the example imports only Node.js modules, the NATS client and its own files", () => {
  const sources = readdirSync(EXAMPLE_DIRECTORY).filter((name) => name.endsWith(".js"));
  const imports = sources.flatMap((name) => [
    ...readFileSync(EXAMPLE_DIRECTORY + name, "utf8").matchAll(/from "(.*)"/g),
  ]);
  expect(imports.map(([, name]) => name).filter((name) => !/^(node:|\.\/\w+\.js$)/.test(name))).toEqual([
    "@nats-io/transport-node",
  ]);
});

test("the example runs work, keeps state, is interrupted, survives controller and broker restarts, and drains", async () => {
  const { pool, member, runExecution, startExecution, ...rig } = await startExampleRig({ heartbeatMs: 200 });
  const results = await Promise.all([1, 2, 3].map((add) => runExecution({ add })));
  expect(results.map(({ output }) => output)).toEqual([{ total: 1 }, { total: 3 }, { total: 6 }]);
  expect(await runExecution({ add: "1" })).toMatchObject({
    status: "failed",
    error: { message: "add must be a number" },
  });
  expect(await pool.members()).toMatchObject([{ memberId: MEMBER_ID, status: "idle" }]);

  const longRef = await startExecution({ waitMs: FOREVER_MS });
  await rig.stopController();
  await rig.startController();
  await expect.poll(() => readAllEvents(pool, { types: ["MemberResumed"] })).not.toEqual([]);
  expect(await pool.interrupt(longRef)).toBe("interrupted");
  expect(await pool.result(longRef)).toMatchObject({ status: "cancelled", attempts: 1 });
  await rig.expectSchemasToMatch("push", "error", "requests/resume", "results/commit", "results/release");

  // Its next state call, and its release, find no controller.
  const shortRef = await startExecution({ waitMs: 300 });
  await rig.stopController();
  await rig.broker.kill();
  await rig.broker.start();
  await rig.startController();
  expect(await pool.result(shortRef)).toMatchObject({ status: "completed", attempts: 1, output: { total: 8 } });

  const lastRef = await startExecution({ waitMs: 300 });
  await pool.drain(MEMBER_ID, "a deploy");
  const queuedRef = await pool.submit(submission);
  expect(await pool.result(lastRef)).toMatchObject({ status: "completed", attempts: 1 });
  expect([await member.exited, await pool.members()]).toEqual([0, []]);
  expect(await pool.execution(queuedRef)).toMatchObject({ status: "queued", attempts: 0 });
});

test("the example aborts a lost lease, requeues work at a drain deadline, expires a lease, and exits when superseded", async () => {
  const config = { heartbeatMs: 100, memberTimeoutMs: 1_000, maxLostLeases: 100 };
  const { pool, member, startExecution, startExample, ...rig } = await startExampleRig(config);
  const ref = await startExecution({ waitMs: FOREVER_MS });
  member.sendSignal("SIGSTOP");
  await expect.poll(() => pool.execution(ref)).toMatchObject({ status: "queued" });
  await pool.configure({ memberTimeoutMs: 30_000 });
  const attempts = member.stdout.length;
  member.sendSignal("SIGCONT");
  await expect.poll(() => member.stdout.length).toBeGreaterThan(attempts);
  await expect.poll(() => pool.execution(ref)).toMatchObject({ status: "leased" });
  expect(await pool.state({ tenantId: "acme", instance: "apples" })).toContainEqual({ name: "total", value: "1" });

  await pool.drain(MEMBER_ID, "a deploy", { deadlineMs: 0 });
  expect(await member.exited).toBe(0);
  expect((await readAllEvents(pool, { types: ["LeaseReleased"] })).at(-1)!.data.outcome).toBe("returned");
  await pool.cancel(ref);

  const first = startExample();
  await expect.poll(() => pool.members()).toHaveLength(1);
  const second = startExample();
  expect([await first.exited, first.stderr]).toEqual([1, [expect.stringMatching(/^superseded: /)]]);
  await pool.submit({ ...submission, input: { waitMs: FOREVER_MS }, leaseTtlMs: 200 });
  expect(await second.exited).toBe(0);
  await rig.expectSchemasToMatch("events/LeaseLost", "events/LeaseExpired", "requests/leave");
});

test("the schemas reject what the controller rejects", () => {
  const commit = { correlationId: "c", op: "commit", incarnation: "i", token: 1, sequence: 1 };
  expect(listSchemaViolations("requests/commit", { ...commit, state: { a: "1", b: null }, submit: [] })).toEqual([]);
  for (const invalidFields of [
    { state: { a: 1 } },
    { submit: [{ pipeline: "p" }] },
    { op: "extend" },
    { epoch: "" },
    { x: 1 },
  ])
    expect(
      listSchemaViolations("requests/commit", { ...commit, ...invalidFields }),
      JSON.stringify(invalidFields),
    ).toHaveLength(1);
});
