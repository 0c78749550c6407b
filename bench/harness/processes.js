// The processes and directories of one measurement, which are removed when it ends.
import { fork, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, mkdtempSync, rmSync } from "node:fs";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";

export const resolveBenchPath = (relative) => fileURLToPath(new URL(`../${relative}`, import.meta.url));

export async function findFreePort() {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address();
  await new Promise((resolve) => server.close(resolve));
  return port;
}

/** With BENCH_PROFILE set to a directory, each Node.js process leaves a CPU profile there. */
export function getProfileFlags(name) {
  const dir = process.env.BENCH_PROFILE;
  return dir ? ["--cpu-prof", `--cpu-prof-dir=${dir}`, `--cpu-prof-name=${name}.cpuprofile`] : [];
}

const open = new Set();
for (const signal of ["SIGINT", "SIGTERM"]) {
  process.once(
    signal,
    () => void Promise.all([...open].map((environment) => environment.close())).finally(() => process.exit(1)),
  );
}

class BenchEnvironment {
  dir = mkdtempSync(join(tmpdir(), "leasehold-bench-"));
  /** Pairs of a role and a pid. */
  processes = [];
  #cleanups = [];

  createDirectory(name) {
    const path = join(this.dir, name);
    mkdirSync(path, { recursive: true });
    return path;
  }

  defer(cleanup) {
    this.#cleanups.push(cleanup);
  }

  /** Resolves once the program has printed a line that matches `ready`. */
  async startServer(command, args, ready, options = {}) {
    const child = this.#stopOnClose(spawn(command, args, { stdio: ["ignore", "pipe", "pipe"], ...options }), "server");
    const printed = [];
    child.readyLine = await new Promise((resolve, reject) => {
      for (const input of [child.stdout, child.stderr]) {
        createInterface({ input }).on("line", (line) => (ready.test(line) ? resolve(line) : printed.push(line)));
      }
      child.on("error", reject).on("close", () => reject(new Error(`${command} ended:\n${printed.join("\n")}`)));
    });
    return child;
  }

  /** A process of its own that runs `module`; see `actor.js`. */
  startActor(module, name = "actor") {
    return createRemote(
      this.#stopOnClose(
        fork(resolveBenchPath("harness/actor.js"), [resolveBenchPath(module)], { execArgv: getProfileFlags(name) }),
        name,
      ),
    );
  }

  async close() {
    while (this.#cleanups.length > 0) await this.#cleanups.pop()();
    rmSync(this.dir, { recursive: true, force: true });
    open.delete(this);
  }

  #stopOnClose(child, role) {
    this.processes.push([role, child.pid]);
    const ended = new Promise((resolve) => child.on("exit", resolve).on("error", resolve));
    child.stop = (signal = "SIGTERM") => (child.kill(signal), ended);
    this.defer(() => child.stop());
    return child;
  }
}

/** Calls into a child that uses `serveCalls`, one call at a time. */
export function createRemote(child) {
  const call = (name, ...args) =>
    new Promise((resolve, reject) => {
      const onExit = () => reject(new Error(`a process ended during ${name}`));
      child.once("exit", onExit).once("message", ({ result }) => {
        child.off("exit", onExit);
        resolve(result);
      });
      child.send({ name, args });
    });
  return { call, stop: child.stop };
}

export async function withEnvironment(measure) {
  const environment = new BenchEnvironment();
  open.add(environment);
  try {
    return await measure(environment);
  } finally {
    await environment.close();
  }
}
