import { readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";
import { connect } from "leasehold";
import type { ClientOptions } from "leasehold";
import { expect, onTestFinished, test } from "vitest";
import { startBroker } from "../../../src/cli/broker/private-broker.ts";
import { connectNats } from "../../../src/platform/nats/nats.ts";
import { startTestBroker } from "../../support/broker.ts";
import { listLossEvents } from "../../support/cluster.ts";
import { CLI, runCli, startNode, startServe } from "../../support/processes.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { createCertificate, createCredentialsFile } from "./credential-files.ts";
import { startSecuredBroker } from "./secured-broker.ts";

const WORK_MODULE = fileURLToPath(new URL("blocking-work.mjs", import.meta.url));
const HTTP_TOKEN = crypto.randomUUID();
const MEMBER_TIMEOUT_MS = 3_000;

type Env = Record<string, string>;

async function setUpNkeys(settings: string) {
  const { broker, readKeyEnv, getKeyFile, getConnection } = await startSecuredBroker(["--process", "etl"], settings);
  const runFlags = ["--member-credentials", getKeyFile("process", "etl")];
  return {
    broker,
    options: getConnection("operator"),
    controller: readKeyEnv("controller"),
    operator: readKeyEnv("operator"),
    runFlags,
  };
}

async function setUpCredentialsFile(settings: string) {
  const { credsFile, settings: operatorSettings } = createCredentialsFile();
  const [broker, env] = [await startTestBroker(settings + operatorSettings), { LEASEHOLD_NATS_CREDS: credsFile }];
  return { broker, options: { credsFile }, controller: env, operator: env, runFlags: ["--share-credentials"] };
}

const tryConnect = (options: ClientOptions) => connect(options).then((client) => client.close());

test.each([
  ["nkeys", setUpNkeys],
  ["a credentials file", setUpCredentialsFile],
])(
  "mutual TLS and %s reach the SDK, the commands, HTTP, supervised processes and their heartbeat threads",
  async (_, setUpAuth) => {
    const { tls, env: tlsEnv, settings } = createCertificate();
    const { broker, options, controller, operator, runFlags } = await setUpAuth(settings);
    const servers = broker.url.replace("nats:", "tls:");
    const createEnv = (key: Env) => ({ LEASEHOLD_NATS_URL: servers, ...tlsEnv, ...key });
    const server = await startServe({ ...createEnv(controller), LEASEHOLD_HTTP_TOKEN: HTTP_TOKEN }, createTempDir());
    const client = await connect({ ...options, servers, tls });
    onTestFinished(() => client.close());
    const pool = client.pool("etl");
    await pool.configure({ heartbeatMs: 200, memberTimeoutMs: MEMBER_TIMEOUT_MS });
    await startNode([CLI, "run", WORK_MODULE, "--pool", "etl", ...runFlags], { env: createEnv(operator) }).waitForLine(
      /"msg":"ready"/,
    );

    const ref = await pool.submit({ tenantId: "acme", pipeline: "block", input: { blockMs: MEMBER_TIMEOUT_MS + 500 } });
    const listResult = await runCli(["controllers", "--json"], { env: createEnv(operator) });

    expect(JSON.parse(listResult.stdout)).toMatchObject([{ leads: 1, follows: 0, problem: null }]);
    expect(await pool.result(ref)).toMatchObject({ status: "completed", attempts: 1, output: [] });
    expect(await listLossEvents(pool)).toEqual([]);

    // The HTTP gateway forwards requests with the controller's key, on the admin subject and on tenant subjects.
    const { http } = JSON.parse(await server.waitForLine(/"msg":"ready"/));
    const getStatus = async (path: string) =>
      (await fetch(http + path, { headers: { authorization: `Bearer ${HTTP_TOKEN}` } })).status;
    expect(
      await Promise.all(
        ["/readyz", "/v1/pools", "/v1/pools/etl/queue", "/acme/v1/adapterPool/etl/queue"].map(getStatus),
      ),
    ).toEqual([200, 200, 200, 200]);

    await expect(tryConnect({ servers, tls })).rejects.toMatchObject({ code: "forbidden" });
    await expect(tryConnect({ ...options, servers })).rejects.toThrow(/TLS .* failed \(self-signed.*LEASEHOLD_NATS_CA/);
    await expect(tryConnect({ ...options, servers, timeout: 300, tls: { caFile: tls.caFile } })).rejects.toThrow(
      /LEASEHOLD_NATS_CERT/,
    );
    await expect(tryConnect({ ...options, servers, tls: { caFile: "none.pem" } })).rejects.toThrow(/TLS .*none\.pem/);
  },
);

test("credentials in a URL are used and never printed, and tls:// sends none in plaintext", async () => {
  const password = "p@ss:w/rd,%";
  const { port } = await startTestBroker(`authorization { user: ops, password: "${password}" }`);
  const createOptions = (scheme: string, secret: string) => ({
    servers: `${scheme}://ops:${secret}@127.0.0.1:${port}`,
  });

  await tryConnect(createOptions("nats", encodeURIComponent(password)));
  await expect(tryConnect(createOptions("nats", "wrong"))).rejects.toThrow(
    `NATS at nats://127.0.0.1:${port} rejected the credentials`,
  );
  await expect(tryConnect(createOptions("tls", encodeURIComponent(password)))).rejects.toThrow(/offers no TLS/);
});

test("a credentials file works with CRLF, a BOM or UTF-16, and an invalid one is named in the error", async () => {
  const { credsFile, text, settings } = createCredentialsFile();
  const { url: servers } = await startTestBroker(settings);
  const tryConnectWith = (content: string | Uint8Array) => {
    writeFileSync(credsFile, content);
    return tryConnect({ servers, credsFile });
  };

  await tryConnectWith(`\uFEFF${text.replaceAll("\n", "\r\n").trimEnd()}`);
  await tryConnectWith(text.replaceAll("\n", " \n"));
  await tryConnectWith(Buffer.from(`\uFEFF${text}`, "utf16le"));
  await expect(tryConnectWith(text.slice(0, -60))).rejects.toThrow(
    `${credsFile} does not contain a user's JWT and seed`,
  );
  await expect(tryConnect({ servers, credsFile: `${credsFile}.none` })).rejects.toThrow(/credsFile: ENOENT/);
  await expect(tryConnect({ servers, nkeySeed: "UNOTASEED" })).rejects.toThrow(/nkeySeed: must be a user's seed/);
});

test("a renewed credentials file is used from the next connection on", async () => {
  const [original, renewed] = [createCredentialsFile(), createCredentialsFile()];
  const broker = await startTestBroker(original.settings);
  const nats = await connectNats({ servers: broker.url, credsFile: original.credsFile });
  onTestFinished(() => nats.close());

  await broker.kill();
  writeFileSync(original.credsFile, renewed.text);
  const configFile = join(createTempDir(), "nats.conf");
  writeFileSync(configFile, renewed.settings);
  const restartedBroker = await startBroker({ configFile, port: broker.port });
  onTestFinished(() => restartedBroker.stop("SIGKILL"));

  for await (const { type } of nats.status()) if (type === "reconnect") break;
  expect(await nats.rtt()).toBeTypeOf("number");
});

test("nats-config prints no secret, reuses keys across runs, and gives each id its own", async () => {
  const keyDirectory = join(createTempDir(), "keys");
  const runNatsConfig = (...flags: string[]) => runCli(["nats-config", "--keys", keyDirectory, ...flags]);
  const ids = ["acme", "ACME", "../acme", 'a"b\\', "$HOME", "é".repeat(128)];
  const first = await runNatsConfig("--tenant", "acme");
  const second = await runNatsConfig(...ids.flatMap((id) => ["--tenant", id]));

  const findPublicKeys = (text: string) => text.match(/\bU[A-Z2-7]{55}\b/g)!;
  expect(findPublicKeys(second.stdout).slice(0, 3)).toEqual(findPublicKeys(first.stdout));
  expect(second.stdout).not.toMatch(/\bSU[A-Z2-7]{56}/);
  const files = readdirSync(keyDirectory).map((name) => join(keyDirectory, name));
  expect(new Set(files.map((file) => file.toLowerCase())).size).toBe(ids.length + 2);
  expect(readdirSync(dirname(keyDirectory))).toEqual(["keys"]);
  for (const file of files) expect(statSync(file).mode & 0o777).toBe(0o600);
  const { url: servers } = await startTestBroker(`${second.stdout}\njetstream { store_dir: "${createTempDir()}" }`);
  for (const file of files) await tryConnect({ servers, nkeySeed: readFileSync(file, "utf8").split("=")[1]! });

  writeFileSync(join(keyDirectory, "operator.env"), "LEASEHOLD_NATS_NKEY=SUCUT");
  expect(await runNatsConfig()).toMatchObject({
    code: 1,
    stdout: "",
    stderr: expect.stringContaining("operator.env has no line"),
  });
});
