import { AckPolicy, jetstream, jetstreamManager } from "@nats-io/jetstream";
import { connect } from "leasehold";
import { expect, onTestFinished, test } from "vitest";
import { startServer } from "../../../src/server/main.ts";
import type { ServeOptions } from "../../../src/server/main.ts";
import { startTestBroker } from "../../support/broker.ts";
import { findFilesContaining } from "../../support/markers.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";
import { startServe } from "../../support/processes.ts";
import { readAllEvents, testLog } from "../../support/rig.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { startSecuredPool } from "../access/secured-broker.ts";
import { submitMany } from "./history.ts";

const STREAM = "LEASEHOLD_EVENTS_etl";
const SECRET = "content-to-remove";
const WITH_PAYLOADS = { payloads: true };
const MIN_RETENTION_MS = 1;

async function startRemovalRig() {
  const [storeDir, dataDir] = [createTempDir(), createTempDir()];
  const jetStreamConfig = `jetstream { store_dir: "${storeDir}" }`;
  const broker = await startTestBroker(jetStreamConfig);
  const { connection } = broker;
  const client = await connect(connection);
  onTestFinished(() => client.close());
  const pool = client.pool("etl");
  const { nats } = await connectPlainClient(connection);
  const manager = await jetstreamManager(nats, { checkAPI: false });
  const getState = async () => (await manager.streams.info(STREAM)).state;

  async function waitUntilRelayed() {
    const { position } = await pool.info();
    const getLastPosition = async () =>
      (await manager.streams.getMessage(STREAM, { seq: (await getState()).last_seq }))!.json<any>().data.position;
    await expect.poll(getLastPosition).toBeGreaterThanOrEqual(position);
  }

  /** The events that `consumerName`, or a new consumer, has yet to receive. */
  async function readStream(consumerName?: string) {
    await waitUntilRelayed();
    const consumer = await jetstream(nats).consumers.get(STREAM, consumerName);
    const events = [];
    for await (const message of await consumer.consume()) {
      events.push(message.json<any>().data);
      if (consumerName !== undefined) await message.ackAck();
      if (message.info.pending === 0) break;
    }
    return events;
  }

  return {
    broker,
    dataDir,
    pool,
    manager,
    async restartBroker({ hasJetStream }: { hasJetStream: boolean }) {
      await broker.kill();
      broker.writeConfig(hasJetStream ? jetStreamConfig : "");
      await broker.start();
    },
    getState,
    waitUntilRelayed,
    readStream,
    findSecretFiles: () => findFilesContaining(storeDir, SECRET),
    addConsumer: (name: string) =>
      manager.consumers.add(STREAM, { durable_name: name, ack_policy: AckPolicy.Explicit }),
    async startController(relay: ServeOptions["relay"]) {
      const server = await startServer({ connection, dataDir, log: testLog, relay });
      onTestFinished(() => server.close());
      await pool.configure();
      return server;
    },
    /** Cancelled, so that retention may remove it. */
    async submitSecrets(count: number) {
      await submitMany(pool, count, { input: SECRET });
      await pool.cancelMany({ tenantId: "acme" });
    },
  };
}

test("an erasure leaves no payload in JetStream's files, and a durable consumer misses no event", async () => {
  const { pool, startController, submitSecrets, readStream, addConsumer, ...rig } = await startRemovalRig();
  await startController(WITH_PAYLOADS);
  await submitSecrets(5);
  await rig.waitUntilRelayed();
  await addConsumer("billing");
  const before = await readStream("billing");
  await pool.submit({ tenantId: "other", pipeline: "sync", input: "kept" });
  await rig.waitUntilRelayed();
  expect(rig.findSecretFiles()).not.toEqual([]);

  // The relay is still copying these when the erasure starts.
  await submitMany(pool, 1_000, { input: SECRET });
  await pool.eraseTenant({ tenantId: "acme" });
  const after = await readStream("billing");
  expect(after).toEqual(await readAllEvents(pool, { after: before.at(-1).cursor, payloads: true }));
  expect(after[0].payload).toEqual({ input: "kept" });
  expect(rig.findSecretFiles()).toEqual([]);
});

