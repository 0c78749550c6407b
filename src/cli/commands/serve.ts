// `serve` and `dev`, the commands that run a controller and serve HTTP.
import { InvalidArgumentError, Option } from "commander";
import type { Command } from "commander";
import { DEFAULT_HOST, DEFAULT_PORT } from "../../server/http/address.ts";
import type { Address } from "../../server/http/address.ts";
import { ensureToken } from "../../server/http/token-file.ts";
import { waitForStopSignal, createStopSignal } from "../common/exit.ts";
import { resolveConnection } from "../common/connection.ts";
import type { ConnectionFlags } from "../common/connection.ts";
import { addExamples, addCommand } from "../common/options.ts";
import { parsePort } from "../common/values.ts";
import type { DevFlags } from "../dev/dev.ts";

interface ServeFlags extends ConnectionFlags, Address {
  readonly ledger?: string;
  readonly relay?: boolean;
  readonly relayPayloads?: boolean;
}

const PORT_VARIABLE = "LEASEHOLD_HTTP_PORT";
/**
 * Kubernetes sets `<NAME>_PORT` to such a URL for each Service, so one named `leasehold-http` sets `PORT_VARIABLE`. The
 * URL has the Service's port, which need not be the container's, so it is ignored.
 */
const SERVICE_LINK = /^(?:tcp|udp|sctp):\/\//;

/** Rejects an empty host, which would listen on every interface. */
function parseHost(text: string): string {
  if (text.trim() !== "") return text.trim();
  throw new InvalidArgumentError("Specify an address of this machine, or 0.0.0.0 for all of them.");
}

function addHttpOptions(command: Command): Command {
  const host = new Option("--host <address>", "the listen address of HTTP and the dashboard").default(DEFAULT_HOST);
  const port = new Option("--port <n>", `their port (default: ${DEFAULT_PORT}, or a free one if that is in use)`);
  if (!SERVICE_LINK.test(process.env[PORT_VARIABLE] ?? "")) port.env(PORT_VARIABLE);
  return command.addOption(host.env("LEASEHOLD_HTTP_HOST").argParser(parseHost)).addOption(port.argParser(parsePort));
}

export function addServe(program: Command): void {
  const command = addCommand(
    program,
    "serve",
    "run a controller; more of them on the same ledger are standbys",
    "nats",
    "data",
    "ledger",
  )
    .option("--relay", "copy events to a JetStream stream, as CloudEvents")
    .option("--relay-payloads", "the same with tenants' content, which every reader of the stream then sees");
  addExamples(
    addHttpOptions(command),
    "serve --nats nats://broker:4222 --data /var/lib/leasehold",
    "serve --host 0.0.0.0 --port 8470",
  ).action(async (flags: ServeFlags) => {
    const stopped = waitForStopSignal();
    const [{ startServer }, { createLog }] = await Promise.all([
      import("../../server/main.ts"),
      import("../common/log.ts"),
    ]);
    const log = createLog();
    const { data: dataDir, ledger, host, port } = flags;
    const connection = resolveConnection(flags);
    const http = { host, port, token: ensureToken(dataDir) };
    const relay = flags.relayPayloads ? { payloads: true } : flags.relay;
    const served = await startServer({ connection, dataDir, ledger, relay, http, log });
    log.info({ controllerId: served.controller.id, http: served.httpUrl }, "ready");
    await stopped;
    await served.close();
  });
}

export function addDev(program: Command): void {
  const command = addCommand(program, "dev", "run a private broker and a controller, for development", "data")
    .option("--nats-port <n>", "the broker's port (default: the last one, or else a free one)", parsePort)
    .option("--demo", "add three members, and three tenants with work for them");
  addExamples(addHttpOptions(command), "dev", "dev --demo --data /tmp/demo").action(async (flags: DevFlags) => {
    const stop = createStopSignal();
    await (await import("../dev/dev.ts")).runDev(flags, stop);
  });
}
