// Snapshots with controller processes and default settings.
import { linkSync, statSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { getRefillPath } from "../../../src/storage/checkpoints/background-rebuild.ts";
import { listStorePaths } from "../../../src/storage/checkpoints/directory.ts";
import { inspectStore } from "../../../src/storage/checkpoints/inspect.ts";
import { findSnapshot } from "../../../src/storage/snapshots/find.ts";
import { listElectedControllers, startCluster, startLoad } from "../../support/cluster.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";
import { UNBUNDLED_CLI, runCli, startNode } from "../../support/processes.ts";
import { createCancelledEvents, createStoredPool, createSubmitEvent } from "../../support/snapshots.ts";

const CRASH_AT = join(import.meta.dirname, "../retention/crash-at.mjs");
const SUSPEND_INDEXING = join(import.meta.dirname, "suspend-indexing.mjs");

/** A cluster without controllers, whose ledger has `finishedCount` finished executions of two events each. */
async function createCluster(finishedCount: number) {
  const cluster = await startCluster("SQLite");
  const { connection, dataDir } = cluster;
  const stored = await createStoredPool(dataDir);
  const events = Array.from({ length: finishedCount }, (_, index) => createCancelledEvents(`e${index}`));
  await stored.appendEvents(events.flat());
  const env = {
    LEASEHOLD_NATS_URL: connection.servers,
    LEASEHOLD_NATS_TOKEN: connection.token,
    LEASEHOLD_LEDGER: cluster.ledger,
  };
  const runProjections = (command: string) => runCli(["projections", command, "--data", dataDir], { env });
  return { ...cluster, ...stored, env, runProjections };
}

test("after kill -9 during a snapshot, the next leader deletes it and takes another", async () => {
  const { pool, ledger, env, dataDir, appendEvents, addController, runProjections } = await createCluster(25_000);
  await appendEvents([createSubmitEvent("waiting", "its input")]);
  const crashing = startNode(["--import", CRASH_AT, UNBUNDLED_CLI, "serve", "--data", dataDir], {
    env: { ...env, CRASH_AT: "after SnapshotPayloads" },
  });
  await crashing.exited;
  expect(crashing.child.signalCode).toBe("SIGKILL");
  expect(await ledger.listSnapshotIds("etl")).toHaveLength(1);
  expect(await findSnapshot(ledger, "etl")).toBeUndefined();

  const leader = await addController();
  await expect.poll(() => findSnapshot(ledger, "etl")).toBeDefined();
  expect(await ledger.listSnapshotIds("etl")).toEqual([(await findSnapshot(ledger, "etl"))!.snapshotId]);

  await addController();
  await leader.kill();
  expect(await pool.execution({ tenantId: "acme", executionId: "waiting" })).toMatchObject({ input: "its input" });
  expect(await runProjections("verify")).toMatchObject({ code: 0 });
});

test("a controller serves from a snapshot, and continues to index the history after kill -9", async () => {
  const cluster = await createCluster(51_000);
  const { pool, ledger, env, dataDir, connection, addController, runProjections } = cluster;
  const { head } = await cluster.recordSnapshot();
  const first = startNode([UNBUNDLED_CLI, "serve", "--data", dataDir], {
    env: { ...env, NODE_OPTIONS: `--import ${SUSPEND_INDEXING}` },
  });
  await first.waitForLine(/"msg":"ready"/);
  const [path] = listStorePaths(join(dataDir, "projections"), "etl") as [string];
  const readIndexing = async () => (await inspectStore(ledger, "etl", path)).indexing;
  await expect.poll(async () => (await readIndexing())?.position ?? 0).toBeGreaterThan(0);
  const suspended = (await readIndexing())!;
  expect((await runProjections("list")).stdout).toContain(`before position ${head.position}; at ${suspended.position}`);

  // New work runs. A retry of an old submit is neither run again nor answered.
  const load = await startLoad(cluster);
  await load.waitForProgress();
  const ref = { tenantId: "acme", executionId: "e0" };
  const { requestJson } = await connectPlainClient(connection);
  const reply = await requestJson({ correlationId: "1", op: "submit", ...ref, pipeline: "sync", input: "e0" });
  expect(reply).toMatchObject({ error: { code: "unavailable", isIndexing: true } });
  // A new submit waits for an old one of its own tick.
  const sequence = Promise.all([
    pool.submit({ ...ref, executionId: "e1", pipeline: "sync", input: "e1" }),
    pool.submit({ ...ref, executionId: "new", pipeline: "sync", delayMs: 86_400_000 }),
  ]);
  await expect(pool.execution({ ...ref, executionId: "new" })).rejects.toMatchObject({ code: "not_found" });

  await first.kill();
  // The link keeps a new file from getting the same inode.
  const refillLink = join(dataDir, "refill-link");
  linkSync(getRefillPath(path), refillLink);
  await addController();
  await expect.poll(readIndexing).toBeUndefined();
  expect(await pool.submit({ ...ref, pipeline: "sync", input: "e0" })).toMatchObject({ duplicate: true });
  expect(await sequence).toMatchObject([{ duplicate: true }, { duplicate: false }]);
  expect(await pool.execution(ref)).toMatchObject({ status: "cancelled", input: "e0" });
  await load.waitForProgress();
  await load.finish();
  expect(statSync(path).ino).toBe(statSync(refillLink).ino);
  expect(await listElectedControllers(pool)).toHaveLength(2);
  expect(await runProjections("verify")).toMatchObject({ code: 0 });
});

test("a standby that a trim has passed starts again from a snapshot, and takes over", async () => {
  const { pool, addLeader, addController, runProjections } = await createCluster(0);
  const leader = await addLeader();
  const standby = await addController();
  standby.sendSignal("SIGSTOP");
  const waiting = await pool.submit({ tenantId: "acme", pipeline: "sync", input: "its input" });
  await pool.configure({ retentionMs: 1 });
  await pool.compact();
  await pool.configure({ retentionMs: null });
  standby.sendSignal("SIGCONT");
  await leader.kill("SIGTERM");
  expect(await pool.execution(waiting)).toMatchObject({ status: "queued", input: "its input" });
  expect(await runProjections("verify")).toMatchObject({ code: 0 });
});
