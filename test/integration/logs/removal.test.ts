import { rmSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { searchFiles } from "../../support/markers.ts";
import { runCli } from "../../support/processes.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";
import { keepLedgerInFile } from "../../support/test-ledger.ts";

const createRef = (executionId, tenantId = "acme") => ({ tenantId, executionId });
const readMessages = (pool, ref) => Array.fromAsync(pool.logs(ref), (each) => each.message);
const findMarkers = (dataDir) =>
  [...new Set(Object.values(searchFiles(dataDir, /(acme|zeta)#[a-z]+#\d/)).flat())].sort();

/** Each tenant has the finished execution `done`, and `open`, which waits after a failed attempt. */
async function startLoggedPool() {
  keepLedgerInFile();
  const rig = await startRig({ retries: 1, retryBackoffMs: 1e9, maxRetryBackoffMs: 1e9 });
  const { pool } = rig;
  await rig.startMember({
    work({ tenantId, executionId, attempt, log }) {
      log(`${tenantId}#${executionId}#${attempt}`);
      if (executionId === "open" && attempt === 1) throw new Error("no route");
    },
  });
  for (const tenantId of ["acme", "zeta"]) {
    await pool.submit({ ...createRef("open", tenantId), pipeline: "p" });
    await pool.result(await pool.submit({ ...createRef("done", tenantId), pipeline: "p" }));
  }
  // This listing waits for a checkpoint.
  await pool.executions();
  expect(findMarkers(rig.dataDir)).toEqual(["acme#done#1", "acme#open#1", "zeta#done#1", "zeta#open#1"]);
  return {
    ...rig,
    async restartWithoutProjections() {
      await rig.stopController();
      rmSync(join(rig.dataDir, "projections"), { recursive: true });
      await rig.startController();
    },
    async compact(settings) {
      await pool.configure(settings);
      const { position } = await pool.info();
      await expect
        .poll(async () => Math.max(...Object.values(await pool.compact()).filter(Number.isInteger)))
        .toBeGreaterThanOrEqual(position - 1);
      await pool.configure({ retentionMs: null, contentRetentionMs: null });
    },
    expectVerified: async () =>
      expect(await runCli(["audit", "verify", "--data", rig.dataDir])).toMatchObject({ code: 0, stderr: "" }),
  };
}

test.for(["retentionMs", "contentRetentionMs"])("%s removes finished logs only", async (setting) => {
  const { pool, dataDir, compact, restartWithoutProjections, expectVerified } = await startLoggedPool();
  const [open, done] = [createRef("open"), createRef("done")];
  await compact({ [setting]: 1 });
  expect(findMarkers(dataDir)).toEqual(["acme#open#1", "zeta#open#1"]);
  if (setting === "retentionMs") await expect(readMessages(pool, done)).rejects.toMatchObject({ code: "not_found" });
  else expect([await readMessages(pool, done), (await pool.execution(done)).isErased]).toEqual([[], true]);
  await restartWithoutProjections();
  expect(await readMessages(pool, open)).toEqual(["acme#open#1"]);

  // The outcome is after the removal, and the first line before it.
  await pool.cancel(open);
  await pool.retry(open);
  await pool.result(open);
  await restartWithoutProjections();
  expect(await readMessages(pool, open)).toEqual(["acme#open#1", "acme#open#2"]);
  await expectVerified();
  await compact({ [setting]: 1 });
  expect(findMarkers(dataDir)).toEqual(["zeta#open#1"]);
});

test("an erasure removes the tenant's lines from every file, and ends its followers", async () => {
  const { pool, dataDir, restartWithoutProjections, expectVerified } = await startLoggedPool();
  const follower = pool.logs(createRef("open"), { follow: true })[Symbol.asyncIterator]();
  expect((await follower.next()).value).toMatchObject({ message: "acme#open#1" });
  const followerEnd = follower.next();
  await pool.eraseTenant({ tenantId: "acme" });
  expect((await followerEnd).done).toBe(true);
  expect(findMarkers(dataDir)).toEqual(["zeta#done#1", "zeta#open#1"]);
  const events = await readAllEvents(pool, { tenantId: "acme", types: ["LogWritten"], payloads: true });
  expect(events).toMatchObject([{ isErased: true }, { isErased: true }]);
  const readAll = () =>
    Promise.all(
      ["acme", "zeta"].flatMap((tenantId) => ["open", "done"].map((id) => readMessages(pool, createRef(id, tenantId)))),
    );
  expect(await readAll()).toEqual([[], [], ["zeta#open#1"], ["zeta#done#1"]]);
  await restartWithoutProjections();
  expect(await readAll()).toEqual([[], [], ["zeta#open#1"], ["zeta#done#1"]]);
  await expectVerified();
});
