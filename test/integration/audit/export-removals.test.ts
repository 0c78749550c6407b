// Exports that lack part of a history: trimmed, expired, erased, or redacted by the export itself.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import * as fc from "fast-check";
import { connect } from "leasehold";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { PoolExport } from "../../../src/audit/export.ts";
import { importExport } from "../../../src/audit/import.ts";
import { withLedger, withStoredPool } from "../../../src/audit/source.ts";
import { verifyPool } from "../../../src/audit/verify-pool.ts";
import { verifyExport } from "../../../src/audit/verify.ts";
import { startServer } from "../../../src/server/main.ts";
import { buildSnapshotAt } from "../../../src/storage/checkpoints/snapshot-writer.ts";
import { SqliteLedger } from "../../../src/storage/ledger/sqlite/sqlite-ledger.ts";
import { writeExportFile } from "../../support/audit-fixtures.ts";
import { startTestBroker } from "../../support/broker.ts";
import { SERVER_STORES } from "../../support/server-stores.ts";
import { arbitraryMixedHistory } from "../../support/mixed-histories.ts";
import { createPoolWithRemovals, RetainedPool } from "../../support/retained-pool.ts";
import { startRig, testLog } from "../../support/rig.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { keepLedgerInFile } from "../../support/test-ledger.ts";

const listSecrets = (lines: string[]) => [...new Set(lines.join().match(/(acme|beta|zeta)-[a-z]+/g))].sort();
const createLocation = () => join(createTempDir(), "ledger.db");
const importLines = (lines: string[], ledger: string) =>
  importExport(writeExportFile(lines), { data: "", ledger, pool: "etl" });
const verifyLedger = (ledger: string) => withStoredPool({ data: "", ledger }, (opened) => verifyPool(opened, "etl"));
const exportLedger = (ledger: string) =>
  withLedger({ data: "", ledger }, async (opened) =>
    (await Array.fromAsync((await PoolExport.open(opened, "etl")).generateLines())).flat(),
  );

async function servePool(ledger: string) {
  const { connection } = await startTestBroker();
  const server = await startServer({ connection, dataDir: createTempDir(), ledger, log: testLog });
  onTestFinished(() => server.close());
  const client = await connect(connection);
  onTestFinished(() => client.close());
  return client.pool("etl");
}

const ACME_SECRETS = ["acme-cursor", "acme-last", "acme-metadata", "acme-waiting"];

