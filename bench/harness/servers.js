// Each system's server, on loopback and on the same disk. Each resolves with the address that its clients take.
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { text } from "node:stream/consumers";
import { connect } from "../../dist/src/sdk/client/index.js";
import { randomUUID } from "node:crypto";
import { chmodSync, chownSync, existsSync, readdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { startBroker } from "../../dist/src/cli/broker/private-broker.js";
import { getBrokerSearchPath } from "../../dist/src/cli/broker/program.js";
import { findFreePort, resolveBenchPath, getProfileFlags, createRemote } from "./processes.js";

const CLI = resolveBenchPath("../dist/bin/leasehold.js");
const UNBUNDLED_CLI = resolveBenchPath("../dist/src/cli/main.js");
const NOBODY = 65_534;
/** Debian keeps PostgreSQL's programs off the PATH. */
const POSTGRES = "/usr/lib/postgresql";
const versions = existsSync(POSTGRES) ? readdirSync(POSTGRES).sort((a, b) => b - a) : [];
const env = { PATH: [...versions.map((version) => join(POSTGRES, version, "bin")), getBrokerSearchPath()].join(":") };

export function getServerVersion(program) {
  try {
    return /\d+(\.\d+)+/.exec(execFileSync(program, ["--version"], { env, encoding: "utf8" }))[0];
  } catch (cause) {
    throw new Error(`there is no ${program}; on Debian: apt-get install redis-server postgresql`, { cause });
  }
}

export async function startNats(environment) {
  const token = randomUUID();
  const configFile = join(environment.dir, "nats.conf");
  writeFileSync(configFile, `authorization { token: "${token}" }\njetstream { store_dir: "${environment.dir}" }`);
  const broker = await startBroker({ configFile, port: 0 });
  environment.defer(() => broker.stop("SIGKILL"));
  environment.processes.push(["broker", broker.pid]);
  return { servers: broker.url, token };
}

const getNatsEnv = ({ servers, token }) => ({ LEASEHOLD_NATS_URL: servers, LEASEHOLD_NATS_TOKEN: token });

/** `leasehold serve`, with `probe.js` loaded so that its memory can be read. */
export async function startController(environment, address, { data = "data", args = [], env: extraEnv = {} } = {}) {
  const dataDir = environment.createDirectory(data);
  const node = ["--expose-gc", "--import", resolveBenchPath("harness/probe.js"), ...getProfileFlags("controller")];
  // The probe delays appends by patching a module.
  const cli = extraEnv.BENCH_APPEND_DELAY_MS === undefined ? CLI : UNBUNDLED_CLI;
  const child = await environment.startServer(
    process.execPath,
    [...node, cli, "serve", "--data", dataDir, ...args],
    /"msg":"ready"/,
    { env: { ...getNatsEnv(address), ...extraEnv }, stdio: ["ignore", "pipe", "pipe", "ipc"] },
  );
  return { ...createRemote(child), dataDir, httpUrl: JSON.parse(child.readyLine).http };
}

async function startRedis(environment) {
  const port = await findFreePort();
  const password = randomUUID();
  const durable = ["--appendonly", "yes", "--appendfsync", "always", "--auto-aof-rewrite-percentage", "0"];
  const args = [
    "--bind",
    "127.0.0.1",
    "--port",
    port,
    "--requirepass",
    password,
    "--dir",
    environment.dir,
    "--save",
    "",
  ];
  await environment.startServer("redis-server", [...args, ...durable], /Ready to accept/, { env });
  return { host: "127.0.0.1", port, password };
}

async function startPostgres(environment) {
  const [port, dir, password] = [await findFreePort(), environment.createDirectory("postgres"), randomUUID()];
  const options = { env, cwd: dir };
  // PostgreSQL does not run as root.
  if (process.getuid() === 0) {
    Object.assign(options, { uid: NOBODY, gid: NOBODY });
    chmodSync(environment.dir, 0o711);
    chownSync(dir, NOBODY, NOBODY);
  }
  writeFileSync(join(dir, "password"), password);
  execFileSync("initdb", ["-D", "data", "-U", "bench", "-A", "md5", "--pwfile=password", "-N"], options);
  const settings = [
    "listen_addresses=127.0.0.1",
    "unix_socket_directories=",
    "shared_buffers=1GB",
    "max_wal_size=8GB",
    "jit=off",
    // A plan that was made while the jobs' table was empty scans all of it, which halves graphile-worker's rate.
    "enable_seqscan=off",
  ];
  const args = ["-D", "data", "-p", port, ...settings.flatMap((setting) => ["-c", setting])];
  await environment.startServer("postgres", args, /ready to accept connections/, options);
  return `postgres://bench:${password}@127.0.0.1:${port}/postgres`;
}

/** A broker and a controller, with a client and the command line for the pool "bench". */
export async function startLeasehold(environment, options) {
  const address = await startNats(environment);
  const controller = await startController(environment, address, options);
  const client = await connect(address);
  environment.defer(() => client.close());
  async function runCli(...args) {
    const child = spawn(process.execPath, [...getProfileFlags("cli"), CLI, ...args, "--pool", "bench"], {
      env: { ...getNatsEnv(address), LEASEHOLD_DATA: controller.dataDir },
      stdio: ["ignore", "ignore", "pipe"],
    });
    const [errors, [code]] = await Promise.all([text(child.stderr), once(child, "exit")]);
    if (code !== 0) throw new Error(`leasehold ${args.join(" ")} failed:\n${errors}`);
  }
  return { address, controller, client, pool: client.pool("bench"), runCli };
}

export const servers = {
  leasehold: async (environment) => (await startLeasehold(environment)).address,
  bullmq: startRedis,
  graphile: startPostgres,
  jetstream: startNats,
};
