// Real processes that are killed or stopped.
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import type { PoolConfig } from "leasehold";
import { expect, test } from "vitest";
import { startTestBroker } from "../../support/broker.ts";
import { listLossEvents, startCluster } from "../../support/cluster.ts";
import { SHORT_TIMEOUT } from "../../support/containers.ts";
import { createSubmission } from "../../support/gated-work.ts";
import { startNatsProxy } from "../../support/nats-proxy.ts";
import { startNode } from "../../support/processes.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";
import { submitAndWait, startRun } from "../../support/supervised.ts";
import { createTempDir } from "../../support/temp-dir.ts";

const SCRIPT = fileURLToPath(new URL("member-process.js", import.meta.url));
const BLOCKING_SUBMISSION = { ...createSubmission("held"), pipeline: "hold" };

async function startMemberProcess(env: Record<string, string>, memberId: string) {
  const member = startNode([SCRIPT, memberId], { env });
  await member.waitForLine(/^ready/);
  const listStartedIds = () => member.stdout.filter((line) => line.startsWith("start ")).map((line) => line.slice(6));
  return { ...member, memberId, listStartedIds, unblockWork: () => member.child.stdin.end() };
}

async function startPoolProcesses(config: PoolConfig) {
  const broker = await startTestBroker();
  const cluster = await startCluster("SQLite", config, broker);
  return { ...cluster, broker, controller: await cluster.addLeader() };
}

test("under load, kill -9 of the controller, the broker and a member loses no submit, and reruns only the member's work", async () => {
  const { pool, broker, controller, addController } = await startPoolProcesses({
    heartbeatMs: 200,
    memberTimeoutMs: 5_000,
  });
  const members = await Promise.all(["m1", "m2", "m3"].map((id) => startMemberProcess(broker.env, id)));
  const listStartedIds = () => members.flatMap((member) => member.listStartedIds());
  const acknowledged = [await pool.submit(BLOCKING_SUBMISSION)];
  let isStopped = false;
  const load = Promise.all(
    ["a", "b", "c", "d"].map(async (tenantId) => {
      while (!isStopped) {
        const refs = await Promise.all([1, 2, 3].map(() => pool.submit({ tenantId, pipeline: "quick" })));
        acknowledged.push(...refs);
        await pool.result(refs[0]!);
      }
    }),
  );
  const waitForProgress = () =>
    Promise.race([load, expect.poll(() => listStartedIds().length).toBeGreaterThan(listStartedIds().length + 40)]);

  await waitForProgress();
  await controller.kill();
  await addController();
  await waitForProgress();
  await broker.kill();
  await broker.start();
  await waitForProgress();
  expect(await listLossEvents(pool)).toEqual([]);
  const holder = members.find((member) => member.listStartedIds().includes("held"))!;
  await holder.kill();
  await waitForProgress();
  isStopped = true;
  await load;

  const results = await Promise.all(acknowledged.map((ref) => pool.result(ref)));
  expect(results.filter(({ status, attempts }) => status !== "completed" || attempts !== 1)).toMatchObject([
    { executionId: "held", status: "completed", attempts: 2 },
  ]);
  const ids = acknowledged.map(({ executionId }) => executionId);
  const released = await readAllEvents(pool, { types: ["LeaseReleased"] });
  expect(released.map(({ data }) => data.executionId!).toSorted()).toEqual(ids.toSorted());
  await expect.poll(() => listStartedIds().toSorted()).toEqual([...ids, "held"].toSorted());
  expect((await listLossEvents(pool)).map(({ data }) => data.memberId)).toEqual([holder.memberId, holder.memberId]);
});

test("a member that was stopped past its timeout can neither write nor report when it continues", async () => {
  const { pool, broker, startMember } = await startRig(SHORT_TIMEOUT);
  const stopped = await startMemberProcess(broker.env, "stopped");
  await pool.submit({ ...BLOCKING_SUBMISSION, instance: "shop" });
  await stopped.waitForLine(/^start/);
  stopped.sendSignal("SIGSTOP");
  const successor = await startMember({
    work: ({ state }) => state.set("writer", "successor").then(() => "successor"),
  });
  await pool.result(BLOCKING_SUBMISSION);
  await successor.close();

  stopped.unblockWork();
  stopped.sendSignal("SIGCONT");
  expect(await stopped.waitForLine(/^write/)).toMatch(/fenced|lease_lost/);
  // It gets further work only after its release of the first.
  expect((await submitAndWait(pool, "quick")).output).toBe("stopped");
  expect(await pool.result(BLOCKING_SUBMISSION)).toMatchObject({
    status: "completed",
    attempts: 2,
    output: "successor",
  });
  expect(await pool.state({ tenantId: "acme", instance: "shop" })).toEqual([{ name: "writer", value: "successor" }]);
  const endEvents = await readAllEvents(pool, { types: ["LeaseLost", "LeaseReleased"] });
  const [lost, released, ...remaining] = endEvents.filter(({ data }) => data.executionId === "held");
  expect([lost!.type, released!.type, remaining]).toEqual(["LeaseLost", "LeaseReleased", []]);
  expect(released!.data.token).toBeGreaterThan(lost!.data.token);
});

