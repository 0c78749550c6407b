// Work that leaves something behind, or that only appears to. Each execution's pipeline names a function below.
import { exec, execFile, execSync, spawn } from "node:child_process";
import { pbkdf2 } from "node:crypto";
import { EventEmitter, once } from "node:events";
import { appendFileSync, existsSync, watch } from "node:fs";
import { readFile } from "node:fs/promises";
import { get } from "node:http";
import { connect, createServer } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";
import { Worker } from "node:worker_threads";
import { gunzip, gzip } from "node:zlib";
import { connect as connectNats } from "@nats-io/transport-node";
import pino from "pino";
import { connect as connectClient } from "leasehold";
import { runOutsideLease } from "leasehold/member";

/** Starts `sleep` in a session of its own, under a parent that exits at once, and prints its pid. */
const DAEMON = "setsid sleep 600 >/dev/null 2>&1 & echo $!";
const THREAD = `
  const { parentPort } = require("node:worker_threads");
  parentPort.on("message", () =>
    parentPort.postMessage(Number(require("node:child_process").execSync(${JSON.stringify(DAEMON)}))));`;

const sharedEmitter = new EventEmitter();
setInterval(() => sharedEmitter.emit("tick"), 20);
const sharedSubprocess = spawn("sleep", ["600"], { stdio: "ignore" });
// A lease waits only a second for a peer's first response, and a busy test process can take longer to send one.
const localServer = createServer((socket) => socket.once("data", (data) => socket.write(data)));
await once(localServer.listen(0, "127.0.0.1"), "listening");
let sharedThread;
let sharedSocket;
let sharedClient;
let databasePool;
let natsConnection;
let logger;
let cachedSubprocess;

const throwError = (message) => () => {
  throw new Error(message);
};
const waitForever = () => new Promise(() => {});
const readPid = async (child) => Number((await once(child.stdout, "data"))[0]);

async function waitForFile(file) {
  while (!existsSync(file)) await sleep(10);
}

async function spawnInThread(thread) {
  thread.postMessage(null);
  return (await once(thread, "message"))[0];
}

const subprocesses = {
  direct: () => spawn("sleep", ["600"]).pid,
  grandchild: () => readPid(spawn("sh", ["-c", "trap '' TERM; sleep 600 & echo $!; wait"])),
  detached: () => spawn("sleep", ["600"], { detached: true, stdio: "ignore", env: {} }).pid,
  withoutEnvironment: () => readPid(spawn("env", ["-i", "sh", "-c", "sleep 600 & echo $!"], { detached: true })),
  daemon: async () => Number((await promisify(exec)(DAEMON)).stdout),
  synchronous: () => Number(execSync(DAEMON)),
  async ownThread() {
    await using thread = new Worker(THREAD, { eval: true });
    return await spawnInThread(thread);
  },
  sharedThread: () => spawnInThread((sharedThread ??= runOutsideLease(() => new Worker(THREAD, { eval: true })))),
};

const leftovers = {
  timeout: () => setTimeout(() => {}, 600_000),
  interval: () => setInterval(() => {}, 600_000).unref(),
  loop: () => waitForFile("/nonexistent"),
  listener: () => sharedEmitter.on("tick", () => {}),
  server: () => createServer().listen(0, "127.0.0.1"),
  watcher: () => watch(import.meta.dirname),
  thread: () => new Worker(THREAD, { eval: true }),
  fetch: ({ url }) => fetch(`${url}/never`),
  query() {
    const socket = connect(localServer.address().port, "127.0.0.1").once("data", () => socket.write("ignore"));
    socket.write("echo");
  },
};

