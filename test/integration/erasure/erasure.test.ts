import { copyFileSync, cpSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { connect } from "leasehold";
import type { ErasureInfo } from "leasehold";
import { expect, onTestFinished, test } from "vitest";
import { getCheckpointFileName } from "../../../src/storage/checkpoints/directory.ts";
import { startTestBroker } from "../../support/broker.ts";
import { startCluster } from "../../support/cluster.ts";
import { searchFiles } from "../../support/markers.ts";
import { runCli, startServe } from "../../support/processes.ts";
import { readAllEvents } from "../../support/rig.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { expectReadable, expectStored, findMarkers, readMarkers } from "./tenant-content.ts";
import { startProcesses, storeContent } from "./tenant-content.ts";

const acme = { tenantId: "acme" };
/** Compressed event data can have "acme#" by chance. */
const ANY_MARKER = /acme#[a-z]{5}/;

async function verifyLedger(dataDir: string, ...args: string[]) {
  const { stdout } = await runCli(["audit", "verify", "--data", dataDir, "--json", ...args]);
  const { ok, pools } = JSON.parse(stdout);
  expect({ ok, pools }).toMatchObject({ ok: true });
  return `${pools[0].head.position}:${pools[0].head.hash}`;
}

async function startPopulatedCluster(waitingCount?: number) {
  const cluster = await startCluster("SQLite");
  const leader = await cluster.addLeader();
  await startProcesses(cluster.connection);
  await Promise.all([storeContent(cluster.pool, "acme", waitingCount), storeContent(cluster.pool, "zeta")]);
  /** It has a data directory of its own, as on another machine, and has saved the content when this resolves. */
  const addRemoteController = async (dataDir = createTempDir()) => {
    const { servers, token } = cluster.connection;
    const env = { LEASEHOLD_NATS_URL: servers, LEASEHOLD_NATS_TOKEN: token, LEASEHOLD_LEDGER: cluster.ledger };
    return { ...(await startServe(env, dataDir)), dataDir };
  };
  return { ...cluster, leader, addRemoteController };
}

const waitForContent = (directory: string) => expect.poll(() => findMarkers(directory, "acme")).not.toEqual([]);

test("the content is in no file of any controller, and all else is intact", async () => {
  const { pool, dataDir, addController, addRemoteController } = await startPopulatedCluster();
  const [standby, stopped] = await Promise.all([addRemoteController(), addRemoteController()]);
  const [killed, hung] = [await addController(), await addController()];
  const directories = [standby.dataDir, stopped.dataDir, ...["2", "3"].map((n) => join(dataDir, "projections", n))];
  for (const directory of directories) await waitForContent(directory);
  await Promise.all([stopped.kill(), killed.kill()]);
  hung.sendSignal("SIGSTOP");
  const storeName = getCheckpointFileName("etl");
  mkdirSync(join(dataDir, "projections/rebuild"));
  for (const name of ["rebuild/side.db", `1/${storeName}.refill`, `2/${storeName}.rebuilt`])
    writeFileSync(join(dataDir, "projections", name), "acme#leftover");

  expectStored(dataDir, "acme");
  await expectReadable(pool, "acme");
  const head = await verifyLedger(dataDir);
  const statuses = new Set<string>();
  expect(await pool.eraseTenant(acme, { onProgress: ({ status }) => statuses.add(status) })).toMatchObject({
    status: "erased",
    removed: { executions: 2, schedules: 1, containers: 1, stateEntries: 1 },
  });
  expect(searchFiles(dataDir, ANY_MARKER)).toEqual({});
  expect(searchFiles(standby.dataDir, ANY_MARKER)).toEqual({});
  expect([...statuses]).toEqual(["stopping", "removing"]);

  expect(await readMarkers(pool, "acme")).toEqual([]);
  expect(await pool.execution({ ...acme, executionId: "completed" })).toMatchObject({ isErased: true });
  expect(await readAllEvents(pool, { ...acme, types: ["ScheduleEnsured"] })).toMatchObject([{ isErased: true }]);
  await expect(pool.retry({ ...acme, executionId: "failed" })).rejects.toThrow(/erased/);
  expect((await pool.usage(acme)).reduce((sum, { leases }) => sum + leases, 0)).toBe(4);
  expectStored(dataDir, "zeta");
  await expectReadable(pool, "zeta");
  await verifyLedger(dataDir, "--head", head);

  hung.sendSignal("SIGCONT");
  expect(searchFiles(stopped.dataDir, ANY_MARKER)).not.toEqual({});
  await addRemoteController(stopped.dataDir);
  expect(searchFiles(stopped.dataDir, ANY_MARKER)).toEqual({});
  await expect.poll(() => findMarkers(join(dataDir, "projections/3"), "zeta")).not.toEqual([]);
  expect(searchFiles(dataDir, ANY_MARKER)).toEqual({});

  expect((await pool.result(await pool.submit({ ...acme, pipeline: "complete" }))).output).toBe("acme#output");
});

test("an erasure completes although its leader is killed in each step", async () => {
  const { pool, dataDir, leader: firstLeader, addController } = await startPopulatedCluster(5_000);
  const head = await verifyLedger(dataDir);
  const killPoints: ((erasure: ErasureInfo) => boolean)[] = [
    ({ status }) => status === "stopping",
    ({ status }) => status === "removing",
    ({ progress }) => progress?.phase === "replicas",
  ];
  let leader = firstLeader;
  let replacement: Promise<unknown> | undefined;
  const onProgress = (erasure: ErasureInfo) => {
    if (replacement !== undefined || !killPoints[0]?.(erasure)) return;
    killPoints.shift();
    replacement = leader.kill().then(async () => {
      leader = await addController();
      replacement = undefined;
    });
  };
  expect(await pool.eraseTenant(acme, { onProgress })).toMatchObject({ removed: { executions: 5_001 } });
  expect(killPoints).toEqual([]);
  expect(searchFiles(dataDir, ANY_MARKER)).toEqual({});
  expect(await readAllEvents(pool, { types: ["TenantErased"] })).toHaveLength(1);
  await expectReadable(pool, "zeta");
  await verifyLedger(dataDir, "--head", head);
});

test("a standby completes an erasure in the relay's stream, which keeps the other tenants' content", async () => {
  const storeDir = createTempDir();
  const broker = await startTestBroker(`jetstream { store_dir: "${storeDir}" }`);
  const { pool, dataDir, ledger, connection } = await startCluster("SQLite", {}, broker);
  const startController = () => startServe({ ...broker.env, LEASEHOLD_LEDGER: ledger }, dataDir, "--relay-payloads");
  const leader = await startController();
  await pool.configure();
  const standby = await startController();
  await startProcesses(connection);
  await Promise.all([storeContent(pool, "acme"), storeContent(pool, "zeta")]);
  const [acmeMarkers, zetaMarkers] = ["acme", "zeta"].map((tenantId) => findMarkers(dataDir, tenantId, "ledger.db"));
  await expect.poll(() => findMarkers(storeDir, "acme")).toEqual(acmeMarkers);

  await pool.eraseTenant(acme, { onProgress: ({ status }) => void (status === "removing" && leader.kill()) });
  expect(await pool.info()).toMatchObject({ controllerId: standby.controllerId });
  expect(searchFiles(dataDir, ANY_MARKER)).toEqual({});
  await expect.poll(() => findMarkers(storeDir, "zeta")).toEqual(zetaMarkers);
  expect(searchFiles(storeDir, ANY_MARKER)).toEqual({});
  expect([leader, standby].flatMap(({ stdout, stderr }) => [...stdout, ...stderr]).join()).not.toMatch(ANY_MARKER);
});

test("a data directory of the first release can be erased, including a checkpoint that nobody loads", async () => {
  const fixture = join(import.meta.dirname, "../../fixtures/first-release");
  const { head } = JSON.parse(readFileSync(join(fixture, "answers.json"), "utf8")).verdict;
  const dataDir = createTempDir();
  cpSync(join(fixture, "data"), dataDir, { recursive: true });
  const storeName = getCheckpointFileName("etl");
  mkdirSync(join(dataDir, "projections/2"));
  copyFileSync(join(dataDir, "projections/1", storeName), join(dataDir, "projections/2", storeName));
  const acmeContent = /repaired|isFull|region|since\\?":\\?"2027/;
  expect(Object.keys(searchFiles(dataDir, acmeContent))).toHaveLength(3);

  const { env, connection } = await startTestBroker();
  await startServe(env, dataDir, "--ledger", join(dataDir, "ledger.db"));
  const client = await connect(connection);
  onTestFinished(() => client.close());
  const pool = client.pool("etl");
  await pool.configure({ heartbeatMs: 100 });
  const zetaEvents = await readAllEvents(pool, { tenantId: "zeta" });
  expect(await pool.eraseTenant(acme)).toMatchObject({ status: "erased" });
  expect(searchFiles(dataDir, acmeContent)).toEqual({});
  expect((await readAllEvents(pool, { tenantId: "zeta" })).slice(0, zetaEvents.length)).toEqual(zetaEvents);
  await verifyLedger(dataDir, "--head", `${head.position}:${head.hash}`);
});

test("content that only a snapshot has is erased, also from a controller that was loaded from it", async () => {
  const { pool, dataDir, addRemoteController } = await startPopulatedCluster();
  await pool.configure({ retentionMs: 1 });
  await pool.compact();
  await pool.configure({ retentionMs: null });
  expect((await pool.info()).trimmedThrough).toBeTruthy();
  const standby = await addRemoteController();
  await waitForContent(standby.dataDir);
  expect(findMarkers(dataDir, "acme", "ledger.db")).toContain("acme#state");

  await pool.eraseTenant(acme);
  expect(searchFiles(dataDir, ANY_MARKER)).toEqual({});
  expect(searchFiles(standby.dataDir, ANY_MARKER)).toEqual({});
  await verifyLedger(dataDir);
  const later = await addRemoteController();
  await expect.poll(() => findMarkers(later.dataDir, "zeta")).toContain("zeta#state");
  expect(searchFiles(later.dataDir, ANY_MARKER)).toEqual({});
});
