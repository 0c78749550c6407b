// `leasehold dev`: starts a broker, a controller and optionally the demo, and stops them in reverse order.
import { once } from "node:events";
import { resolve, join } from "node:path";
import { randomBytes } from "node:crypto";
import { startServer } from "../../server/main.ts";
import type { Address } from "../../server/http/address.ts";
import { ensureToken } from "../../server/http/token-file.ts";
import { TokenSigner } from "../../server/tokens/signer.ts";
import { getEnvFilePath, quoteShellWord, writeEnvFile, readEnvFile, writeSecretFile } from "../common/env-file.ts";
import { createLog } from "../common/log.ts";
import { DEFAULT_DATA_DIR } from "../common/options.ts";
import { printLine } from "../common/output.ts";
import { startBroker } from "../broker/private-broker.ts";
import type { Broker } from "../broker/private-broker.ts";
import { tryLockDirectory } from "../../storage/checkpoints/directory.ts";

export interface DevFlags extends Address {
  readonly data: string;
  readonly natsPort?: number;
  readonly demo?: boolean;
}

const TOKEN_BYTES = 24;
const GENERATED_TOKEN = /^[0-9a-f]{48}$/;

type DevBroker = Broker & { readonly token: string };

/** Its files are in `<data>/broker`. `stack` stops the broker, and then unlocks its directory. */
async function startDevBroker(stack: AsyncDisposableStack, dataDir: string, port?: number): Promise<DevBroker> {
  const directory = resolve(dataDir, "broker");
  const lock = tryLockDirectory(directory);
  if (lock === undefined) {
    throw new Error(`\`leasehold dev\` is already running on ${dataDir}; use that one, or choose another --data`);
  }
  stack.defer(() => lock.release());
  // Reuse the port and token, so that members that are still running can reconnect.
  const previous = readEnvFile(dataDir);
  if (previous.isForeign) {
    throw new Error(
      `${getEnvFilePath(dataDir)} was not written by \`leasehold dev\`; move it away, or choose another --data`,
    );
  }
  const token = GENERATED_TOKEN.exec(previous.token ?? "")?.[0] ?? randomBytes(TOKEN_BYTES).toString("hex");
  const lastPort = Number(/:(\d+)$/.exec(previous.url ?? "")?.[1] ?? 0);

  const configFile = join(directory, "nats.conf");
  writeSecretFile(
    configFile,
    `authorization { token: "${token}" }\njetstream { store_dir: ${JSON.stringify(directory)} }\n`,
  );
  const broker = await startBroker({ configFile, port: port ?? lastPort }).catch((error: unknown) => {
    if (port !== undefined || lastPort === 0) throw error;
    return startBroker({ configFile, port: 0 });
  });
  stack.defer(() => broker.stop());
  return { ...broker, token };
}

/** The command as it must be typed in another terminal, in the same working directory. */
function formatCommandLine(args: string, { data }: DevFlags, { url }: DevBroker): string {
  const { npm_execpath: startedByNpm, LEASEHOLD_NATS_URL: otherBroker } = process.env;
  return [
    ...(otherBroker && otherBroker !== url ? ["env -u LEASEHOLD_NATS_URL"] : []),
    startedByNpm ? "npx leasehold" : `node ${quoteShellWord(process.argv[1]!)}`,
    args,
    ...(resolve(data) === resolve(DEFAULT_DATA_DIR) ? [] : ["--data", quoteShellWord(data)]),
  ].join(" ");
}

export async function runDev(flags: DevFlags, stop: AbortSignal): Promise<void> {
  await using stack = new AsyncDisposableStack();
  const broker = await startDevBroker(stack, flags.data, flags.natsPort);
  const log = createLog("warn");
  const connection = { servers: broker.url, token: broker.token };
  const http = { host: flags.host, port: flags.port, token: ensureToken(flags.data) };
  const served = await startServer({ connection, dataDir: flags.data, log, relay: true, http });
  stack.defer(() => served.close());
  const dashboardLink = await new TokenSigner(http.token).createSignInLink(served.httpUrl!);
  writeEnvFile(flags.data, broker.url, broker.token, { url: served.httpUrl!, token: http.token });
  const brokerExited = new AbortController();
  void broker.exited.then(() => brokerExited.abort());
  const signal = AbortSignal.any([stop, brokerExited.signal]);
  const formatCommand = (args: string): string => formatCommandLine(args, flags, broker);

  for (const pool of await served.ledger.listPools()) {
    printLine(`Found the history of pool ${pool}: ${(await served.ledger.readHead(pool)).position} events.`);
  }
  printLine(`Leasehold is ready on ${broker.url}. The address and the token are in ${getEnvFilePath(flags.data)}.`);
  printLine(`Dashboard: ${dashboardLink}`);
  if (flags.demo) {
    const { runDemo } = await import("../demo/demo.ts");
    await runDemo({ connection, log, signal, formatCommand, dashboardLink });
  } else {
    printLine(`Try \`${formatCommand("pool set etl")}\` in a second terminal. Ctrl-C stops everything.`);
    if (!signal.aborted) await once(signal, "abort");
  }
  if (!stop.aborted) throw new Error("nats-server exited, so everything else was stopped too");
}
