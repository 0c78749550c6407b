import type { Member } from "leasehold/member";
import { expect, test } from "vitest";
import { parseDrainReason } from "../../../src/protocol/reasons.ts";
import { createSubmission } from "../../support/gated-work.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";
import { runCli } from "../../support/processes.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";
import { startSupervisedRig, submitAndWait, writeModuleFile } from "../../support/supervised.ts";

const TRACEPARENT = `01-${"a".repeat(32)}-${"b".repeat(16)}-01`;
const listMarkers = (text: string) => [...new Set(text.match(/marker-[a-z-]+/g))].sort();

async function exportPool(dataDir: string, ...flags: string[]) {
  const { code, stdout } = await runCli(["audit", "export", "--data", dataDir, ...flags]);
  expect(code).toBe(0);
  return stdout;
}

/** A member without the SDK, which applies none of the SDK's precautions. */
async function registerRawMember(connection: { servers: string; token: string }, memberId: string, slots = 1) {
  const { requestJson } = await connectPlainClient(connection, `leasehold.inbox.member.etl.${memberId}`);
  const call = async (op: string, fields: object = {}) => {
    const request = { op, correlationId: crypto.randomUUID(), incarnation: "i", ...fields };
    const reply = await requestJson(request, `leasehold.v1.etl.member.${memberId}`);
    expect(reply).toMatchObject({ ok: true });
    return reply.result;
  };
  const { grants } = await call("register", { slots });
  return { call, tokens: grants.map(({ token }: any) => token) as number[] };
}

test("a tenant's text is in no event's data, and only in the payloads that its erasure removes", async () => {
  const { pool, connection, dataDir, startMember } = await startRig();
  const trace = { traceparent: `${TRACEPARENT}-marker-traceparent`, tracestate: "vendor=marker-tracestate" };
  await pool.submit({ ...createSubmission("1"), ...trace, input: "marker-input" });

  const releasing = await registerRawMember(connection, "releasing");
  const drainReason = 'participant "db" failed to leave (marker-drain-in-release)';
  await releasing.call("release", {
    token: releasing.tokens[0],
    outcome: "returned",
    reason: "marker-release",
    drainReason,
  });

  const started = Promise.withResolvers<Member>();
  const draining = await startMember({
    async work() {
      void (await started.promise).drain("marker-drain-in-work");
      return "marker-output";
    },
  });
  started.resolve(draining);
  await draining.closed();
  expect(draining.drainReason).toBe("marker-drain-in-work");
  await (await registerRawMember(connection, "host")).call("heartbeat", { drainReason: "deploy 42" });

  // Neither text can be attributed to one tenant, so neither is recorded.
  await Promise.all([pool.submit(createSubmission("2")), pool.submit(createSubmission("3", "other"))]);
  const shared = await registerRawMember(connection, "shared", 2);
  await shared.call("heartbeat", { drainReason: 'participant "db" failed to leave (marker-ambiguous-drain)' });
  await shared.call("leave", {
    crash: { tokens: shared.tokens, error: { code: "e", message: "marker-ambiguous-crash" } },
  });

  await pool.cancel({ tenantId: "other", executionId: "3" });
  const leave = () => Promise.reject(Object.assign(new Error("marker-leave-message"), { code: "marker-leave-code" }));
  await (await startMember({ participants: [{ name: "db", leave }], work() {} })).closed();

  const drains = await readAllEvents(pool, { types: ["MemberDrainRequested"] });
  expect(drains.map(({ data }) => data.reason)).toEqual([
    'participant "db" failed to leave',
    expect.stringMatching(/^lease \d+ called drain\(\)$/),
    "deploy 42",
    'participant "db" failed to leave',
    expect.stringMatching(/^participant "db" failed to leave lease \d+$/),
  ]);
  expect(await readAllEvents(pool, { types: ["MemberDrainRequested"], tenantId: "acme" })).toEqual([]);
  const [whole, withoutPayloads] = await Promise.all([exportPool(dataDir), exportPool(dataDir, "--no-payloads")]);
  expect(listMarkers(whole)).toEqual(
    ["drain-in-release", "drain-in-work", "input", "leave-code", "output", "release", "tracestate"].map(
      (name) => `marker-${name}`,
    ),
  );
  expect(listMarkers(withoutPayloads)).toEqual([]);

  await pool.eraseTenant({ tenantId: "acme" });
  expect(listMarkers(await exportPool(dataDir))).toEqual([]);
  expect((await runCli(["audit", "verify", "--data", dataDir])).code).toBe(0);
});

test("a lease's uncaught error is neither in the supervisor's log nor in an event's data", async () => {
  const { pool, logs, dataDir, run } = await startSupervisedRig();
  await run(
    writeModuleFile(`export default { work({ input }) {
      setImmediate(() => { throw Object.assign(new Error(input + "-message"), { code: input + "-code" }); });
    } };`),
  );
  await submitAndWait(pool, "sync", { input: "marker", retries: 0 });
  await expect.poll(() => logs.map(({ msg }) => msg)).toContain("process crashed");
  expect(listMarkers(JSON.stringify(logs))).toEqual([]);
  expect(listMarkers(await exportPool(dataDir, "--no-payloads"))).toEqual([]);
  expect(listMarkers(await exportPool(dataDir))).toEqual(["marker-code", "marker-message"]);
});

test.for([
  ["lease 7 caused an uncaught error (secret)", "lease 7 caused an uncaught error", 7],
  ["lease 8 left a timer that was set at /secret.js:1", "lease 8 left a timer", 8],
  ["an uncaught error occurred outside any lease (secret)", "an uncaught error occurred outside any lease", undefined],
  ["deploy 42", "deploy 42", undefined],
] as const)("the drain reason %j has the phrase %j", ([reason, phrase, token]) => {
  expect(parseDrainReason(reason)).toEqual({ phrase, token });
});