test("an erasure reaches the messages that the stream's size limit had discarded", async () => {
  const { pool, startController, submitSecrets, readStream, findSecretFiles, ...rig } = await startRemovalRig();
  await rig.manager.streams.add({ name: STREAM, subjects: ["leasehold.events.etl.>"], max_msgs: 10 });
  await startController(WITH_PAYLOADS);
  await submitSecrets(1);
  await submitMany(pool, 10, { tenantId: "other" });
  expect(JSON.stringify(await readStream())).not.toContain(SECRET);
  expect(findSecretFiles()).not.toEqual([]);
  await pool.eraseTenant({ tenantId: "acme" });
  await expect.poll(findSecretFiles).toEqual([]);
  expect(await readStream()).toEqual((await readAllEvents(pool, { payloads: true })).slice(-10));
});

test("an erasure does not change a stream that never had payloads", async () => {
  const { pool, startController, submitSecrets, readStream, waitUntilRelayed, getState } = await startRemovalRig();
  await startController(true);
  await submitSecrets(3);
  await waitUntilRelayed();
  await pool.eraseTenant({ tenantId: "acme" });
  expect(await readStream()).toHaveLength((await pool.info()).position);
  expect((await getState()).first_seq).toBe(1);
});

test.for(["the relay", "JetStream"])("an erasure while %s is off reaches the stream", async (disabled) => {
  const { pool, startController, submitSecrets, readStream, findSecretFiles, ...rig } = await startRemovalRig();
  const first = await startController(WITH_PAYLOADS);
  await submitSecrets(3);
  await rig.waitUntilRelayed();
  await first.close();
  if (disabled === "JetStream") await rig.restartBroker({ hasJetStream: false });
  const second = await startController(false);
  await pool.eraseTenant({ tenantId: "acme" });
  if (disabled === "the relay") await expect.poll(findSecretFiles).toEqual([]);
  await second.close();
  if (disabled === "JetStream") await rig.restartBroker({ hasJetStream: true });
  await startController(WITH_PAYLOADS);
  expect(await readStream()).toEqual(await readAllEvents(pool, { payloads: true }));
  expect(findSecretFiles()).toEqual([]);
});

test.for(["stays unused", "is used again"])(
  "the stream of a pool that was deleted while JetStream was off is deleted later, if the name %s",
  async (name) => {
    const { pool, startController, submitSecrets, readStream, findSecretFiles, ...rig } = await startRemovalRig();
    const first = await startController(WITH_PAYLOADS);
    await submitSecrets(3);
    await rig.waitUntilRelayed();
    await first.close();
    await rig.restartBroker({ hasJetStream: false });
    const second = await startController(false);
    await pool.delete();
    expect(findSecretFiles()).not.toEqual([]);
    if (name === "is used again") await second.close();
    await rig.restartBroker({ hasJetStream: true });
    if (name === "is used again") {
      await startController(WITH_PAYLOADS);
      await expect.poll(findSecretFiles).toEqual([]);
      expect(await readStream()).toEqual(await readAllEvents(pool, { payloads: true }));
    }
    await expect.poll(findSecretFiles).toEqual([]);
  },
);

test("an erasure is completed in the stream after its controller is killed during the purge", async () => {
  const { broker, dataDir, pool, submitSecrets, readStream, getState, ...rig } = await startRemovalRig();
  const startProcess = () => startServe(broker.env, dataDir, "--relay", "--relay-payloads");
  const first = await startProcess();
  await pool.configure();
  await submitSecrets(200);
  await rig.waitUntilRelayed();
  const erasing = pool.eraseTenant({ tenantId: "acme" });
  await expect.poll(async () => (await getState()).first_seq, { interval: 1 }).toBeGreaterThan(1);
  await first.kill();
  await startProcess();
  await erasing;
  expect(await readStream()).toEqual(await readAllEvents(pool, { payloads: true }));
  expect(rig.findSecretFiles()).toEqual([]);
});

