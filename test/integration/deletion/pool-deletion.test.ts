import { globSync } from "node:fs";
import { join } from "node:path";
import { jetstreamManager } from "@nats-io/jetstream";
import { connect } from "leasehold";
import { expect, onTestFinished, test } from "vitest";
import { systemRandom } from "../../../src/platform/random.ts";
import { DeletionLog } from "../../../src/storage/deletions/deletion-log.ts";
import { CommitBuilder } from "../../../src/storage/ledger/commit-builder.ts";
import { EMPTY_HEAD, getSnapshotStream } from "../../../src/storage/ledger/ledger.ts";
import { openLedger } from "../../../src/storage/open-ledger.ts";
import { startTestBroker } from "../../support/broker.ts";
import { startCluster, STORES } from "../../support/cluster.ts";
import { createSubmission } from "../../support/gated-work.ts";
import { findFilesContaining } from "../../support/markers.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";
import { runCli, startServe } from "../../support/processes.ts";
import { readAllEvents, startRig, waitForAbort } from "../../support/rig.ts";
import { isRunning, startRun, startSupervisedRig } from "../../support/supervised.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { resolveLedgerUrl } from "../../support/test-ledger.ts";
import { createErrorResponse, startHttpServer } from "../http/http-server.ts";
import { submitMany } from "../subscribing/history.ts";

const MARKER = "content-of-the-deleted-pool";
const NOT_FOUND = { code: "pool_not_found" };
const FAST_HEARTBEATS = { heartbeatMs: 100 };

const listProjectionFiles = (dataDir: string) => globSync("projections/*/etl-*", { cwd: dataDir });

async function openTestLedger(location: string) {
  const ledger = await openLedger(location);
  onTestFinished(() => ledger.close());
  return ledger;
}

test("`pool delete` removes the history, snapshots, projections and relay stream, and leaves a record", async () => {
  const broker = await startTestBroker();
  const [leaderDir, standbyDir, stoppedDir] = [createTempDir(), createTempDir(), createTempDir()];
  const env = { ...broker.env, LEASEHOLD_LEDGER: join(leaderDir, "ledger.db") };
  const client = await connect(broker.connection);
  onTestFinished(() => client.close());
  const pool = client.pool("etl");
  const leader = await startServe(env, leaderDir, "--relay", "--relay-payloads");
  await pool.configure();
  await submitMany(pool, 50, { input: MARKER });
  const [standby, stopped] = await Promise.all([startServe(env, standbyDir), startServe(env, stoppedDir)]);
  await stopped.kill();
  const ledger = await openTestLedger(env.LEASEHOLD_LEDGER);
  const snapshot = new CommitBuilder<any>(EMPTY_HEAD, 0, systemRandom);
  snapshot.add({ type: "SnapshotPayloads", data: {}, payload: `{"text":"${MARKER}"}` }, "1", { subject: "test" });
  await ledger.append(getSnapshotStream("etl", "1-incomplete"), snapshot.seal());
  const manager = await jetstreamManager((await connectPlainClient(broker.connection)).nats);
  const last = (await readAllEvents(pool)).at(-1)!;
  await expect
    .poll(async () => (await manager.streams.info("LEASEHOLD_EVENTS_etl")).state.messages)
    .toBe(last.position);

  const preview = await runCli(["pool", "delete", "etl"], { env });
  expect(preview).toMatchObject({
    code: 2,
    stdout: expect.stringMatching(/queued +50/),
    stderr: expect.stringContaining("--yes"),
  });
  expect((await pool.info()).position).toBe(last.position);

  const lastHead = last.cursor.slice(last.cursor.indexOf(":") + 1);
  const deleted = await runCli(["pool", "delete", "etl", "--yes", "--actor", "ada"], { env });
  expect(deleted).toMatchObject({ code: 0, stdout: expect.stringContaining(lastHead) });
  expect(await client.pools()).toEqual([]);
  expect(await ledger.listSnapshotIds("etl")).toEqual([]);
  expect(await Array.fromAsync(manager.streams.names())).toEqual([]);
  expect(listProjectionFiles(leaderDir)).toEqual([]);
  await expect.poll(() => listProjectionFiles(standbyDir)).toEqual([]);
  await expect(pool.info()).rejects.toMatchObject({ ...NOT_FOUND, message: expect.stringContaining(lastHead) });
  expect((await runCli(["pool", "deletions", "etl"], { env })).stdout).toMatch(new RegExp(`ada .* ${lastHead}`));

  const audited = await runCli(["audit", "verify", "--pool", "etl"], { env });
  expect(audited).toMatchObject({ code: 0, stdout: expect.stringContaining(lastHead) });

  // Its ledger has no pool, which must not be taken for a lost ledger.
  expect(listProjectionFiles(stoppedDir)).not.toEqual([]);
  await startServe(env, stoppedDir);
  expect(listProjectionFiles(stoppedDir)).toEqual([]);
  expect([...leader.stderr, ...standby.stderr].filter((line) => /"level":(50|"error")/.test(line))).toEqual([]);
  // Closing a descriptor releases this process's SQLite locks, so the files are read last.
  expect(findFilesContaining(leaderDir, MARKER)).toEqual([]);
});

