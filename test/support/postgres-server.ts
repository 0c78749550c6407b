// Real PostgreSQL servers and PgBouncer, on free loopback ports. Tests connect as a role that is no superuser.
import { execFile, spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import {
  appendFileSync,
  chownSync,
  existsSync,
  globSync,
  mkdtempSync,
  realpathSync,
  rmSync,
  writeFileSync,
} from "node:fs";
import { createServer } from "node:net";
import type { AddressInfo } from "node:net";
import { tmpdir } from "node:os";
import { delimiter, dirname, join } from "node:path";
import { promisify } from "node:util";
import pg from "pg";
import { onTestFinished } from "vitest";
import { shareInFile } from "./file-scope.ts";

const NOBODY = 65_534;
/** PostgreSQL and PgBouncer do not run as root. */
const USER = process.getuid?.() === 0 ? { uid: NOBODY, gid: NOBODY } : undefined;
export const PASSWORD = "hunter2-of-the-ledger";

function findDirectoryOf(program: string) {
  // Debian keeps these programs off a user's PATH.
  const debian = globSync("/usr/lib/postgresql/*/bin").sort((a, b) => b.localeCompare(a, "en", { numeric: true }));
  const directories = [...(process.env["PATH"] ?? "").split(delimiter), ...debian, "/usr/sbin"];
  const path = directories.map((directory) => join(directory, program)).find(existsSync);
  return path && dirname(realpathSync(path));
}

const POSTGRES_DIRECTORY = process.env["LEASEHOLD_TEST_POSTGRES_BIN"] || findDirectoryOf("initdb");
const PGBOUNCER_DIRECTORY = findDirectoryOf("pgbouncer");
/** With LEASEHOLD_TEST_POSTGRES=required, a missing program fails its tests instead of skipping them. */
const IS_REQUIRED = process.env["LEASEHOLD_TEST_POSTGRES"] === "required";
export const HAS_POSTGRES = IS_REQUIRED || POSTGRES_DIRECTORY !== undefined;
export const HAS_PGBOUNCER = HAS_POSTGRES && (IS_REQUIRED || PGBOUNCER_DIRECTORY !== undefined);

async function findFreePort() {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address() as AddressInfo;
  await once(server.close(), "close");
  return port;
}

function createOwnedDirectory() {
  const directory = mkdtempSync(join(tmpdir(), "leasehold-test-postgres-"));
  if (USER) chownSync(directory, NOBODY, NOBODY);
  return directory;
}

/** Resolves once its log matches `ready`. */
async function startProgram(path: string, args: string[], cwd: string, ready: RegExp) {
  const child = spawn(path, args, { ...USER, cwd, env: { LC_ALL: "C" }, stdio: ["ignore", "ignore", "pipe"] });
  const [exited, started] = [once(child, "close"), Promise.withResolvers<void>()];
  let [log, isReady] = ["", false];
  child.stderr.on("data", (chunk) => {
    log += chunk;
    if ((isReady ||= ready.test(log))) started.resolve();
  });
  await Promise.race([started.promise, exited.then(() => Promise.reject(new Error(`${path} exited:\n${log}`)))]);
  return {
    pid: child.pid!,
    readLog: () => log,
    stop(signal: NodeJS.Signals) {
      child.kill(signal);
      return exited;
    },
  };
}

const createSchemaName = () => `test_${randomBytes(6).toString("hex")}`;

export const formatPostgresUrl = (ports: number[], schema: string, user = "app") =>
  `postgres://${user}:${PASSWORD}@${ports.map((port) => `127.0.0.1:${port}`).join()}/app?schema=${schema}`;

export const getSchema = (url: string) => /schema=(\w+)/.exec(url)![1]!;

export class PostgresServer {
  readonly directory = createOwnedDirectory();
  readonly dataDirectory = join(this.directory, "data");
  port = 0;
  #program: Awaited<ReturnType<typeof startProgram>> | undefined;

  /** `settings` are lines of postgresql.conf. With `primary`, it becomes a replica of that server. */
  async create(settings: string[] = [], primary?: PostgresServer) {
    const passwordFile = this.writeFile("password", PASSWORD);
    if (primary) await this.#run("pg_basebackup", "-d", primary.adminUrl, "-R", "-c", "fast", "--no-sync");
    else await this.#run("initdb", "-U", "admin", "-A", "scram-sha-256", `--pwfile=${passwordFile}`, "--no-sync");
    const common = ["listen_addresses = '127.0.0.1'", `unix_socket_directories = '${this.directory}'`];
    appendFileSync(join(this.dataDirectory, "postgresql.conf"), `${[...common, ...settings].join("\n")}\n`);
    // Another process may take the port first.
    for (let attempt = 1; this.#program === undefined; attempt += 1) {
      this.port = await findFreePort();
      await this.start().catch((error) => attempt < 3 || Promise.reject(error));
    }
    if (primary) return this;
    await this.query(`CREATE ROLE app LOGIN PASSWORD '${PASSWORD}'`, "postgres");
    await this.query("CREATE DATABASE app OWNER app", "postgres");
    return this;
  }

  get adminUrl() {
    return `postgres://admin:${PASSWORD}@127.0.0.1:${this.port}`;
  }

  get log() {
    return this.#program!.readLog();
  }

  /** The URL of a new, empty ledger. */
  createUrl(user?: string) {
    return formatPostgresUrl([this.port], createSchemaName(), user);
  }

  /** Writes a file that only the server's user can read, and returns its path. */
  writeFile(name: string, content: string | Buffer) {
    const path = join(this.directory, name);
    writeFileSync(path, content, { mode: 0o600 });
    if (USER) chownSync(path, NOBODY, NOBODY);
    return path;
  }

  async connect(database = "app") {
    const client = new pg.Client(`${this.adminUrl}/${database}`).on("error", () => {});
    await client.connect();
    return client;
  }

  /** Runs `sql` as a superuser, without waiting for a replica. Returns its rows. */
  async query(sql: string, database?: string) {
    const client = await this.connect(database);
    try {
      await client.query("SET synchronous_commit = local");
      return (await client.query(sql)).rows as any[];
    } finally {
      await client.end();
    }
  }

  /** Resolves once new sessions have the value. */
  async changeSetting(name: string, value: string) {
    await this.query(`ALTER SYSTEM SET ${name} = '${value}'`);
    await this.query("SELECT pg_reload_conf()");
    while ((await this.query(`SHOW ${name}`))[0][name] !== value);
  }

  async start() {
    const args = ["-D", this.dataDirectory, "-p", String(this.port)];
    const ready = /ready to accept (read-only )?connections/;
    this.#program = await startProgram(join(POSTGRES_DIRECTORY!, "postgres"), args, this.directory, ready);
  }

  /** Ends every process of the server without a checkpoint, so the next start is a crash recovery. */
  async crash() {
    await this.#program?.stop("SIGQUIT");
  }

  async destroy() {
    await this.crash();
    rmSync(this.directory, { recursive: true, force: true });
  }

  async #run(program: string, ...args: string[]) {
    if (POSTGRES_DIRECTORY === undefined) throw new Error("PostgreSQL's initdb was not found");
    const options = { ...USER, cwd: this.directory, env: { LC_ALL: "C" } };
    const encoding = program === "initdb" ? ["-E", "UTF8"] : [];
    await promisify(execFile)(join(POSTGRES_DIRECTORY, program), ["-D", "data", ...encoding, ...args], options);
  }
}