const pipelines = {
  getPid: () => process.pid,
  async waitForGate({ input }) {
    appendFileSync(`${input.gate}.started`, "");
    await waitForFile(input.gate);
    return process.pid;
  },
  waitForAbort: ({ attempt, signal }) => attempt > 1 || once(signal, "abort"),
  rejectLater() {
    void sleep(100).then(throwError("the late rejection"));
    return process.pid;
  },
  rejectAtOnce: () => void Promise.reject(new Error("the real error")),
  async rejectWhileRunning({ signal }) {
    void sleep(20).then(throwError("the real error"));
    await once(signal, "abort");
  },
  throwInCallback: () => new Promise(() => setTimeout(throwError("the real error"), 20)),
  throwInSharedListener({ input }) {
    sharedEmitter.once("tick", throwError("nobody's error"));
    return pipelines.waitForGate({ input });
  },
  /** The socket stays open, and its listener throws when the peer next sends something. */
  async throwOnNextMessage({ input }) {
    const socket = connect(input.port, "127.0.0.1");
    socket.write("echo");
    await once(socket, "data");
    socket.on("data", throwError("the late message"));
    return process.pid;
  },
  query: ({ input }) =>
    new Promise((resolve) => {
      sharedSocket ??= connect(input.port, "127.0.0.1");
      sharedSocket.once("data", input.shouldThrow ? throwError("the real error") : () => resolve(process.pid));
      sharedSocket.write("echo");
    }),
  exit: () => process.exit(3),
  async spawnAndThrow({ input }) {
    throw new Error(await subprocesses[input]());
  },
  async spawnAndWait({ input }) {
    appendFileSync(input.pidFile, `${await subprocesses[input.kind]()}`);
    return input.gate === undefined ? waitForever() : pipelines.waitForGate({ input });
  },
  getSharedSubprocessPid: () => sharedSubprocess.pid,
  leaveBehind({ input }) {
    void leftovers[input.kind](input);
    return process.pid;
  },
  async useConnections({ input, state }) {
    await (await fetch(input.url, { signal: AbortSignal.timeout(60_000) })).text();
    await new Promise((resolve) => get(input.url, (response) => response.resume().on("end", resolve)));
    databasePool ??= (await import(input.poolModule)).createPool(input.port);
    await databasePool.query();
    sharedClient ??= await connectClient(input.connection);
    await sharedClient.pool("etl").info();
    await Promise.all([state.set("cursor", "1"), readFile(import.meta.filename), promisify(gzip)("text")]);
    await Promise.all([promisify(pbkdf2)("a", "b", 1, 8, "sha256"), promisify(execFile)("true")]);
    clearTimeout(setTimeout(() => {}, 600_000));
    setTimeout(() => {}, 20);
    return process.pid;
  },
  async publish({ input: { servers, token } }) {
    natsConnection ??= await connectNats({ servers, token });
    natsConnection.publish("audit", "first\r\nline");
    natsConnection.publish("audit");
    return process.pid;
  },
  async logThroughThread({ input }) {
    if (logger === undefined) {
      const transport = pino.transport({ target: "pino/file", options: { destination: input } });
      await once(transport, "ready");
      logger = pino(transport);
    }
    logger.info("logged");
    return process.pid;
  },
  decompressInvalidInput: () => promisify(gunzip)("not gzip").catch(() => process.pid),
  async useCachedSubprocess({ tenantId }) {
    cachedSubprocess ??= spawn("cat");
    if (cachedSubprocess.signalCode !== null) throw new Error("the cached subprocess has ended");
    cachedSubprocess.stdin.write(tenantId);
    return String((await once(cachedSubprocess.stdout, "data"))[0]);
  },
  async removeListeners() {
    const listener = () => {};
    for (let index = 0; index < 1_000; index += 1) sharedEmitter.on("tick", listener).off("tick", listener);
    await once(sharedEmitter, "tick");
    new EventEmitter().on("tick", listener);
    return process.pid;
  },
  signalSubprocess() {
    spawn("sleep", ["600"]).kill();
    return process.pid;
  },
  waitForSubprocess({ attempt, input }) {
    if (attempt > 1) return attempt;
    const command = `echo $$ > ${input.pidFile}; ${input.script}`;
    return input.isSynchronous ? execSync(command) : promisify(exec)(command);
  },
  print({ input }) {
    for (let index = 0; index < input.lineCount; index += 1) console.log(`line ${index} `.padEnd(200, "."));
    if (input.shouldExit) process.exit(3);
  },
  throwWithCauses(_lease, { password }) {
    const errors = [new Error(`login with ${password} failed`), "no replica"];
    throw new Error("sync failed", { cause: new AggregateError(errors, "every host failed") });
  },
};

export default (values) => ({
  slots: Number(process.env.SLOTS ?? 1),
  work: (lease) => pipelines[lease.pipeline](lease, values),
});
