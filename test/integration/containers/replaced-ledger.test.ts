// The controller and the workers are separate processes, and the controller is killed.
import { renameSync, rmSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { DatabaseSync } from "node:sqlite";
import { connect } from "leasehold";
import { expect, onTestFinished, test } from "vitest";
import { startTestBroker } from "../../support/broker.ts";
import {
  createContainerRef,
  createContainerIds,
  FAST_HEARTBEATS,
  readInstanceState,
} from "../../support/containers.ts";
import { startNode, startServe } from "../../support/processes.ts";
import { readAllEvents } from "../../support/rig.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { keepLedgerInFile } from "../../support/test-ledger.ts";

const WORKER = fileURLToPath(new URL("../../support/counting-worker.js", import.meta.url));

test.each(["deleted", "restored from a backup"])(
  "with the ledger %s, 30 containers stay on their three workers, and a later removal is preserved",
  async (replacement) => {
    keepLedgerInFile();
    const { env, connection } = await startTestBroker();
    const dataDir = createTempDir();
    const [ledger, backup] = [join(dataDir, "ledger.db"), join(createTempDir(), "backup.db")];
    const startController = () => startServe(env, dataDir);
    let controller = await startController();
    const client = await connect(connection);
    onTestFinished(() => client.close());
    const pool = client.pool("etl");
    await pool.configure(FAST_HEARTBEATS);
    const workers = ["w1", "w2", "w3"].map((id) => startNode([WORKER, id], { env }));
    await Promise.all(workers.map(({ waitForLine }) => waitForLine(/ready/)));
    const listOutputLines = () => workers.flatMap(({ stdout }) => stdout.filter((line) => line !== "ready")).sort();
    const ids = createContainerIds(30);
    const readCounts = () =>
      Promise.all(ids.map(async (id) => Number((await readInstanceState({ pool }, id)).count ?? 0)));
    const waitForCountsAbove = (thresholds: number[]) =>
      expect
        .poll(async () => (await readCounts()).every((count, index) => count > (thresholds[index] ?? 0)))
        .toBe(true);
    const ensureContainers = (containerIds: string[]) =>
      Promise.all(
        containerIds.map((id) => pool.ensureContainer({ ...createContainerRef(id), metadata: { region: id } })),
      );

    // The backup contains 20 of the containers, with lower counts.
    await ensureContainers(ids.slice(0, 20));
    await expect.poll(() => readInstanceState({ pool }, "c19")).toHaveProperty("count");
    const db = new DatabaseSync(ledger, { readOnly: true, timeout: 5_000 });
    db.prepare("VACUUM INTO ?").run(backup);
    db.close();
    await ensureContainers(ids.slice(20));
    await waitForCountsAbove(await readCounts());
    const [before, countsBefore] = [await pool.containers(), await readCounts()];
    await controller.kill();
    for (const suffix of ["", "-wal", "-shm"]) rmSync(ledger + suffix, { force: true });
    if (replacement === "deleted") rmSync(join(dataDir, "projections"), { recursive: true });
    else renameSync(backup, ledger);
    controller = await startController();

    await expect.poll(() => readAllEvents(pool, { types: ["ContainerReclaimed"] })).toHaveLength(30);
    await waitForCountsAbove(countsBefore);
    const after = await pool.containers();
    expect(after).toMatchObject(
      before.map(({ containerId, workerId, metadata }) => ({ containerId, workerId, metadata })),
    );
    expect(after.filter(({ token }, index) => token! <= before[index]!.token!)).toEqual([]);
    for (const id of ids) expect(await readInstanceState({ pool }, id)).toHaveProperty("name", id);
    const starts = ids.map((id) => `start ${id}`).sort();
    expect(listOutputLines()).toEqual(starts);

    await pool.removeContainer(createContainerRef("c0"));
    await controller.kill();
    await startController();
    await expect.poll(listOutputLines).toEqual([...starts, "stop c0"]);
    await waitForCountsAbove([-1, ...(await readCounts()).slice(1)]);
    expect(await pool.containers()).toEqual(after.slice(1));
  },
);