/** Starts a server until the test ends. */
export function startPostgres(settings?: string[], primary?: PostgresServer) {
  const server = new PostgresServer();
  onTestFinished(() => server.destroy());
  return server.create(settings, primary);
}

const getShared = shareInFile(
  () => {
    const server = new PostgresServer();
    return { server, creation: server.create() };
  },
  ({ server }) => server.destroy(),
);

/** One server for the tests of a file that neither stop nor configure it. */
export const getSharedPostgres = () => getShared().creation;

/** The URL of a new, empty ledger on the shared server. */
export async function createPostgresUrl() {
  return (await getSharedPostgres()).createUrl();
}

/** Starts PgBouncer in transaction mode with two server connections, until the test ends. Returns its port. */
export async function startPgBouncer(server: PostgresServer) {
  const port = await findFreePort();
  const config = `[databases]
app = host=127.0.0.1 port=${server.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = ${port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = ${server.writeFile("users.txt", `"app" "${PASSWORD}"`)}
pool_mode = transaction
default_pool_size = 2
server_round_robin = 1`;
  const path = join(PGBOUNCER_DIRECTORY ?? "", "pgbouncer");
  const program = await startProgram(path, [server.writeFile("pgbouncer.ini", config)], server.directory, /process up/);
  onTestFinished(() => program.stop("SIGKILL").then(() => {}));
  return port;
}
