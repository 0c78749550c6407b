// Broker configuration that is reloaded under running processes, and settings that only newer brokers have.
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { AckPolicy, jetstream, jetstreamManager } from "@nats-io/jetstream";
import { connect } from "leasehold";
import { startMember } from "leasehold/member";
import { expect, onTestFinished, test, vi } from "vitest";
import { startServer } from "../../../src/server/main.ts";
import { connectNats } from "../../../src/platform/nats/nats.ts";
import { requireBrokerVersion, startTestBroker } from "../../support/broker.ts";
import { startObservedController } from "../../support/observed-controller.ts";
import { runCli, startServe } from "../../support/processes.ts";
import { testLog } from "../../support/rig.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { createCertificate } from "./credential-files.ts";
import { startSecuredBroker } from "./secured-broker.ts";

const formatUsers = (controller = "password: c", client = "password: k") =>
  `authorization { users: [{ user: controller, ${controller} }, { user: client, ${client} }] }`;

async function startReloadableBroker() {
  const broker = await startTestBroker(formatUsers());
  const observed = await startObservedController({
    connection: { servers: broker.url, user: "controller", pass: "c" },
  });
  const clientOptions = { servers: broker.url, user: "client", pass: "k" };
  const client = await connect({ ...clientOptions, requestTimeoutMs: 2_000 });
  onTestFinished(() => client.close());
  const pool = client.pool("etl");
  await pool.configure();
  const env = { LEASEHOLD_NATS_URL: broker.url, LEASEHOLD_NATS_USER: "client", LEASEHOLD_NATS_PASSWORD: "k" };
  return {
    observed,
    clientOptions,
    pool,
    listControllers: () => runCli(["controllers"], { env }),
    reloadUsers(controller?: string, user?: string) {
      broker.writeConfig(formatUsers(controller, user));
      broker.sendSignal("SIGHUP");
    },
  };
}

async function connectNatsClient(options: Parameters<typeof connectNats>[0]) {
  const nats = await connectNats(options);
  onTestFinished(() => nats.close());
  return nats;
}

test("rejected credentials are reported to a controller's operator, to a client and to a member", async () => {
  const { observed, clientOptions, pool, listControllers, reloadUsers } = await startReloadableBroker();
  const member = await startMember({ ...clientOptions, pool: "etl", closeGraceMs: 100, work: () => "done" });
  onTestFinished(() => member.close());
  const statuses = member.status();

  reloadUsers("password: changed", "password: changed");
  for await (const status of statuses) {
    if (status.type !== "error") continue;
    expect(status.error).toMatchObject({
      code: "forbidden",
      message: expect.stringMatching(/rejects the credentials/),
    });
    break;
  }
  await expect(pool.info()).rejects.toThrow(/timed out after 2000 ms: NATS rejects the credentials/);
  await expect.poll(observed.listFaultKinds).toEqual(["credentials_rejected"]);
  expect(observed.logLines.filter(({ level }) => level >= 50)).toMatchObject([{ fault: "credentials_rejected" }]);
  expect(await observed.scrapeMetrics()).toMatchObject({ 'faults_total{kind="credentials_rejected"}': 1 });
  const readiness = await observed.getPath("/readyz");
  expect([readiness.status, await readiness.text()]).toEqual([503, expect.stringContaining("credentials_rejected")]);

  reloadUsers();
  await expect.poll(observed.getReadyStatus).toBe(200);
  expect(await listControllers()).toMatchObject({
    code: 0,
    stdout: expect.stringContaining("recovered from credentials_rejected"),
  });
  const ref = await pool.submit({ tenantId: "acme", pipeline: "p" });
  expect(await pool.result(ref)).toMatchObject({ output: "done" });
});

test("a controller reports the subscriptions that a reload removed, and restores them after the next", async () => {
  const { observed, pool, listControllers, reloadUsers } = await startReloadableBroker();
  reloadUsers('password: c, permissions { subscribe { deny: "leasehold.v1.*.tenant.*" } }');
  await expect.poll(observed.listFaultKinds).toEqual(["subscription_denied"]);
  expect(await observed.getReadyStatus()).toBe(503);
  expect(await observed.scrapeMetrics()).toMatchObject({
    'fault{pool="",kind="subscription_denied",severity="critical"}': 1,
  });
  expect(await listControllers()).toMatchObject({
    code: 1,
    stdout: expect.stringContaining("subscription to leasehold.v1.*.tenant.*"),
  });

  reloadUsers('password: c, permissions { subscribe: "other" }');
  await expect.poll(() => observed.logLines.at(-1).msg).toContain("leasehold.v1.*.admin");
  reloadUsers();
  await expect.poll(observed.getReadyStatus).toBe(200);
  expect(await pool.info()).toMatchObject({ pool: "etl" });
});

test("a controller that may not publish is not ready", async () => {
  const { observed, reloadUsers } = await startReloadableBroker();
  reloadUsers('password: c, permissions { publish: "other" }');
  await expect.poll(observed.listFaultKinds).toEqual(["publish_denied"]);
  expect(await observed.getReadyStatus()).toBe(503);
});

test("a client and a member work again once their subscriptions are permitted again", async () => {
  const { clientOptions, pool, reloadUsers } = await startReloadableBroker();
  await pool.configure({ heartbeatMs: 200 });
  const member = await startMember({ ...clientOptions, pool: "etl", closeGraceMs: 100, work: () => "done" });
  onTestFinished(() => member.close());
  const getInfoResult = () =>
    pool.info().then(
      () => "ok",
      (error) => error.code,
    );

  reloadUsers(undefined, 'password: k, permissions { subscribe: "other" }');
  await expect.poll(getInfoResult).toBe("forbidden");
  reloadUsers();
  await expect.poll(getInfoResult).toBe("ok");
  const ref = await pool.submit({ tenantId: "acme", pipeline: "p" });
  expect(await pool.result(ref)).toMatchObject({ output: "done" });
});