test("work that ends while the controller is dead is recorded after the restart, and runs once", async () => {
  const { pool, broker, controller, addController } = await startPoolProcesses({});
  const member = await startMemberProcess(broker.env, "m");
  await pool.submit(BLOCKING_SUBMISSION);
  await member.waitForLine(/^start/);
  await controller.kill();
  member.unblockWork();
  await member.waitForLine(/^end/);
  await addController();
  expect(await pool.result(BLOCKING_SUBMISSION)).toMatchObject({ status: "completed", attempts: 1, output: "m" });
  expect([member.listStartedIds(), await listLossEvents(pool)]).toEqual([["held"], []]);
});

test.for(["a drain", "SIGTERM"])("after %s, work outlasts the member timeout and completes once", async (cause) => {
  const { pool, broker } = await startRig(SHORT_TIMEOUT);
  const run = await startRun(broker.env);
  const gate = join(createTempDir(), "gate");
  const result = submitAndWait(pool, "wait", { input: { gate, announce: true } });
  await run.waitForLine(/began wait/);
  const getMember = async () => (await pool.members())[0]!;
  const { memberId } = await getMember();
  if (cause === "SIGTERM") run.sendSignal("SIGTERM");
  else await pool.drain(memberId);
  await expect.poll(getMember).toMatchObject({ status: "draining" });
  const getLastHeartbeatTime = async () => Date.parse((await getMember()).lastHeartbeatAtUtc!);
  await expect
    .poll(getLastHeartbeatTime)
    .toBeGreaterThan((await getLastHeartbeatTime()) + SHORT_TIMEOUT.memberTimeoutMs);

  writeFileSync(gate, "");
  expect(await result).toMatchObject({ status: "completed", attempts: 1 });
  const types = ["LeaseReleased", "LeaseLost", "MemberLeft", "MemberDeclaredDead"] as const;
  await expect
    .poll(() => readAllEvents(pool, { types: [...types] }))
    .toMatchObject([{ type: "LeaseReleased" }, { type: "MemberLeft", data: { memberId } }]);
  if (cause === "SIGTERM") expect(await run.exited).toBe(0);
});

test("a killed holder's lease expires although no controller runs for a member timeout", async () => {
  const { pool, broker, stopController, startController } = await startRig({ memberTimeoutMs: 3_000 });
  const member = await startMemberProcess(broker.env, "m");
  await pool.submit({ ...BLOCKING_SUBMISSION, leaseTtlMs: 1_000 });
  await member.waitForLine(/^start/);
  await member.kill();
  const restartAndGetStatus = async () => {
    await stopController();
    await startController();
    return (await pool.execution(BLOCKING_SUBMISSION)).status;
  };
  await expect.poll(restartAndGetStatus, { interval: 200 }).toBe("queued");
  expect(await readAllEvents(pool, { types: ["LeaseExpired"] })).toHaveLength(1);
});

test.for([
  { phase: "before its append", interceptMethod: "interceptReceived" },
  { phase: "between its append and its reply", interceptMethod: "interceptSent" },
] as const)(
  "a controller is killed during a submit, $phase; 50 concurrent duplicates create one execution",
  async (testCase) => {
    const broker = await startTestBroker();
    const proxy = await startNatsProxy(broker);
    const { pool, addLeader, addController } = await startCluster("SQLite", {}, broker);
    const controller = await addLeader(proxy.connection.servers);
    const { kept } = proxy[testCase.interceptMethod]((item) => (item.result ?? item).executionId === "e");
    const first = pool.submit(createSubmission("e"));
    await expect.poll(() => kept).not.toEqual([]);
    await controller.kill();

    const duplicates = Array.from({ length: 50 }, () => pool.submit(createSubmission("e")));
    await addController();
    const replies = await Promise.all([first, ...duplicates]);
    expect(replies.filter(({ duplicate }) => !duplicate).length).toBeLessThanOrEqual(1);
    expect(new Set(replies.map(({ executionId }) => executionId))).toEqual(new Set(["e"]));
    expect(await readAllEvents(pool, { types: ["ExecutionQueued"] })).toHaveLength(1);
  },
);
