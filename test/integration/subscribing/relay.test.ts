import { copyFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { Worker } from "node:worker_threads";
import { connect } from "leasehold";
import type { Pool } from "leasehold";
import { AckPolicy, jetstream, jetstreamManager } from "@nats-io/jetstream";
import { expect, onTestFinished, test, vi } from "vitest";
import { startServer } from "../../../src/server/main.ts";
import type { ServeOptions } from "../../../src/server/main.ts";
import { startTestBroker } from "../../support/broker.ts";
import { createSubmission } from "../../support/gated-work.ts";
import { startServe } from "../../support/processes.ts";
import { readAllEvents, testLog } from "../../support/rig.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { keepLedgerInFile } from "../../support/test-ledger.ts";
import { submitMany } from "./history.ts";

const STREAM = "LEASEHOLD_EVENTS_etl";

async function startRelayRig(brokerConfig?: string) {
  const broker = await startTestBroker(brokerConfig);
  const { connection } = broker;
  const dataDir = createTempDir();
  const client = await connect(connection);
  onTestFinished(() => client.close());
  const { nats } = await connectPlainClient(connection);
  const manager = await jetstreamManager(nats, { checkAPI: false });
  const getStreamState = async () => (await manager.streams.info(STREAM)).state;

  /** Returns the stream's events, once its last message is the pool's last event. */
  async function readRelayedEvents(pool: Pool) {
    const { cursor } = (await readAllEvents(pool)).at(-1)!;
    const getLastId = async () =>
      (await manager.streams.getMessage(STREAM, { seq: (await getStreamState()).last_seq })).json<any>().id;
    await expect.poll(getLastId).toBe(cursor);
    const { messages } = await getStreamState();
    const all = [];
    for await (const message of await (await jetstream(nats).consumers.get(STREAM)).consume()) {
      if (all.push(message.json<any>()) === messages) break;
    }
    return all.map(({ data }) => data);
  }

  async function startController(relay: ServeOptions["relay"] = true) {
    const server = await startServer({ connection, dataDir, log: testLog, relay });
    onTestFinished(() => server.close());
    return server;
  }
  return {
    broker,
    dataDir,
    client,
    pool: client.pool("etl"),
    nats,
    manager,
    getStreamState,
    readRelayedEvents,
    startController,
  };
}

test("a plain NATS client gets CloudEvents without payloads, live or through a durable consumer", async () => {
  const { pool, nats, manager, readRelayedEvents, startController } = await startRelayRig();
  const subscription = nats.subscribe("leasehold.events.etl.ExecutionQueued.*", { max: 3 });
  await nats.flush();
  await startController();
  await pool.configure();
  for (const tenantId of ["acme", "a.b *", "~"])
    await pool.submit({ ...createSubmission("first", tenantId), input: "secret" });

  const received = [];
  for await (const message of subscription) received.push(message);
  expect(received.map(({ subject }) => subject.split(".").at(-1))).toEqual(["acme", "a%2Eb%20%2A", "%7E"]);
  const [event] = await readAllEvents(pool, { types: ["ExecutionQueued"] });
  expect(received[0]!.headers!.get("Content-Type")).toBe("application/cloudevents+json");
  expect(received[0]!.json()).toEqual({
    specversion: "1.0",
    id: event!.cursor,
    source: "/leasehold/etl",
    type: "leasehold.ExecutionQueued",
    subject: "acme",
    time: event!.at,
    datacontenttype: "application/json",
    data: event,
  });
  expect(await readRelayedEvents(pool)).toEqual(await readAllEvents(pool));

  const filter_subject = "leasehold.events.etl.*.acme";
  await manager.consumers.add(STREAM, { durable_name: "billing", ack_policy: AckPolicy.Explicit, filter_subject });
  const consumeNext = async () => {
    const message = (await (await jetstream(nats).consumers.get(STREAM, "billing")).next())!;
    await message.ackAck();
    return message.json<any>().data.data.executionId;
  };
  expect(await consumeNext()).toBe("first");
  await pool.submit(createSubmission("second", "zeta"));
  await pool.submit(createSubmission("third"));
  expect(await consumeNext()).toBe("third");
});

test("it fills an operator's own stream with the pool's earlier history, and with payloads when configured", async () => {
  const { client, pool, manager, readRelayedEvents, startController } = await startRelayRig();
  await manager.streams.add({ name: STREAM, subjects: ["leasehold.events.etl.>"], max_msgs: 99, description: "ours" });
  const serverWithoutRelay = await startController(false);
  await Promise.all([pool.configure(), client.pool("other").configure()]);
  await pool.submit({ ...createSubmission("large"), input: "é".repeat(250_000) });
  await serverWithoutRelay.close();
  await startController({ payloads: true });
  expect(await readRelayedEvents(pool)).toEqual(await readAllEvents(pool, { payloads: true }));
  expect((await manager.streams.info(STREAM)).config).toMatchObject({
    max_msgs: 99,
    description: expect.stringMatching(/^ours /),
  });
});

test("no event is missing or duplicated after its controller, its successor and the broker are killed", async () => {
  const { broker, dataDir, pool, getStreamState, readRelayedEvents } = await startRelayRig();
  const startProcess = () => startServe(broker.env, dataDir, "--relay");
  const first = await startProcess();
  await pool.configure();
  const second = await startProcess();
  const injectWhileRelaying = async (injectFault: () => Promise<unknown>) => {
    const { position } = await pool.info();
    const submitting = submitMany(pool, 1_500);
    await expect.poll(async () => (await getStreamState()).last_seq, { interval: 1 }).toBeGreaterThan(position);
    await injectFault();
    await submitting;
  };

  await injectWhileRelaying(() => first.kill());
  await injectWhileRelaying(() => second.kill().then(startProcess));
  await injectWhileRelaying(() => broker.kill().then(() => broker.start()));
  expect(await readRelayedEvents(pool)).toEqual(await readAllEvents(pool));
});

test("a thread that has ended is replaced, and no event is missed", async () => {
  const { pool, readRelayedEvents, startController } = await startRelayRig();
  const postMessageSpy = vi.spyOn(Worker.prototype, "postMessage");
  onTestFinished(() => postMessageSpy.mockRestore());
  await startController();
  await pool.configure();
  await readRelayedEvents(pool);
  await (
    postMessageSpy.mock.contexts[
      postMessageSpy.mock.calls.findIndex(([command]) => command[0]?.[0] === "etl")
    ] as Worker
  ).terminate();
  await pool.submit(createSubmission("next"));
  expect(await readRelayedEvents(pool)).toEqual(await readAllEvents(pool));
});

test("a purged stream resumes at its last position, and a deleted one is refilled", async () => {
  const { pool, manager, readRelayedEvents, startController } = await startRelayRig();
  const first = await startController();
  await pool.configure();
  const { cursor: after } = (await readRelayedEvents(pool)).at(-1);
  await first.close();
  await manager.streams.purge(STREAM);
  await startController();
  expect(await readRelayedEvents(pool)).toEqual(await readAllEvents(pool, { after }));

  await manager.streams.delete(STREAM);
  await pool.submit(createSubmission("next"));
  expect(await readRelayedEvents(pool)).toEqual(await readAllEvents(pool));
});

test("after a ledger is replaced, the stream resumes where the two histories diverge", async () => {
  keepLedgerInFile();
  const { dataDir, pool, readRelayedEvents, startController } = await startRelayRig();
  const [ledger, backup] = [join(dataDir, "ledger.db"), join(dataDir, "backup.db")];
  const runTerm = async (submitCount: number) => {
    const server = await startController();
    await pool.configure();
    await submitMany(pool, submitCount);
    const snapshot = { stream: await readRelayedEvents(pool), ledger: await readAllEvents(pool) };
    await server.close();
    return snapshot;
  };
  const shared = await runTerm(3);
  copyFileSync(ledger, backup);
  const lost = await runTerm(9);
  copyFileSync(backup, ledger);
  const restored = await runTerm(2);
  expect(restored.stream).toEqual([...lost.stream, ...restored.ledger.slice(shared.ledger.length)]);
  rmSync(dataDir, { recursive: true });
  const emptied = await runTerm(1);
  expect(emptied.stream).toEqual([...restored.stream, ...emptied.ledger]);
});

test("a broker without JetStream is named as the cause, and the pool is served", async () => {
  const { broker, dataDir, pool } = await startRelayRig("");
  const server = await startServe(broker.env, dataDir, "--relay");
  await pool.configure();
  await server.waitForLine(/not being relayed.*start nats-server with --jetstream/);
  expect(await pool.submit(createSubmission("one"))).toMatchObject({ duplicate: false });
});
