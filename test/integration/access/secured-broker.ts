// A real broker with the users that `leasehold nats-config` generates, and a controller that uses its own key.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { parseEnv } from "node:util";
import { PermissionViolationError } from "@nats-io/transport-node";
import { connect } from "leasehold";
import type { ClientOptions } from "leasehold";
import { onTestFinished } from "vitest";
import { startServer } from "../../../src/server/main.ts";
import { connectNats } from "../../../src/platform/nats/nats.ts";
import { startTestBroker } from "../../support/broker.ts";
import { resolveLedgerUrl } from "../../support/test-ledger.ts";
import { runCli } from "../../support/processes.ts";
import { testLog } from "../../support/rig.ts";
import { createTempDir } from "../../support/temp-dir.ts";

/** `flags` are passed to `nats-config`, and `settings` are appended to the broker configuration that it generates. */
export async function startSecuredBroker(flags: string[], settings = "") {
  const dir = createTempDir();
  const output = await runCli(["nats-config", "--json", "--data", dir, ...flags]);
  const { config, users } = JSON.parse(output.stdout) as { config: string; users: any[] };
  const broker = await startTestBroker(`${config}jetstream { store_dir: "${join(dir, "jetstream")}" }\n${settings}`);
  const getKeyFile = (role: string, name?: string): string =>
    users.find((user) => user.role === role && user.name === name).keyFile;
  const readKeyEnv = (role: string, name?: string) =>
    parseEnv(readFileSync(getKeyFile(role, name), "utf8")) as { LEASEHOLD_NATS_NKEY: string };
  const getConnection = (role: string, name?: string) => ({
    servers: broker.url,
    nkeySeed: readKeyEnv(role, name).LEASEHOLD_NATS_NKEY,
  });
  return { broker, dir, getKeyFile, readKeyEnv, getConnection };
}

export async function startSecuredPool(...flags: string[]) {
  const { getConnection, dir, ...rest } = await startSecuredBroker(flags);
  const ledger = resolveLedgerUrl(dir);
  const server = await startServer({
    connection: getConnection("controller"),
    dataDir: dir,
    ledger,
    relay: true,
    log: testLog,
  });
  onTestFinished(() => server.close());
  const connectPool = async (options: ClientOptions, name = "etl") => {
    const client = await connect(options);
    onTestFinished(() => client.close());
    return client.pool(name);
  };
  const pool = await connectPool(getConnection("operator"));
  await pool.configure();

  /** Connects as the user with the raw NATS client, which bypasses the SDK's validation. */
  async function connectRawClient(role: string, name?: string) {
    const nats = await connectNats(getConnection(role, name));
    onTestFinished(() => nats.close());
    const deniedSubjects: string[] = [];
    void (async () => {
      for await (const status of nats.status()) {
        if (status.type === "error" && status.error instanceof PermissionViolationError)
          deniedSubjects.push(status.error.subject);
      }
    })();
    /** Returns an array that collects the bodies of the messages on `subject`. */
    const collectMessages = (subject: string) => {
      const bodies: string[] = [];
      nats.subscribe(subject, {
        callback(error, message) {
          if (error === null) bodies.push(message.string());
        },
      });
      return bodies;
    };
    const publishRequest = (subject: string, body: object, reply?: string) =>
      nats.publish(subject, JSON.stringify({ correlationId: "c1", ...body }), reply ? { reply } : undefined);
    const sendRequest = async (subject: string, body: object, inbox: string) => {
      const options = { reply: `${inbox}.${crypto.randomUUID()}`, noMux: true, timeout: 30_000 };
      return (await nats.request(subject, JSON.stringify({ correlationId: "c1", ...body }), options)).json<any>();
    };
    return { nats, deniedSubjects, collectMessages, publishRequest, sendRequest };
  }

  return { ...rest, getConnection, pool, connectPool, connectRawClient };
}