test("processes, waiters and subscribers get an outcome, and only `configure` uses the name again", async () => {
  const rig = await startRig(FAST_HEARTBEATS);
  const { pool, client } = rig;
  const neighbour = client.pool("other");
  await neighbour.configure();
  const neighbourRef = await neighbour.submit(createSubmission("kept"));
  const member = await rig.startMember({ work: ({ signal }) => waitForAbort(signal) });
  const worker = await rig.startWorker({ run: ({ signal }) => waitForAbort(signal) });
  await pool.ensureContainer({ tenantId: "acme", containerId: "poller" });
  const waiter = pool.result(await pool.submit(createSubmission("running"))).catch((error) => error);
  const subscriber = readAllEvents(pool, { follow: true }).catch((error) => error);
  const { ledgerId } = await pool.info();

  const deletions = await Promise.all([pool.delete(), pool.delete()]);
  expect(deletions).toEqual([deletions[0], deletions[0]]);
  expect(deletions[0]).toMatchObject({ pool: "etl", ledgerId, isComplete: true });
  expect(await Promise.all([waiter, subscriber, member.closed(), worker.closed()])).toMatchObject([
    NOT_FOUND,
    NOT_FOUND,
    { code: "pool_deleted" },
    { code: "pool_deleted" },
  ]);
  await expect(rig.startMember({ work() {} })).rejects.toMatchObject({ code: "pool_deleted" });
  await expect(pool.submit(createSubmission("late"))).rejects.toMatchObject(NOT_FOUND);
  await expect(pool.delete()).rejects.toMatchObject(NOT_FOUND);
  expect(await client.pools()).toEqual(["other"]);
  expect(await neighbour.execution(neighbourRef)).toMatchObject({ status: "queued" });

  expect((await pool.configure()).ledgerId).not.toBe(ledgerId);
  await rig.startMember({ work: () => "new" });
  expect(await pool.result(await pool.submit(createSubmission("running")))).toMatchObject({ output: "new" });
  await pool.delete();
  expect(await pool.deletions()).toMatchObject([{ ledgerId }, { isComplete: true }]);
});

test("neither a late duplicate nor a worker of the deleted pool affects a new pool of the same name", async () => {
  const { pool, connection } = await startRig();
  const { requestJson } = await connectPlainClient(connection);
  const { cursor } = (await readAllEvents(pool)).at(-1)!;
  const { deletionId, ledgerId } = await pool.delete();
  const created = await pool.configure();

  for (const fields of [{ deletionId }, { ledgerId }]) {
    const reply = await requestJson({ op: "delete", correlationId: "late", ...fields });
    expect(reply.result).toMatchObject({ ledgerId, isComplete: true });
  }
  const mixed = await requestJson([
    { op: "delete", correlationId: "1", ledgerId: "unknown" },
    { op: "pool", correlationId: "2" },
  ]);
  expect(mixed).toMatchObject([{ error: NOT_FOUND }, { result: { ledgerId: created.ledgerId } }]);

  const { requestJson: requestAsWorker } = await connectPlainClient(connection, "leasehold.inbox.member.etl.w");
  const resume = { op: "resume", correlationId: "1", incarnation: "i", role: "worker", leases: [1], cursor };
  expect(await requestAsWorker(resume, "leasehold.v1.etl.member.w")).toMatchObject({ error: { code: "pool_deleted" } });
  expect(await pool.info()).toMatchObject({ ledgerId: created.ledgerId, position: created.position });
});

