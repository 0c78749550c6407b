import { AckPolicy, jetstream, jetstreamManager } from "@nats-io/jetstream";
import { connect } from "leasehold";
import { expect, onTestFinished, test } from "vitest";
import { startTestBroker } from "../../support/broker.ts";
import { startObservedController } from "../../support/observed-controller.ts";
import { runCli } from "../../support/processes.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { startSecuredPool } from "../access/secured-broker.ts";
import { listPositionsUpTo, submitMany } from "./history.ts";

const STREAM = "LEASEHOLD_EVENTS_etl";
const SUBJECTS = ["leasehold.events.etl.>"];
const MAX_BYTES = 64 * 1024;
const EXPLICIT_ACKS = { ack_policy: AckPolicy.Explicit };

async function startRelay(jetStreamSettings = "") {
  const token = crypto.randomUUID();
  const broker = await startTestBroker(
    `authorization { token: "${token}" }\njetstream { store_dir: "${createTempDir()}"\n${jetStreamSettings} }`,
  );
  const connection = { servers: broker.url, token };
  const observed = await startObservedController({ connection, relay: true });
  const client = await connect(connection);
  onTestFinished(() => client.close());
  const { nats } = await connectPlainClient(connection);
  return {
    observed,
    nats,
    pool: client.pool("etl"),
    manager: await jetstreamManager(nats),
    getLag: async () => (await observed.scrapeMetrics())['relay_lag_events{pool="etl"}'],
    listControllers: () => runCli(["controllers"], { env: { ...broker.env, LEASEHOLD_NATS_TOKEN: token } }),
  };
}

test.each([{ max_bytes: MAX_BYTES }, { max_msgs: 50 }])(
  "with %o, the relay waits for an idle durable consumer, which then gets every event",
  async (limits) => {
    const { observed, nats, pool, manager, getLag, listControllers } = await startRelay();
    await manager.streams.add({ name: STREAM, subjects: SUBJECTS, ...limits });
    await manager.consumers.add(STREAM, { durable_name: "billing", ...EXPLICIT_ACKS });
    await pool.configure();
    await submitMany(pool, 400);
    const { position } = await pool.info();

    await expect.poll(observed.listFaultKinds).toEqual(["relay_blocked"]);
    const { state } = await manager.streams.info(STREAM);
    expect(state.first_seq).toBe(1);
    await expect.poll(getLag).toBe(position - state.last_seq);
    expect(await listControllers()).toMatchObject({ code: 1, stdout: expect.stringContaining("consumer billing") });
    expect(await observed.getReadyStatus()).toBe(200);

    const positions = [];
    for await (const message of await (await jetstream(nats).consumers.get(STREAM, "billing")).consume()) {
      message.ack();
      if (positions.push(message.json<any>().data.position) === position) break;
    }
    expect(positions).toEqual(listPositionsUpTo(position));
    await expect.poll(getLag).toBe(0);
    expect(observed.listFaultKinds()).toEqual([]);
  },
);

test("it waits for an unacknowledged message, but not for an ephemeral consumer or one that matches nothing", async () => {
  const { observed, nats, pool, manager, getLag } = await startRelay();
  await manager.streams.add({ name: STREAM, subjects: SUBJECTS, max_bytes: MAX_BYTES });
  await manager.consumers.add(STREAM, { name: "ephemeral", inactive_threshold: 60e9, ...EXPLICIT_ACKS });
  await manager.consumers.add(STREAM, {
    durable_name: "rare",
    filter_subject: "leasehold.events.etl.*.rare",
    ...EXPLICIT_ACKS,
  });
  const getRelayedCount = async () => (await manager.streams.info(STREAM)).state.last_seq;
  await pool.configure();
  await submitMany(pool, 400);
  await expect.poll(getRelayedCount).toBe((await pool.info()).position);

  await pool.submit({ tenantId: "rare", pipeline: "p" });
  const message = (await (await jetstream(nats).consumers.get(STREAM, "rare")).next())!;
  await submitMany(pool, 400);
  await expect.poll(observed.listFaultKinds).toEqual(["relay_blocked"]);
  expect((await manager.streams.info(STREAM)).state.first_seq).toBeLessThanOrEqual(message.seq);
  await message.ackAck();
  await expect.poll(getLag).toBe(0);
});

test("under the permissions of nats-config, the relay fills a stream past its limit beside a consumer", async () => {
  const { pool, connectRawClient } = await startSecuredPool();
  const { streams, consumers } = await jetstreamManager((await connectRawClient("operator")).nats);
  await expect.poll(async () => (await streams.info(STREAM)).state.last_seq).toBe((await pool.info()).position);
  await streams.update(STREAM, { max_bytes: MAX_BYTES });
  await consumers.add(STREAM, {
    durable_name: "rare",
    filter_subject: "leasehold.events.etl.*.rare",
    ...EXPLICIT_ACKS,
  });
  await submitMany(pool, 400);
  await expect.poll(async () => (await streams.info(STREAM)).state.last_seq).toBe((await pool.info()).position);
});

test("JetStream without space for a pool's stream is a fault until the stream exists", async () => {
  const { observed, pool, manager, getLag, listControllers } = await startRelay("max_file_store: 16MB");
  await pool.configure();
  await expect.poll(observed.listFaultKinds).toEqual(["relay_failed"]);
  expect(await observed.scrapeMetrics()).toMatchObject({ 'fault{pool="etl",kind="relay_failed",severity="error"}': 1 });
  expect(await getLag()).toBe((await pool.info()).position);
  expect(await listControllers()).toMatchObject({
    code: 1,
    stdout: expect.stringMatching(/pool etl: .*no space.*max_file_store/),
  });
  expect(await observed.getReadyStatus()).toBe(200);

  await manager.streams.add({ name: STREAM, subjects: SUBJECTS, max_bytes: MAX_BYTES });
  await expect.poll(observed.listFaultKinds).toEqual([]);
  expect(await getLag()).toBe(0);
});