test("a connection reconnects after the wall clock has stepped back, and still waits between attempts", async () => {
  const broker = await startTestBroker();
  const nats = await connectNatsClient({ ...broker.connection, reconnectTimeWait: 100, reconnectJitter: 0 });
  const getRealTime = Date.now;
  const dateNow = vi.spyOn(Date, "now").mockImplementation(() => getRealTime() - 3_600_000);
  onTestFinished(() => dateNow.mockRestore());
  const statuses = nats.status();
  const startedAtMs = performance.now();
  await broker.kill();

  let attemptCount = 0;
  let restart: Promise<void> | undefined;
  for await (const { type } of statuses) {
    if (type === "reconnect") break;
    if (type === "reconnecting" && ++attemptCount === 4) restart = broker.start();
  }
  await restart;
  // Assert only a lower bound, which holds under any CPU load.
  expect(performance.now() - startedAtMs).toBeGreaterThan((attemptCount - 2) * 100);
  expect(await nats.rtt()).toBeTypeOf("number");
});

test("a subscriber acknowledges with the second form of the subject, and only for its own consumer", async (context) => {
  requireBrokerVersion(context, "2.14");
  const { getConnection, dir } = await startSecuredBroker(
    ["--subscriber", "etl/billing"],
    "feature_flags { js_ack_fc_v2: true }",
  );
  const server = await startServer({
    connection: getConnection("controller"),
    dataDir: dir,
    relay: true,
    log: testLog,
  });
  onTestFinished(() => server.close());
  await runCli(["pool", "set", "etl"], {
    env: {
      LEASEHOLD_NATS_URL: getConnection("operator").servers,
      LEASEHOLD_NATS_NKEY: getConnection("operator").nkeySeed,
    },
  });
  const { consumers } = await jetstreamManager(await connectNatsClient(getConnection("operator")));
  const config = { durable_name: "billing", ack_policy: AckPolicy.Explicit };
  await vi.waitFor(() => consumers.add("LEASEHOLD_EVENTS_etl", config), 30_000);

  const nats = await connectNatsClient(getConnection("subscriber", "etl/billing"));
  const consumer = await jetstream(nats, { apiPrefix: "leasehold.jetstream" }).consumers.get(
    "LEASEHOLD_EVENTS_etl",
    "billing",
  );
  const message = (await consumer.next())!;
  const ackSubject: string = (message as any).msg.reply;
  expect(ackSubject).toMatch(/^\$JS\.ACK\._\.\w+\.LEASEHOLD_EVENTS_etl\.billing\./);
  await message.ackAck();
  expect((await consumer.info()).ack_floor.stream_seq).toBe(1);
  await expect(nats.request(ackSubject.replace(".billing.", ".alerts."))).rejects.toThrow(/Permissions Violation/i);
});

test("the commands reach a broker that requires the TLS handshake first, or name the variable", async (context) => {
  requireBrokerVersion(context, "2.10.4");
  const { env: tlsEnv, settings } = createCertificate();
  const broker = await startTestBroker(
    settings.replace("verify: true", "verify: true, handshake_first: true, timeout: 1"),
  );
  const env = { LEASEHOLD_NATS_URL: broker.url, ...tlsEnv };
  const tlsFirstEnv = { ...env, LEASEHOLD_NATS_TLS_FIRST: "true" };
  await startServe(tlsFirstEnv, createTempDir(), "--port", "0");

  expect(await runCli(["pool", "set", "etl"], { env: tlsFirstEnv })).toMatchObject({ code: 0 });
  const { stderr } = await runCli(["pool", "set", "etl"], { env });
  expect(stderr).toContain("set LEASEHOLD_NATS_TLS_FIRST=true");
  expect(stderr).not.toContain("undefined");
});

test("LEASEHOLD_NATS_TLS_FIRST must be a boolean", async () => {
  const { connection } = await startTestBroker();
  vi.stubEnv("LEASEHOLD_NATS_TLS_FIRST", "yes please");
  onTestFinished(() => void vi.unstubAllEnvs());
  await expect(connectNats(connection)).rejects.toThrow('must be true or false, not "yes please"');
});

test("over TLS, a client discovers the other brokers of a cluster", async (context) => {
  requireBrokerVersion(context, "2.12");
  const { tls, settings } = createCertificate();
  const portsDir = createTempDir();
  const formatConfig = (route = "") => `${settings}cluster { name: test, listen: "127.0.0.1:-1", routes: [${route}] }`;
  const first = await startTestBroker(`ports_file_dir: "${portsDir}"\n${formatConfig()}`);
  const route = await vi.waitFor(
    () => JSON.parse(readFileSync(join(portsDir, readdirSync(portsDir)[0]!), "utf8")).cluster[0],
    30_000,
  );
  const second = await startTestBroker(formatConfig(`"${route}"`));
  // A reply through both brokers shows that the route is up before the client connects.
  const responder = await connectNatsClient({ servers: second.url, tls });
  responder.subscribe("ping", { callback: (_, message) => void message.respond() });
  const requester = await connectNatsClient({ servers: first.url, tls });
  await vi.waitFor(() => requester.request("ping"), 30_000);

  const nats = await connectNatsClient({ servers: first.url, tls });
  await expect.poll(() => nats.getServers().map(({ port }) => port)).toContain(second.port);
});
