// Real write failures: a small tmpfs that is private to the controller, or a file size limit. Neither
// needs root. The controller's log is on the same disk.
import { execFileSync, spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import { closeSync, fstatSync, mkdirSync, openSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { connect } from "leasehold";
import { startMember } from "leasehold/member";
import { describe, expect, onTestFinished, test } from "vitest";
import { getCheckpointFileName } from "../../../src/storage/checkpoints/directory.ts";
import { startTestBroker } from "../../support/broker.ts";
import { listLossEvents } from "../../support/cluster.ts";
import { CLI, runCli } from "../../support/processes.ts";
import { readAllEvents } from "../../support/rig.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";
import { createTempDir } from "../../support/temp-dir.ts";

const DISK_BYTES = 16 * 1024 * 1024;
const INPUT = "x".repeat(20_000);

interface Disk {
  /** Returns a command that runs `script` with the disk mounted at the directory `$0`. */
  readonly buildCommand: (script: string) => string[];
  fillDisk(pid: number, directory: string): void;
  freeSpace(pid: number, directory: string): void;
}

const resolveInProcessRoot = (pid: number, path: string) => join(`/proc/${pid}/root`, path);

const tmpfs: Disk = {
  buildCommand: (script) => [
    "unshare",
    "-rm",
    "sh",
    "-c",
    `mount -t tmpfs -o size=${DISK_BYTES} tmpfs "$0" && ${script}`,
  ],
  fillDisk(pid, directory) {
    expect(() => writeFileSync(resolveInProcessRoot(pid, join(directory, "filler")), Buffer.alloc(DISK_BYTES))).toThrow(
      /ENOSPC/,
    );
  },
  freeSpace: (pid, directory) => rmSync(resolveInProcessRoot(pid, join(directory, "filler"))),
};

const setFileSizeLimit = (pid: number, bytes: string) =>
  void execFileSync("prlimit", [`--pid=${pid}`, `--fsize=${bytes}:`]);
const fileSizeLimit: Disk = {
  buildCommand: (script) => ["prlimit", "sh", "-c", script],
  fillDisk: (pid) => setFileSizeLimit(pid, "1"),
  freeSpace: (pid) => setFileSizeLimit(pid, "unlimited"),
};

/** Both disks need Linux, and some systems deny `unshare` to unprivileged users. */
function isAvailable(disk: Disk) {
  const [program, ...args] = disk.buildCommand("true");
  return spawnSync(program!, [...args, import.meta.dirname]).status === 0;
}

/** `mountPath` is the subdirectory of the data directory that is on `disk`. */
async function startOnDisk(disk: Disk, mountPath: string) {
  const broker = await startTestBroker();
  const dataDir = createTempDir();
  const directory = join(dataDir, mountPath);
  mkdirSync(directory, { recursive: true });
  const [program, ...args] = disk.buildCommand('exec "$@" 2>> "$0/log"');
  const serveCommand = [process.execPath, CLI, "serve", "--data", dataDir, "--port", "0"];
  const child = spawn(program!, [...args, directory, ...serveCommand], {
    env: { PATH: process.env.PATH, ...broker.env },
  });
  const exited = once(child, "exit");
  onTestFinished(() => exited.then(() => {}, void child.kill("SIGKILL")));
  const client = await connect(broker.connection);
  onTestFinished(() => client.close());
  const pool = client.pool("etl");
  await pool.configure({ heartbeatMs: 200 });
  const { requestJson } = await connectPlainClient(broker.connection);
  const pid = child.pid!;

  return {
    pool,
    sendRequest: (op: string, fields: object = {}) => requestJson({ correlationId: "c", op, ...fields }),
    async startMember(handler: (lease: any) => unknown) {
      const member = await startMember({ ...broker.connection, pool: pool.name, closeGraceMs: 200, work: handler });
      onTestFinished(() => member.close());
      return member;
    },
    fillDisk: () => disk.fillDisk(pid, directory),
    freeSpace: () => disk.freeSpace(pid, directory),
    openStore() {
      const store = openSync(
        resolveInProcessRoot(pid, join(dataDir, "projections", "1", getCheckpointFileName(pool.name))),
        "r",
      );
      onTestFinished(() => closeSync(store));
      return store;
    },
    /** Checks the files as a crash now would leave them. */
    async verifyFiles() {
      const snapshotDirectory = createTempDir();
      child.kill("SIGSTOP");
      // Not `cpSync`, which would resolve the path to what this process sees there.
      execFileSync("cp", ["-r", `${resolveInProcessRoot(pid, dataDir)}/.`, snapshotDirectory]);
      const runs = ["audit", "projections"].map((command) => runCli([command, "verify", "--data", snapshotDirectory]));
      for (const run of await Promise.all(runs)) expect(run).toMatchObject({ code: 0 });
    },
  };
}

const createWork = (executionId: string) => ({
  tenantId: "acme",
  executionId,
  pipeline: "p",
  instance: "i",
  input: INPUT,
});

describe.each([
  ["a full file system", tmpfs],
  ["a limit on the size of files", fileSizeLimit],
])("%s", (_, disk) => {
  test.runIf(isAvailable(disk))(
    "rejects writes, loses nothing acknowledged, and recovers once space is freed",
    async () => {
      const { pool, sendRequest, startMember, fillDisk, freeSpace, openStore, verifyFiles } = await startOnDisk(
        disk,
        ".",
      );
      const startedIds: string[] = [];
      let unblockWork: () => void;
      const workGate = new Promise<void>((resolve) => (unblockWork = resolve));
      const handle = await startMember(async ({ executionId }) => {
        startedIds.push(executionId);
        await workGate;
        return INPUT;
      });
      const acknowledged = [(await pool.submit(createWork("first"))).executionId];
      await expect.poll(() => startedIds).toEqual(["first"]);

      const store = openStore();
      fillDisk();
      let reply;
      while ((reply = await sendRequest("submit", createWork(`e${acknowledged.length}`))).ok)
        acknowledged.push(reply.result.executionId);
      expect(reply.error).toMatchObject({ code: "unavailable", message: expect.stringMatching(/ledger.*disk/) });
      unblockWork!();
      await expect.poll(() => handle.pendingReleaseCount).toBe(1);
      // The controller reloads its pool, which may also fail for lack of space.
      await expect
        .poll(() => sendRequest("pool").then(({ ok, error }) => ok || /projections/.test(error.message)))
        .toBe(true);

      freeSpace();
      acknowledged.push((await pool.submit(createWork("last"))).executionId);
      expect((await pool.result(createWork("last"))).status).toBe("completed");
      expect(startedIds).toEqual(acknowledged);
      const released = await readAllEvents(pool, { types: ["LeaseReleased"] });
      expect(released.map(({ data }) => data.executionId)).toEqual(acknowledged);
      expect(await listLossEvents(pool)).toEqual([]);
      expect((await pool.executions()).entries.map(({ executionId }) => executionId)).toEqual(acknowledged);
      expect(fstatSync(store).nlink, "the projections were not deleted").toBe(1);
      await verifyFiles();
    },
  );
});

test.runIf(isAvailable(tmpfs))(
  "with only the projections' disk full, work continues and list operations are unavailable",
  async () => {
    const { pool, sendRequest, startMember, fillDisk, freeSpace, verifyFiles } = await startOnDisk(
      tmpfs,
      "projections",
    );
    await startMember(async ({ state }) => {
      const count = Number(await state.get("count")) + 1;
      await state.set("count", String(count));
      return count;
    });
    const runExecution = async (executionId: string) =>
      (await pool.result(await pool.submit(createWork(executionId)))).output;
    expect(await runExecution("e1")).toBe(1);
    await pool.executions();

    fillDisk();
    expect(await runExecution("e2")).toBe(2);
    expect((await sendRequest("executions")).error).toMatchObject({
      code: "unavailable",
      message: expect.stringMatching(/disk/),
    });
    expect(await runExecution("e3")).toBe(3);
    for (const id of ["e1", "e2"]) expect(await pool.submit(createWork(id))).toMatchObject({ duplicate: true });

    freeSpace();
    expect((await pool.executions()).entries.map(({ output }) => output)).toEqual([1, 2, 3]);
    expect(await pool.state({ tenantId: "acme", instance: "i" })).toEqual([{ name: "count", value: "3" }]);
    await verifyFiles();
  },
);

test.runIf(isAvailable(tmpfs))("a busy pool whose projections' disk fills loses no finished execution", async () => {
  const { pool, sendRequest, startMember, fillDisk, freeSpace, verifyFiles } = await startOnDisk(tmpfs, "projections");
  const startedIds: string[] = [];
  await startMember(({ executionId }) => void startedIds.push(executionId));
  const ids = Array.from({ length: 900 }, (_, n) => `e${n}`);
  const submitExecution = (executionId: string) => pool.submit({ tenantId: "acme", executionId, pipeline: "p" });
  const runExecutions = (executionIds: string[]) =>
    Promise.all(executionIds.map(async (id) => pool.result(await submitExecution(id))));
  await pool.executions();

  fillDisk();
  // Enough executions that some are already evicted from memory when the store's write fails.
  await runExecutions(ids.slice(0, 450));
  await expect.poll(async () => (await sendRequest("executions")).error?.message).toMatch(/check its disk/);
  await runExecutions(ids.slice(450));
  expect((await Promise.all(ids.map(submitExecution))).filter(({ duplicate }) => !duplicate)).toEqual([]);

  freeSpace();
  expect((await pool.executions({ limit: 1_000, status: "completed" })).entries).toHaveLength(ids.length);
  expect(startedIds.toSorted()).toEqual(ids.toSorted());
  await verifyFiles();
});