describe("the export of a pool with a trim, an expiry and an erasure", () => {
  test.each([["SQLite", async () => createLocation()], ...SERVER_STORES])(
    "verifies, imports into %s, and is served with its live content",
    async (_, createLedger) => {
      const { pool, trimmed } = await createPoolWithRemovals();
      const lines = await pool.exportLines();
      expect(listSecrets(lines)).toEqual([...ACME_SECRETS, "beta-waiting"]);
      const { position, hash } = pool.driver.head;
      const verified = await verifyExport(writeExportFile(lines));
      expect(verified).toMatchObject({ ok: true, after: trimmed.head, head: { position, hash } });

      const ledger = await createLedger();
      const eventCount = position - trimmed.head.position;
      expect(await importLines(lines, ledger)).toMatchObject({ eventCount, erasedTenantIds: [] });
      expect(await verifyLedger(ledger)).toMatchObject({ ok: true, after: trimmed.head, snapshots: 1 });
      const served = await servePool(ledger);
      for (const tenantId of ["acme", "beta"])
        expect(await served.execution({ tenantId, executionId: "waiting" })).toMatchObject({
          input: `${tenantId}-waiting`,
        });
      expect(await served.execution({ tenantId: "beta", executionId: "done" })).toMatchObject({ isErased: true });
    },
  );

  test("fails if any line is removed, or a snapshot is changed", async () => {
    const lines = await (await createPoolWithRemovals()).pool.exportLines();
    const verifyLines = (changed: string[]) => verifyExport(writeExportFile(changed));
    for (const index of lines.keys()) {
      expect(await verifyLines(lines.toSpliced(index, 1)), `line ${index + 1}`).toMatchObject({ ok: false });
      if (index > 0) expect(await verifyLines(lines.slice(0, index)), `${index} lines`).toMatchObject({ ok: false });
    }
    const changed = lines.map((line) => line.replace("acme-waiting", "acme-forged"));
    expect(await verifyLines(changed)).toMatchObject({ ok: false, rule: "snapshot" });
    await expect(importLines(changed, createLocation())).rejects.toThrow(/corrupt .* nothing was imported/);
  });

  test.each<[true | string[], string[], string[]]>([
    [["acme"], ["acme"], ["beta-waiting"]],
    [true, ["acme", "beta"], []],
  ])("redacted with %j imports as if %j had been erased", async (redacted, erasedTenantIds, secrets) => {
    const lines = await (await createPoolWithRemovals()).pool.exportLines(redacted);
    expect(listSecrets(lines)).toEqual(secrets);
    expect(await verifyExport(writeExportFile(lines))).toMatchObject({ ok: true });
    const ledger = createLocation();
    expect((await importLines(lines, ledger)).erasedTenantIds.toSorted()).toEqual(erasedTenantIds);
    expect(await verifyLedger(ledger)).toMatchObject({ ok: true, openLeases: 0 });

    const served = await servePool(ledger);
    const execution = await served.execution({ tenantId: "acme", executionId: "last" });
    expect(execution).toMatchObject({ status: "cancelled", isErased: true });
    expect([await served.state({ tenantId: "acme", instance: "shop" }), await served.containers()]).toEqual([[], []]);
    expect(await served.execution({ tenantId: "beta", executionId: "waiting" })).toMatchObject(
      redacted === true
        ? { status: "cancelled" }
        : { status: expect.stringMatching(/scheduled|queued/), input: "beta-waiting" },
    );
    await served.submit({ tenantId: "acme", pipeline: "sync" });
  });

  test("can be imported again after an interruption at any write", async () => {
    const lines = await (await createPoolWithRemovals()).pool.exportLines(["acme"]);
    let writeLimit = 1;
    for (let isInterrupted = true; isInterrupted; writeLimit += 1) {
      const ledger = createLocation();
      let writeCount = 0;
      const spies = (["append", "trim", "setImporting"] as const).map((method) => {
        const original: any = SqliteLedger.prototype[method];
        return vi.spyOn(SqliteLedger.prototype, method).mockImplementation(function (this: unknown, ...args: any[]) {
          return ++writeCount > writeLimit ? Promise.reject(new Error("interrupted")) : original.apply(this, args);
        });
      });
      await importLines(lines, ledger).catch((error) => expect(error.message).toBe("interrupted"));
      for (const spy of spies) spy.mockRestore();
      isInterrupted = writeCount > writeLimit;
      if (isInterrupted) await importLines(lines, ledger);
      expect(await verifyLedger(ledger)).toMatchObject({ ok: true, openLeases: 0 });
      const added = (await exportLedger(ledger))
        .map((line) => JSON.parse(line))
        .filter(({ actor }) => actor.subject === "import");
      const types = added.map(({ type }) => type).filter((type) => /Imported|Eras|Removal/.test(type));
      expect(types).toEqual(["LedgerImported", "TenantErasureRequested", "TenantErased", "RemovalCompleted"]);
    }
    expect(writeLimit).toBeGreaterThan(7);
  });
});

test.each([
  ["an erasure", (pool: RetainedPool) => pool.erase("zeta"), "zeta"],
  ["an expiry", (pool: RetainedPool) => pool.expire(), "acme-output"],
])("an export during %s continues to its record, and erases no other tenant", async (_, remove, removedText) => {
  const pool = await RetainedPool.create();
  const lines = [];
  for await (const commitLines of (await PoolExport.open(pool.ledger, "etl")).generateLines()) {
    if (lines.push(...commitLines) === 1) await remove(pool);
  }
  expect(listSecrets(lines).join()).not.toContain(removedText);
  const ledger = createLocation();
  expect(await importLines(lines, ledger)).toMatchObject({ erasedTenantIds: [] });
  expect(await verifyLedger(ledger)).toMatchObject({ ok: true });
});