test.for(STORES)("on %s, a standby completes the deletion of a killed leader, and so does a restart", async (store) => {
  const { pool, client, dataDir, ledger: location, addLeader, addController } = await startCluster(store);
  const leader = await addLeader();
  await submitMany(pool, 3_000, { input: "x".repeat(1_000) });
  const standby = await addController();
  const ledger = await openTestLedger(location);
  const log = new DeletionLog(ledger);
  const deleteAndKill = async (controller: typeof leader, expectedCount: number) => {
    const deleting = pool.delete();
    await expect
      .poll(() => log.sync().then(() => log.listDeletions("etl").length), { interval: 1 })
      .toBe(expectedCount);
    await controller.kill();
    return { deleting };
  };

  const { position } = await pool.info();
  const first = await deleteAndKill(leader, 1);
  expect((await first.deleting).head!.position).toBeGreaterThanOrEqual(position);
  expect([await client.pools(), listProjectionFiles(dataDir)]).toEqual([[], []]);

  await pool.configure();
  await submitMany(pool, 3_000, { input: "x".repeat(1_000) });
  const second = await deleteAndKill(standby, 2);
  await addController();
  expect(await second.deleting).toMatchObject({ isComplete: true });
  expect([await client.pools(), listProjectionFiles(dataDir)]).toEqual([[], []]);
});

test("a controller resumes a deletion whose stream is already gone, without a request", async () => {
  const rig = await startRig();
  const { ledgerId } = await rig.pool.info();
  await rig.stopController();
  const ledger = await openTestLedger(resolveLedgerUrl(rig.dataDir) ?? join(rig.dataDir, "ledger.db"));
  const log = new DeletionLog(ledger);
  const [ref, actor] = [{ pool: "etl", deletionId: "d" }, { subject: "test" }];
  const head = await ledger.readHead("etl");
  await log.appendEvent(actor, () => ({
    type: "PoolDeletionRequested",
    data: { ...ref, ledgerId, controllerId: "c" },
  }));
  await log.appendEvent(actor, () => ({ type: "PoolDeleted", data: { ...ref, head } }));
  await ledger.deleteStream("etl");
  await rig.startController();
  await expect.poll(() => log.sync().then(() => log.listDeletions("etl"))).toMatchObject([{ head, isComplete: true }]);
});

test("a pool that is halted by corruption can be deleted", async () => {
  const rig = await startRig();
  await rig.stopController();
  const ledger = await openTestLedger(resolveLedgerUrl(rig.dataDir) ?? join(rig.dataDir, "ledger.db"));
  const builder = new CommitBuilder(await ledger.readHead("etl"), Date.now(), systemRandom);
  builder.add({ type: "LeasingResumed", data: { tenantId: null } }, "1", { subject: "test" });
  await ledger.append("etl", { ...builder.seal(), hash: "0".repeat(64) });
  await rig.startController();
  await expect(rig.pool.info()).rejects.toMatchObject({ code: "ledger_damaged" });
  expect(await rig.pool.delete()).toMatchObject({ isComplete: true });
  expect((await rig.pool.configure()).position).toBe(2);
});

test("over HTTP only an operator may delete, and the tokens that are limited to the pool are revoked", async () => {
  const { http, pool, createTenantClient } = await startHttpServer();
  const [limited, unlimited] = [await createTenantClient("a", { pool: "etl" }), await createTenantClient("a")];
  const rejected = await limited.post("delete", {});
  expect(rejected).toMatchObject(createErrorResponse(403, "forbidden"));
  expect(rejected.body.error.message).toContain("op: delete ");
  const deleted = await http.post("delete", {}, { "idempotency-key": "first" });
  expect(deleted).toMatchObject({ status: 200, body: { deletionId: "first", isComplete: true } });
  expect(await http.get("pool")).toMatchObject(createErrorResponse(404, "pool_not_found"));

  const { ledgerId } = await pool.configure();
  expect(await http.post("delete", {}, { "idempotency-key": "first" })).toEqual(deleted);
  expect((await http.get("pool")).body.ledgerId).toBe(ledgerId);
  expect((await http.get("deletions")).body.deletions).toHaveLength(1);
  expect([(await limited.get("queue")).status, (await unlimited.get("queue")).status]).toEqual([401, 200]);
});

test("a supervisor stops its processes and does not create the pool again, even when it is scaled to zero", async () => {
  const { pool, client, broker, supervisor, run } = await startSupervisedRig({ min: 0 }, FAST_HEARTBEATS);
  const [command] = await Promise.all([startRun(broker.env), run()]);
  await pool.delete();
  expect(await command.exited).toBe(1);
  expect(command.stderr.join("\n")).toContain('pool "etl" was deleted');
  expect(command.listChildPids().filter(isRunning)).toEqual([]);
  await expect.poll(() => supervisor.status()).toEqual([]);
  expect(await client.pools()).toEqual([]);
});
