// Regression tests for bugs that need one specific message to be delayed. The simulator's checks apply to each.
import { expect, test } from "vitest";
import { parseMessage } from "../../src/platform/transport.ts";
import { CONTAINER_REF, startScenario, TIMEOUT_MS } from "./scenario.ts";
import { NO_DELAY } from "./environment/network.ts";

async function startContainerScenario(run: (container: any) => unknown = () => {}) {
  const scenario = await startScenario();
  const worker = scenario.deployment.startWorker("w", { run });
  await scenario.simulator.run(worker.started);
  await scenario.simulator.run(scenario.pool.ensureContainer(CONTAINER_REF));
  await scenario.simulator.runFor(100);
  return { ...scenario, worker };
}

test("a delayed duplicate of a worker's resume does not restart its reclaim", async () => {
  const { simulator, pool, getState, delayNextMessage, replaceLedger } = await startContainerScenario();
  delayNextMessage(/"op":"resume"/, [0, 3_000]);
  await replaceLedger();
  await simulator.runFor(2_000);
  const reclaimed = await simulator.run(pool.containers());
  expect(reclaimed).toMatchObject([{ workerId: "w" }]);

  await simulator.runFor(5_000);
  expect(getState().members.getProcess("w")!.acceptsWork).toBe(true);
  expect(await simulator.run(pool.containers())).toEqual(reclaimed);
});

test("a worker that was declared dead and is re-registered by a duplicate resume does not stay reclaiming", async () => {
  const { simulator, pool, getState, worker, delayNextMessage, replaceLedger } = await startContainerScenario();
  delayNextMessage(/"op":"resume"/, [0, 4_000]);
  await replaceLedger();
  await simulator.runFor(2_000);
  worker.machine.pausedUntil = simulator.now + 2_700;
  await simulator.runFor(6_000);
  expect(getState().members.getProcess("w")!.acceptsWork).toBe(true);
  expect(await simulator.run(pool.containers())).toMatchObject([{ workerId: "w" }]);
});

test("a write that the replaced ledger acknowledges after the reclaim is in the new ledger", async () => {
  let container: any;
  const { simulator, pool, delayNextMessage, replaceLedger } = await startContainerScenario(
    (lease) => void (container = lease),
  );
  delayNextMessage(/"submitted"/, [450]);
  const written = container.state.set("cursor", "1");
  await simulator.runFor(20);
  await replaceLedger();
  await simulator.run(written);
  await simulator.runFor(2_000);
  expect(await simulator.run(pool.state({ tenantId: "a", instance: "k1" }))).toEqual([{ name: "cursor", value: "1" }]);
});

test("a grant that arrives after its member was declared dead and re-registered is not run", async () => {
  const { deployment, simulator, pool, delayNextMessage } = await startScenario();
  const member = deployment.startMember("m");
  await simulator.run(member.started);
  await simulator.runFor(100);
  delayNextMessage(/"op":"lease"/, [4_000]);
  member.link.outboundBlockedUntil = simulator.now + 3_000;
  const ref = await simulator.run(pool.submit({ tenantId: "a", pipeline: "quick" }));
  await simulator.runFor(2_000);
  expect(await simulator.run(pool.cancel(ref))).toBe("cancelled");
  await simulator.runFor(4_000);
  expect([...member.host.startedTokens]).toEqual([]);
});

test("delayed heartbeats of a deposed leader do not stop its successor", async () => {
  const { deployment, simulator, controller } = await startScenario();
  const standby = await simulator.run(deployment.startController("standby").started);
  deployment.network.deliveryPolicy = ({ from, subject }, to) =>
    from === controller.link && to !== from && subject.endsWith("beacon") ? [4_000] : NO_DELAY;
  await simulator.runUntil(() => standby.getRoles().get("sim") === "leader", 5_000);
  await simulator.runFor(6_000);
  expect(standby.getRoles().get("sim")).toBe("leader");
});

test("a process that receives a longer timeout just before it becomes unreachable is fenced before it is declared dead", async () => {
  const { deployment, simulator, pool, worker, controller } = await startContainerScenario();
  // The heartbeat and the configure are handled in one iteration, and its reply is the last that the worker gets.
  controller.machine.pausedUntil = simulator.now + 200;
  const configured = pool.configure({ memberTimeoutMs: 10 * TIMEOUT_MS });
  await simulator.runFor(195);
  worker.link.outboundBlockedUntil = Infinity;
  await simulator.run(configured);
  await simulator.runUntil(() => deployment.store.history.state.members.table.size === 0, 20 * TIMEOUT_MS);
  expect(worker.host.handle!.isFenced).toBe(true);
});

test("a duplicate registration that waits for a slow append does not discard the heartbeats received meanwhile", async () => {
  const { deployment, simulator, pool, controller, delayNextMessage } = await startScenario();
  delayNextMessage(/"op":"register"/, [0, 200]);
  await simulator.run(deployment.startMember("m").started);
  await simulator.runFor(100);
  // The duplicate is handled in the same iteration as this submit, and that iteration takes longer than the timeout.
  controller.machine.pausedUntil = simulator.now + 150;
  const append = controller.ledger.append.bind(controller.ledger);
  controller.ledger.append = async (...args) => {
    controller.ledger.append = append;
    await append(...args);
    await controller.machine.sleep(TIMEOUT_MS);
    // Otherwise the delayed echo after this iteration would extend every deadline by a full timeout, and mask the bug.
    controller.link.disconnect(1);
    await controller.machine.sleep(20);
  };
  await simulator.run(pool.submit({ tenantId: "a", pipeline: "quick" }));
  await simulator.runFor(TIMEOUT_MS);
  expect(simulator.counters.get("event: MemberDeclaredDead")).toBeUndefined();
});

