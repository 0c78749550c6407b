// The submits of one tick keep their order, although they take many messages and any of them may be retried.
import { expect, test } from "vitest";
import { NO_DELAY } from "./environment/network.ts";
import { startScenario } from "./scenario.ts";

type Scenario = Awaited<ReturnType<typeof startScenario>>;

const createIds = (length: number, prefix = "e") => Array.from({ length }, (_, index) => `${prefix}${index}`);
const isSubmit = (text: string) => text.includes('"op":"submit"');

function submitAll({ pool }: Scenario, ids: string[], input: unknown = null) {
  return Promise.all(ids.map((executionId) => pool.submit({ tenantId: "a", executionId, pipeline: "quick", input })));
}

function listSubmittedIds({ deployment }: Scenario) {
  return deployment.store.history.events.flatMap((event) =>
    event.type === "ExecutionQueued" ? [event.data.executionId] : [],
  );
}

function countSubmitMessages({ deployment }: Scenario) {
  const counter = { count: 0 };
  deployment.network.onSent.push(({ text }) => void (counter.count += Number(isSubmit(text))));
  return counter;
}

test("without faults, each message is sent once", async () => {
  const scenario = await startScenario();
  const [messages, ids] = [countSubmitMessages(scenario), createIds(1_280)];
  await scenario.simulator.run(submitAll(scenario, ids));
  expect(listSubmittedIds(scenario)).toEqual(ids);
  expect(messages.count).toBe(40);
});

test.for([
  ["lost", []],
  ["late", [100]],
  ["duplicated", [0, 3]],
] as const)("a %s message is not overtaken, and delays no submit of a later tick", async ([, delaysMs]) => {
  const scenario = await startScenario();
  const ids = createIds(200);
  scenario.delayNextMessage(/"executionId":"e40"/, [...delaysMs]);
  const submits = submitAll(scenario, ids);
  await scenario.simulator.runFor(1);
  const startedAt = scenario.simulator.now;
  await scenario.simulator.run(submitAll(scenario, ["other"]));
  expect(scenario.simulator.now - startedAt).toBeLessThan(50);
  await scenario.simulator.run(submits);
  expect(listSubmittedIds(scenario).filter((id) => id !== "other")).toEqual(ids);
});

test("after one message is lost, a long sequence returns to sending each message once", async () => {
  const scenario = await startScenario();
  const [messages, ids] = [countSubmitMessages(scenario), createIds(3_200)];
  scenario.delayNextMessage(/"executionId":"e40"/, []);
  const submits = submitAll(scenario, ids);
  while (listSubmittedIds(scenario).length < 1_600) await scenario.simulator.runFor(1);
  const countAtHalf = messages.count;
  await scenario.simulator.run(submits);
  expect(listSubmittedIds(scenario)).toEqual(ids);
  expect(messages.count - countAtHalf).toBeLessThanOrEqual(50);
});

test("submits that are rejected as overloaded keep their order", async () => {
  const scenario = await startScenario();
  const { deployment, simulator } = scenario;
  let overloadedCount = 0;
  deployment.network.onSent.push(({ text }) => void (overloadedCount += Number(text.includes('"code":"overloaded"'))));
  deployment.store.maxLatencyMs = 700;
  const ids = createIds(400);
  await simulator.run(submitAll(scenario, ids, "x".repeat(20_000)));
  expect(overloadedCount).toBeGreaterThan(0);
  expect(listSubmittedIds(scenario)).toEqual(ids);
});

test("submits keep their order while no controller runs, and through a failover", async () => {
  const scenario = await startScenario();
  const { deployment, simulator } = scenario;
  deployment.crash(scenario.controller);
  const ids = createIds(2_000);
  const submits = submitAll(scenario, ids);
  await simulator.runFor(500);
  const leader = deployment.startController("second");
  while (listSubmittedIds(scenario).length === 0) await simulator.runFor(1);
  expect(listSubmittedIds(scenario).length).toBeLessThan(ids.length);
  deployment.crash(leader);
  deployment.startController("third");
  await simulator.run(submits);
  expect(listSubmittedIds(scenario)).toEqual(ids);
});

test("a rejected submit does not affect the later ones", async () => {
  const scenario = await startScenario({ tenants: { full: { maxQueued: 1 } } });
  const { pool, simulator } = scenario;
  await simulator.run(pool.submit({ tenantId: "full", executionId: "first", pipeline: "quick" }));
  const ids = createIds(200);
  // The second message has only invalid submits, and the fourth only ones that exceed `maxQueued`.
  const rejectedFields = { 1: { retries: -1 }, 3: { tenantId: "full" } } as Record<number, object>;
  const getFields = (index: number) => rejectedFields[Math.floor(index / 32)];
  const results = await simulator.run(
    Promise.allSettled(
      ids.map((executionId, index) =>
        pool.submit({ tenantId: "a", executionId, pipeline: "quick", ...getFields(index) }),
      ),
    ),
  );
  const codes = results.flatMap((result) => (result.status === "rejected" ? [result.reason.code] : []));
  expect(codes).toEqual([...Array(32).fill("invalid_request"), ...Array(32).fill("queue_full")]);
  expect(listSubmittedIds(scenario)).toEqual(["first", ...ids.filter((_, index) => getFields(index) === undefined)]);
});

test("overlapping sequences each keep their order while messages are lost, late and duplicated", async () => {
  const scenario = await startScenario();
  const { deployment, simulator } = scenario;
  const faults = [[], [30], [900], [0, 200]];
  deployment.network.deliveryPolicy = ({ text }) =>
    text.includes("correlationId") ? (faults[Math.floor(simulator.random.nextFraction() * 40)] ?? NO_DELAY) : NO_DELAY;
  const sequences = Array.from({ length: 40 }, (_, index) => createIds(2 + ((index * 37) % 150), `s${index}-`));
  const submits = [];
  for (const ids of sequences) {
    submits.push(submitAll(scenario, ids));
    await simulator.runFor(20 * simulator.random.nextFraction());
  }
  await simulator.run(Promise.all(submits));
  const idsBySequence = Map.groupBy(listSubmittedIds(scenario), (id) => id.split("-")[0]);
  expect(sequences.map((_, index) => idsBySequence.get(`s${index}`))).toEqual(sequences);
});

test("a retry keeps other calls at their position among the submits", async () => {
  const scenario = await startScenario();
  const { pool, simulator } = scenario;
  const submit = (executionId: string) =>
    pool.submit({ tenantId: "a", executionId, pipeline: "quick", dedupeKey: "report" });
  scenario.delayNextMessage(/"executionId":"old"/, []);
  const results = await simulator.run(
    Promise.all([submit("old"), pool.cancel({ tenantId: "a", executionId: "old" }), submit("new")]),
  );
  expect(results).toMatchObject([{ duplicate: false }, "cancelled", { executionId: "new", duplicate: false }]);
  expect(listSubmittedIds(scenario)).toEqual(["old", "new"]);
});
