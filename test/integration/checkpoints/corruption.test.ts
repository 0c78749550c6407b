// SQLite has no checksums, so a flipped bit in an index makes a query return other rows, or fewer.
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { DatabaseSync } from "node:sqlite";
import { expect, test, vi } from "vitest";
import { CorruptRowError } from "../../../projections/invariant.ts";
import { listStorePaths } from "../../../src/storage/checkpoints/directory.ts";
import { Replica } from "../../../src/storage/checkpoints/replica.ts";
import { CheckpointStore } from "../../../src/storage/checkpoints/store.ts";
import { StoredExecutions } from "../../../src/storage/checkpoints/stored-executions.ts";
import { SqliteLedger } from "../../../src/storage/ledger/sqlite/sqlite-ledger.ts";
import { Driver } from "../../support/driver.ts";
import { startRig } from "../../support/rig.ts";
import { keepLedgerInFile } from "../../support/test-ledger.ts";

/** The end of the record header of an entry of `by_tenant`, and the tenant key 2. Flipping its lowest bit gives 3. */
const SECOND_TENANT_ENTRY = "\x08\x01\x01\x02";

/** Flips the lowest bit of the last byte of the first occurrence of `text` in the root page of `index`. */
function flipBit(path: string, index: string, text: string) {
  const database = new DatabaseSync(path, { timeout: 5_000 });
  const pageBytes = database.prepare("PRAGMA page_size").get()!.page_size as number;
  database.exec("VACUUM");
  const rootPage = database.prepare("SELECT rootpage FROM sqlite_schema WHERE name = ?").get(index)!.rootpage as number;
  database.close();
  const file = readFileSync(path);
  const offset = file.subarray((rootPage - 1) * pageBytes, rootPage * pageBytes).indexOf(text);
  expect(offset).toBeGreaterThan(0);
  file[(rootPage - 1) * pageBytes + offset + text.length - 1]! ^= 1;
  writeFileSync(path, file);
}

async function startPopulatedPool() {
  const rig = await startRig();
  const { pool } = rig;
  const member = await rig.startMember({
    async work({ tenantId, submit }) {
      if (tenantId === "tenant-1") await submit({ pipeline: "p", instance: "inventory", delayMs: 1e9 });
      return `secret of ${tenantId}`;
    },
  });
  for (const tenantId of ["tenant-0", "tenant-1", "tenant-2"]) {
    await pool.result(await pool.submit({ tenantId, executionId: `done-of-${tenantId}`, pipeline: "p" }));
    await pool.setState({ tenantId, instance: "shop", name: "cursor", value: tenantId });
  }
  await member.close();
  await pool.submit({ tenantId: "tenant-0", executionId: "waiting", pipeline: "p", delayMs: 1e9 });
  await pool.ensureSchedule({ tenantId: "tenant-0", scheduleId: "nightly", everyMs: 1e9, submit: { pipeline: "p" } });
  const getResults = async () => ({
    executions: [await pool.executions({ tenantId: "tenant-0" }), await pool.executions({ tenantId: "tenant-1" })],
    filtered: await Promise.all(
      [{ instance: "inventory" }, { parentExecutionId: "done-of-tenant-1" }].map((filter) => pool.executions(filter)),
    ),
    state: await pool.state({ tenantId: "tenant-0", instance: "shop" }),
    counts: (await pool.info()).counts,
    schedules: await pool.schedules(),
  });
  const expected = await getResults();
  await rig.stopController();
  return { ...rig, getResults, expected, path: listStorePaths(join(rig.dataDir, "projections"), "etl")[0]! };
}

test.for([
  ["by_status", "scheduled"],
  ["by_name", "tenant-1"],
  ["by_tenant", SECOND_TENANT_ENTRY],
  ["by_id", "done-of-tenant-1"],
  ["by_tenant_and_status", "scheduled"],
  ["by_instance", "inventory"],
  ["by_parent", "done-of-tenant-1"],
  ["by_key", "schedules"],
  ["by_key", "statetenant-1"],
] as const)("after a flipped bit in the index %s, at %j, the store is rebuilt", async ([index, text]) => {
  const { path, expected, getResults, startController } = await startPopulatedPool();
  flipBit(path, index, text);
  const isIntact = () => {
    const store = new CheckpointStore(path, { isReadOnly: true });
    try {
      store.checkIntegrity();
      return true;
    } finally {
      store.close();
    }
  };
  expect(isIntact).toThrow();
  await startController();
  await expect.poll(isIntact).toBe(true);
  expect(await getResults()).toEqual(expected);
});

test("a row that an index returns for another tenant is an error, not a result", async () => {
  const { path } = await startPopulatedPool();
  flipBit(path, "by_tenant", SECOND_TENANT_ENTRY);
  const store = new CheckpointStore(path);
  const filter = { tenantId: "tenant-2", status: undefined, since: undefined, until: undefined, afterPosition: 0 };
  expect(() => [...store.listExecutions(filter)]).toThrow(CorruptRowError);
  store.close();
});

test.for(["EMFILE", "SQLITE_BUSY"])("%s while a store loads does not discard the store", async (code) => {
  keepLedgerInFile();
  const { path, dataDir } = await startPopulatedPool();
  const ledger = new SqliteLedger(join(dataDir, "ledger.db"));
  const report = vi.fn();
  const loadReplica = () => Replica.load({ ledger, pool: "etl", path, report });
  vi.spyOn(CheckpointStore.prototype, "listLiveExecutions").mockImplementationOnce(() => {
    throw Object.assign(new Error(code), { code });
  });
  await expect(loadReplica()).rejects.toMatchObject({ code });
  const replica = await loadReplica();
  expect([replica.store.head.position > 0, report.mock.calls]).toEqual([true, []]);
  replica.close();
  await ledger.close();
});

test("an id that sorts above generated ones makes only its own tenant's submits query the store", () => {
  const driver = new Driver();
  for (const [tenantId, id] of [
    ["custom", "order-1"],
    ["long", "z".repeat(200)],
    ["default", "m1"],
  ])
    driver.submit(tenantId!, id!);
  driver.saveCheckpoint();
  driver.restart();
  const query = vi.spyOn(StoredExecutions.prototype, "get");
  driver.submit("default", "m2");
  expect(query).not.toHaveBeenCalled();
  expect(driver.submit("custom", "order-1").duplicate).toBe(true);
  expect(driver.submit("long", "z".repeat(200)).duplicate).toBe(true);
});
