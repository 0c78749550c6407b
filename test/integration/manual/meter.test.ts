// The meter of docs/tasks/billing.md, under the faults that the page cannot show.
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { DatabaseSync } from "node:sqlite";
import { expect, test } from "vitest";
import { listCodeBlocks, readPage } from "../../support/markdown.ts";
import { runCli, startNode } from "../../support/processes.ts";
import { readAllEvents, startRig, waitForAbort } from "../../support/rig.ts";
import { submitMany } from "../subscribing/history.ts";
import { createProject } from "./run-page.ts";

const METER = listCodeBlocks(readPage("docs/tasks/billing.md")).find(({ fileName }) => fileName === "meter.mjs")!;

test("the meter equals the pool's usage through its own crashes, and a restore of open leases", async () => {
  const { broker, dataDir, pool, startMember, startWorker } = await startRig({ heartbeatMs: 200 });
  const cwd = createProject();
  writeFileSync(join(cwd, "meter.mjs"), METER.code);
  const startMeter = (...args: string[]) => startNode(["meter.mjs", ...args], { cwd, env: broker.env });
  const readMeter = () => {
    using db = new DatabaseSync(join(cwd, "billing.db"), { timeout: 5_000 });
    return db.prepare("SELECT count(*) AS leases, total(heldMs) AS heldMs FROM leases").get()!;
  };
  const expectEqualUsage = async () => {
    const [{ leases, heldMs }] = await pool.usage();
    await expect.poll(readMeter).toEqual({ leases, heldMs });
  };
  const runLedgerCommand = async (name: string) =>
    expect(await runCli(["ledger", name, join(cwd, "backup.db"), "--data", dataDir])).toMatchObject({ code: 0 });

  // A batch whose first execution yields returns the others, which are waived.
  const refs = await submitMany(pool, 3_000);
  const gate = Promise.withResolvers<void>();
  await startMember({
    maxBatchSize: 16,
    work(lease) {
      if (lease.executionId === refs[0]!.executionId && lease.attempt === 1) return lease.yield();
      return lease.pipeline === "gated" ? gate.promise : null;
    },
  });
  await Promise.all(refs.map((ref) => pool.result(ref)));
  expect((await readAllEvents(pool, { types: ["LeaseReleased"] })).some(({ data }) => data.isWaived)).toBe(true);
  for (const rowCount of [1, 1_000, 2_000]) {
    const meter = startMeter("--follow");
    await expect.poll(() => readMeter().leases, { interval: 1 }).toBeGreaterThanOrEqual(rowCount);
    await meter.kill();
  }
  startMeter("--follow");
  await expectEqualUsage();

  const worker = await startWorker({ run: ({ signal }) => waitForAbort(signal) });
  await pool.ensureContainer({ tenantId: "acme", containerId: "poller" });
  const gated = await pool.submit({ tenantId: "acme", pipeline: "gated" });
  await runLedgerCommand("backup");
  gate.resolve();
  await pool.result(gated);
  await Promise.all((await submitMany(pool, 5)).map((ref) => pool.result(ref)));
  await expectEqualUsage();

  await runLedgerCommand("restore");
  await expect.poll(() => readAllEvents(pool, { types: ["LedgerRestored"] })).toHaveLength(1);
  await pool.result(gated);
  await worker.close();
  await expectEqualUsage();
});