test("content that an export has from before a concurrent erasure is not imported", async () => {
  const pool = await RetainedPool.create();
  const before = await pool.exportLines();
  await pool.erase("zeta");
  const lines = [...before, ...(await pool.exportLines()).slice(before.length)];
  const ledger = createLocation();
  await importLines(lines, ledger);
  expect(listSecrets(await exportLedger(ledger))).toEqual(listSecrets(await pool.exportLines()));
});

test("an export of the first release without payloads imports, with its tenants erased", async () => {
  const released = readFileSync(new URL("../../fixtures/first-release/export.jsonl", import.meta.url), "utf8");
  const lines = released.split("\n").map((line) => line.replace(/,"salt":"[\w-]+","payload":.*/, "}"));
  const ledger = createLocation();
  expect((await importLines(lines, ledger)).erasedTenantIds).not.toEqual([]);
  expect(await verifyLedger(ledger)).toMatchObject({ ok: true });
  expect((await (await servePool(ledger)).queue()).entries).toEqual([]);
});

test("any history verifies with its snapshots, and imports without payloads into a pool that verifies", async () => {
  const property = fc.property(
    arbitraryMixedHistory(80),
    fc.array(fc.nat(), { maxLength: 3 }),
    async (runHistory, cuts) => {
      const pool = await RetainedPool.create(runHistory());
      for (const cut of cuts) await buildSnapshotAt(pool.writeOptions, 1 + (cut % pool.driver.head.position));
      expect(await verifyLedger(pool.location)).toMatchObject({ ok: true });
      if (cuts.length % 2 === 0) await pool.trim();
      const ledger = createLocation();
      await importLines(await pool.exportLines(true), ledger);
      expect(await verifyLedger(ledger)).toEqual(expect.objectContaining({ ok: true }));
    },
  );
  await fc.assert(property, { seed: 3, numRuns: Number(process.env.LEASEHOLD_TEST_RUNS ?? 10) });
});

test("a served pool verifies, exports and imports while it is loaded, compacted and erased", async () => {
  keepLedgerInFile();
  const { pool, startMember, dataDir } = await startRig({ retentionMs: 2_000, contentRetentionMs: 1_000 });
  await startMember({ slots: 2, work: (lease) => lease.state.set("cursor", "1") });
  const submit = (tenantId: string) => pool.submit({ tenantId, pipeline: "sync", instance: "shop", input: tenantId });
  let isBusy = true;
  const repeat = async (action: () => Promise<unknown>) => {
    while (isBusy) await action();
  };
  const load = Promise.all([
    repeat(async () => pool.result(await submit("acme"))),
    repeat(() => submit("zeta").then(() => pool.eraseTenant({ tenantId: "zeta" }).then(() => pool.compact()))),
  ]);
  const location = join(dataDir, "ledger.db");
  try {
    for (let trimmedCount = 0; trimmedCount < Number(process.env.LEASEHOLD_TEST_RUNS ?? 2);) {
      expect(await verifyLedger(location)).toEqual(expect.objectContaining({ ok: true }));
      const lines = await exportLedger(location).catch((error) => {
        expect(error.message).toMatch(/run it again/);
        return undefined;
      });
      if (lines === undefined) continue;
      const ledger = createLocation();
      expect(await importLines(lines, ledger)).toMatchObject({ erasedTenantIds: [] });
      expect(await verifyLedger(ledger)).toEqual(expect.objectContaining({ ok: true }));
      if (lines[0]!.includes("exportStart")) trimmedCount += 1;
    }
  } finally {
    isBusy = false;
    await load;
  }
});
