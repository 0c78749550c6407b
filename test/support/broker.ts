import { execFileSync } from "node:child_process";
import { randomUUID } from "node:crypto";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { onTestFinished } from "vitest";
import type { TestContext } from "vitest";
import { startBroker } from "../../src/cli/broker/private-broker.ts";
import { getBrokerSearchPath } from "../../src/cli/broker/program.ts";
import { createTempDir } from "./temp-dir.ts";

/** Skips the test, with a reason, unless the `nats-server` on the PATH is at least `minVersion`. */
export function requireBrokerVersion(context: TestContext, minVersion: string) {
  const output = execFileSync("nats-server", ["--version"], { env: { PATH: getBrokerSearchPath() }, encoding: "utf8" });
  const version = /\d+\.\d+\.\d+/.exec(output)![0];
  const isOlder = version.localeCompare(minVersion, "en", { numeric: true }) < 0;
  context.skip(isOlder, `needs nats-server ${minVersion} or later on the PATH, which has ${version}`);
}

/**
 * Starts a real broker on a free loopback port, until the test ends. `config` replaces the default, which requires a
 * token.
 */
export async function startTestBroker(config?: string) {
  const directory = createTempDir();
  const token = randomUUID();
  const configFile = join(directory, "nats.conf");
  writeFileSync(configFile, config ?? `authorization { token: "${token}" }\njetstream { store_dir: "${directory}" }`);
  let broker = await startBroker({ configFile, port: 0 });
  onTestFinished(() => broker.stop("SIGKILL"));
  const { url, port } = broker;
  return {
    url,
    port,
    token,
    connection: { servers: url, token },
    env: { LEASEHOLD_NATS_URL: url, LEASEHOLD_NATS_TOKEN: token },
    kill: () => broker.stop("SIGKILL"),
    sendSignal: (name: NodeJS.Signals) => process.kill(broker.pid, name),
    /** Takes effect at the next `start`, or on SIGHUP. */
    writeConfig: (content: string) => writeFileSync(configFile, content),
    /** Restarts the broker on the same port. */
    async start() {
      broker = await startBroker({ configFile, port });
    },
  };
}