test("a trim waits for a durable consumer, and then removes the history from the stream", async () => {
  const { pool, manager, startController, submitSecrets, readStream, addConsumer, ...rig } = await startRemovalRig();
  const { controller } = await startController(true);
  await submitSecrets(3);
  await rig.waitUntilRelayed();
  await addConsumer("billing");
  await pool.configure({ retentionMs: MIN_RETENTION_MS });
  await expect
    .poll(() => readAllEvents(pool, { types: ["HistoryTrimmed"] }).then(({ length }) => length))
    .toBeGreaterThan(0);
  expect((await readStream("billing"))[0].position).toBe(1);
  await expect.poll(async () => (await rig.getState()).first_seq).toBeGreaterThan(1);
  expect(controller.faults.listFaults()).toEqual([]);

  // A new stream starts at the retained history, with the cursors of the same ledger.
  await manager.consumers.delete(STREAM, "billing");
  await pool.configure({ retentionMs: null });
  await pool.compact();
  await manager.streams.delete(STREAM);
  await pool.submit({ tenantId: "other", pipeline: "sync" });
  expect(await readStream()).toEqual(await readAllEvents(pool));
  expect(controller.faults.countActivations("relay_gap")).toBe(0);
});

test("a trim while the relay is off is reported as a gap when it is on again", async () => {
  const { pool, startController, submitSecrets, readStream, waitUntilRelayed, ...rig } = await startRemovalRig();
  const first = await startController(true);
  await waitUntilRelayed();
  const { position } = await pool.info();
  await rig.addConsumer("billing");
  await first.close();
  const second = await startController(false);
  await submitSecrets(3);
  await pool.configure({ retentionMs: MIN_RETENTION_MS });
  await expect.poll(async () => (await rig.getState()).messages).toBe(0);
  await expect.poll(async () => (await readAllEvents(pool, { types: ["ExecutionQueued"] })).length).toBe(0);
  await pool.configure({ retentionMs: null });
  await pool.compact();
  expect(second.controller.faults.listFaults()).toMatchObject([
    { kind: "relay_gap", message: expect.stringContaining("consumer billing") },
  ]);
  await second.close();
  const { controller } = await startController(true);
  expect(await readStream()).toEqual(await readAllEvents(pool));
  expect(controller.faults.listFaults()).toMatchObject([
    { kind: "relay_gap", pool: "etl", message: expect.stringContaining(`positions ${position + 1} to `) },
  ]);
});

test("expired content leaves the stream, and a consumer that has not read it still gets the events", async () => {
  const { pool, startController, submitSecrets, readStream, addConsumer, ...rig } = await startRemovalRig();
  await startController(WITH_PAYLOADS);
  await submitSecrets(3);
  await rig.waitUntilRelayed();
  await addConsumer("billing");
  await pool.configure({ contentRetentionMs: MIN_RETENTION_MS });
  await expect.poll(rig.findSecretFiles).toEqual([]);
  await pool.configure({ contentRetentionMs: null });
  await pool.compact();
  expect(await readStream("billing")).toEqual(await readAllEvents(pool, { payloads: true }));
});

test("the permissions from `nats-config` let a controller purge and delete the stream", async () => {
  const { pool, connectRawClient } = await startSecuredPool();
  const manager = await jetstreamManager((await connectRawClient("operator")).nats);
  await pool.configure({ retentionMs: MIN_RETENTION_MS });
  await expect.poll(async () => (await manager.streams.info(STREAM)).state.first_seq).toBeGreaterThan(1);
  await pool.delete();
  expect(await Array.fromAsync(manager.streams.names())).toEqual([]);
});
