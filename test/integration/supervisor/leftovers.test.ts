import { mkdirSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { isOneWayNatsWrite } from "../../../src/sdk/member/nats-frames.ts";
import { readAllEvents } from "../../support/rig.ts";
import {
  ISOLATION_ADAPTER,
  startEchoServer,
  startGatedWork,
  startHttpServer,
  startIsolationRig,
  waitForPidFile,
} from "../../support/supervised-isolation.ts";
import { isRunning, writeModuleFile, submitAndWait, startSupervisedRig } from "../../support/supervised.ts";
import { createTempDir } from "../../support/temp-dir.ts";

test("a lease's children and grandchildren have ended when it is reported", async () => {
  const { pool } = await startIsolationRig();
  for (const kind of ["direct", "grandchild", "detached", "withoutEnvironment"]) {
    const { error } = await submitAndWait(pool, "spawnAndThrow", { input: kind });
    expect(error!.message, kind).toMatch(/^\d+$/);
    expect(isRunning(Number(error!.message)), kind).toBe(false);
  }
});

test("a lease's daemons have ended when it is reported, and the process and its own subprocess remain", async () => {
  const { pool, listPids } = await startIsolationRig();
  const before = listPids();
  for (const kind of ["daemon", "synchronous", "ownThread", "sharedThread"]) {
    const { error } = await submitAndWait(pool, "spawnAndThrow", { input: kind });
    expect(error!.message, kind).toMatch(/^\d+$/);
    expect(isRunning(Number(error!.message)), kind).toBe(false);
  }
  expect(isRunning((await submitAndWait(pool, "getSharedSubprocessPid")).output)).toBe(true);
  expect(listPids()).toEqual(before);
});

test.each(["daemon", "synchronous"])("a %s subprocess survives the end of another slot's lease", async (kind) => {
  const { pool } = await startIsolationRig({ env: { SLOTS: "2" } });
  const pidFile = join(createTempDir(), "pid");
  const owner = await startGatedWork(pool, "a", "spawnAndWait", { kind, pidFile });
  const pid = await waitForPidFile(pidFile);
  await submitAndWait(pool, "spawnAndThrow", { tenantId: "b", input: "direct" });
  expect(isRunning(pid)).toBe(true);
  await owner.finish();
  expect(isRunning(pid)).toBe(false);
});

test("a daemon of a process that is killed ends with it", async () => {
  const { pool, listPids } = await startIsolationRig();
  const pidFile = join(createTempDir(), "pid");
  const ref = await pool.submit({ tenantId: "a", pipeline: "spawnAndWait", input: { kind: "synchronous", pidFile } });
  const pid = await waitForPidFile(pidFile);
  process.kill(listPids()[0]!, "SIGKILL");
  await pool.result(ref);
  await expect.poll(() => isRunning(pid)).toBe(false);
});

test("work that leaves something pending keeps its outcome, and no other tenant enters its process", async () => {
  const [{ supervisor }, url] = await Promise.all([startSupervisedRig(), startHttpServer()]);
  const expectedReasons = {
    timeout: /left a timer that was set at .*isolation-adapter\.mjs:\d+/,
    interval: /left a timer/,
    loop: /left a timer that was set at .*isolation-adapter\.mjs:\d+/,
    listener: /left a listener that was added at .*isolation-adapter\.mjs:\d+/,
    server: /left a server/,
    watcher: /left a file watcher/,
    thread: /left a worker thread/,
    fetch: /left a fetch\(\) request/,
    query: /left a request on a socket/,
  };
  const checks = Object.entries(expectedReasons).map(async ([kind, reason]) => {
    const pool = await supervisor.run({ pool: kind, module: ISOLATION_ADAPTER });
    const [first, second] = await Promise.all([
      submitAndWait(pool, "leaveBehind", { tenantId: "a", input: { kind, url } }),
      submitAndWait(pool, "getPid", { tenantId: "b" }),
    ]);
    expect([first.status, second.status, second.attempts], kind).toEqual(["completed", "completed", 1]);
    expect(second.output, kind).not.toBe(first.output);
    const [drain] = await readAllEvents(pool, { types: ["MemberDrainRequested"], payloads: true });
    expect(drain!.data.reason).toMatch(/^lease \d+ left [^/]+$/);
    expect(drain!.payload?.reason ?? drain!.data.reason).toMatch(reason);
  });
  await Promise.all(checks);
});

test("keep-alive sockets, a lazily opened pool with an idle timer, and finished work do not cause a drain", async () => {
  const [rig, { port }, url] = await Promise.all([startIsolationRig(), startEchoServer(), startHttpServer()]);
  const packageDirectory = join(createTempDir(), "node_modules", "database");
  mkdirSync(packageDirectory, { recursive: true });
  const source = `
    import { once } from "node:events";
    import { connect } from "node:net";
    export function createPool(port) {
      const socket = connect(port, "127.0.0.1");
      let idleTimer;
      return { async query() {
        clearTimeout(idleTimer);
        socket.write("echo");
        await once(socket, "data");
        idleTimer = setTimeout(() => socket.end(), 600_000);
      } };
    }`;
  const poolModule = writeModuleFile(source, join(packageDirectory, "index.mjs"));
  const input = { port, url, poolModule, connection: rig.connection };
  const [pid] = rig.listPids();
  for (const tenantId of ["a", "b", "c"]) {
    const result = await submitAndWait(rig.pool, "useConnections", { tenantId, instance: "sync", input });
    expect(result).toMatchObject({ error: null, output: pid });
  }
  expect(await readAllEvents(rig.pool, { types: ["MemberDrainRequested"] })).toEqual([]);
});

test("a NATS publish, a log transport, a zlib error, removed listeners and a signalled subprocess cause no drain", async () => {
  const rig = await startIsolationRig();
  const [pid] = rig.listPids();
  const inputs = {
    publish: rig.connection,
    logThroughThread: join(createTempDir(), "log"),
    decompressInvalidInput: null,
    removeListeners: null,
    signalSubprocess: null,
  };
  for (const tenantId of ["a", "b"]) {
    for (const [pipeline, input] of Object.entries(inputs)) {
      expect(await submitAndWait(rig.pool, pipeline, { tenantId, input }), pipeline).toMatchObject({ output: pid });
    }
  }
});

test("a module that caches a subprocess on first use never gets one that an earlier lease's end has killed", async () => {
  const { pool } = await startIsolationRig();
  for (const tenantId of ["a", "b"]) {
    expect(await submitAndWait(pool, "useCachedSubprocess", { tenantId })).toMatchObject({
      output: tenantId,
      attempts: 1,
    });
  }
});

test.each([
  ["PUB audit 4\r\na\r\nb\r\nHPUB audit 2 3\r\nabc\r\nUNSUB 1\r\nPONG\r\n", true],
  ["PUB audit 0\r\n\r\nPUB service inbox 0\r\n\r\n", false],
  ["HPUB service inbox 2 3\r\nabc\r\n", false],
  ["PUB audit 0\r\n\r\nPING\r\n", false],
  ["PUB audit 9\r\nabc", false],
  ["POST / HTTP/1.1\r\n\r\n", false],
  ["", false],
])("isOneWayNatsWrite of %j is %s", (text, expected) => {
  expect(isOneWayNatsWrite(Buffer.from(text))).toBe(expected);
});

test.each([
  { maxLeases: 1, slots: 4, leaseCounts: [1, 1, 1] },
  { maxLeases: 2, slots: 1, leaseCounts: [2, 2] },
  { maxLeases: 3, slots: 2, leaseCounts: [3, 3] },
])(
  "with maxLeases $maxLeases and $slots slots, each process runs that many leases",
  async ({ maxLeases, slots, leaseCounts }) => {
    const { pool } = await startIsolationRig({ maxLeases, env: { SLOTS: `${slots}` } });
    const length = maxLeases * leaseCounts.length;
    const results = await Promise.all(Array.from({ length }, () => submitAndWait(pool, "getPid")));
    expect(results.filter(({ status }) => status !== "completed")).toEqual([]);
    const resultsByPid = Map.groupBy(results, ({ output }) => output);
    expect([...resultsByPid.values()].map((each) => each.length)).toEqual(leaseCounts);
  },
);