test("the reply to a heartbeat in the same commit as its worker's leave contains no ended lease", async () => {
  const { deployment, simulator, pool, controller, worker } = await startContainerScenario();
  const { incarnation } = deployment.store.history.state.members.getProcess("w")!;
  await simulator.run((await worker.started).ensureContainer({ ...CONTAINER_REF, containerId: "own", dynamic: true }));
  const subject = "leasehold.v1.sim.member.w";
  const replies: any[] = [];
  const { link } = deployment.createClient("w");
  link.subscribe("leasehold.inbox.member.sim.w.test", (message) => replies.push(parseMessage(message)));
  deployment.crash(worker);
  const requests = [
    { correlationId: "beat", op: "heartbeat", incarnation, leases: [] },
    { correlationId: "leave", op: "leave", incarnation },
  ];
  link.publish(subject, JSON.stringify(requests), "leasehold.inbox.member.sim.w.test");
  await simulator.runFor(100);
  expect(replies).toMatchObject([[{ result: { grants: [] } }, { ok: true }]]);
  expect((await controller.started).getRoles().get("sim")).toBe("leader");
  expect(await simulator.run(pool.containers())).toMatchObject([{ containerId: "k1", workerId: null }]);
});

test("a ledger that is replaced again just before a worker adopts it gets the containers again", async () => {
  let container: any;
  const { deployment, simulator, pool, delayNextMessage, replaceLedger } = await startContainerScenario(
    (lease) => void (container = lease),
  );
  await simulator.run(container.state.set("cursor", "1"));
  const { history } = deployment.store;
  await replaceLedger();
  await simulator.runUntil(() => deployment.store.history.state.members.getProcess("w") !== undefined, 1_000);
  const commitCountBeforeReclaim = deployment.store.history.commits.length;
  delayNextMessage(/"op":"resume"/, []);
  await simulator.runFor(200);
  expect(history.leases.has(container.token)).toBe(false);
  await replaceLedger(commitCountBeforeReclaim);
  await simulator.runFor(3_000);
  expect(container.signal.aborted).toBe(false);
  expect(await simulator.run(pool.state({ tenantId: "a", instance: "k1" }))).toEqual([{ name: "cursor", value: "1" }]);
});

test("a delayed duplicate of one reclaim's restoreState does not affect the next reclaim", async () => {
  let container: any;
  const { deployment, simulator, pool, delayNextMessage } = await startContainerScenario(
    (lease) => void (container = lease),
  );
  const replaceLedgerWithoutRestart = () => {
    deployment.store.replace(0);
    return simulator.run(pool.configure({ memberTimeoutMs: TIMEOUT_MS }));
  };
  await simulator.run(container.state.set("cursor", "1"));
  delayNextMessage(
    /"op":"restoreState"/,
    Array.from({ length: 2_000 }, (_, index) => 2 * index),
  );
  await replaceLedgerWithoutRestart();
  await simulator.runFor(1_500);
  await simulator.run(container.state.set("cursor", "2"));
  await replaceLedgerWithoutRestart();
  await simulator.runFor(4_000);
  expect(await simulator.run(pool.state({ tenantId: "a", instance: "k1" }))).toEqual([{ name: "cursor", value: "2" }]);
});

test("a container that is removed during its reclaim keeps its state", async () => {
  let container: any;
  const { simulator, pool, getState, delayNextMessage, replaceLedger } = await startContainerScenario(
    (lease) => void (container = lease),
  );
  await simulator.run(container.state.set("cursor", "1"));
  delayNextMessage(/"op":"restoreState"/, [300]);
  await replaceLedger();
  while (getState().containers.get(CONTAINER_REF) === undefined) await simulator.runFor(10);
  expect(await simulator.run(pool.removeContainer(CONTAINER_REF))).toBe("removed");
  await simulator.runFor(2_000);
  expect(await simulator.run(pool.state({ tenantId: "a", instance: "k1" }))).toEqual([{ name: "cursor", value: "1" }]);
});

test("a reclaiming worker fences itself by the new ledger's shorter timeout", async () => {
  const { deployment, simulator, pool, getState, controller } = await startScenario({
    memberTimeoutMs: 30_000,
    heartbeatMs: 200,
  });
  const worker = await simulator.run(deployment.startWorker("w", { run() {} }).started);
  await simulator.run(pool.ensureContainer(CONTAINER_REF));
  await simulator.runFor(500);
  deployment.crash(controller);
  deployment.store.replace(0);
  const configuring = pool.configure({ memberTimeoutMs: TIMEOUT_MS });
  deployment.network.deliveryPolicy = ({ text }) => (/"op":"(listState|resume)"/.test(text) ? [] : NO_DELAY);
  const second = deployment.startController("c");
  await simulator.run(configuring);
  deployment.network.deliveryPolicy = ({ text }) => (/"op":"listState"/.test(text) ? [] : NO_DELAY);
  while (getState().leases.table.size === 0) await simulator.runFor(10);

  deployment.network.deliveryPolicy = ({ text }) => (text.includes('"incarnation"') ? [] : NO_DELAY);
  deployment.crash(second);
  deployment.startController("c");
  while (getState().members.getProcess("w") !== undefined) await simulator.runFor(10);
  expect(worker.isFenced).toBe(true);
});

test("the first page of events from a ledger that has just been emptied has no invalid cursor", async () => {
  const { simulator, pool, controller } = await startScenario();
  const { ledger } = controller;
  const read = ledger.read.bind(ledger);
  ledger.read = async function* () {
    ledger.read = read;
    yield* [];
  };
  const first = pool.events()[Symbol.asyncIterator]().next();
  expect((await simulator.run(first)).value).toMatchObject({ position: 1, type: "PoolCreated" });
});
