import { existsSync } from "node:fs";
import { join } from "node:path";
import { connect } from "leasehold";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { readLedgerHistory } from "../../../src/audit/history.ts";
import { importExport } from "../../../src/audit/import.ts";
import { withLedger, withStoredPool } from "../../../src/audit/source.ts";
import { startServer } from "../../../src/server/main.ts";
import { systemRandom } from "../../../src/platform/random.ts";
import { CommitBuilder } from "../../../src/storage/ledger/commit-builder.ts";
import { toEventRecords } from "../../../src/storage/ledger/event-records.ts";
import { KurrentDbLedger } from "../../../src/storage/ledger/kurrentdb/kurrentdb-ledger.ts";
import { PostgresLedger } from "../../../src/storage/ledger/postgres/postgres-ledger.ts";
import { SqliteLedger } from "../../../src/storage/ledger/sqlite/sqlite-ledger.ts";
import { startTestBroker } from "../../support/broker.ts";
import { Driver } from "../../support/driver.ts";
import { createKurrentdbUrl } from "../../support/kurrentdb-server.ts";
import { createPostgresUrl, HAS_POSTGRES } from "../../support/postgres-server.ts";
import { parseRecord } from "../../support/records.ts";
import { testLog } from "../../support/rig.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { writeExportFile, formatExportLines, createSmallPool, writeHistory } from "../../support/audit-fixtures.ts";

/** Large enough for several appends. */
const driver = createSmallPool();
for (const id of ["big-1", "big-2", "big-3", "big-4"]) driver.submit("acme", id, { input: "x".repeat(400_000) });
const { history } = driver;

const readEvents = (ledger: string) =>
  withStoredPool({ data: "", ledger }, async (opened, pool) => {
    const events = [];
    for await (const { commit } of readLedgerHistory(opened, pool)) events.push(...toEventRecords(commit));
    return events;
  });

async function expectImported(ledger: string) {
  const events = await readEvents(ledger);
  expect(events.slice(0, -1)).toEqual(history);
  expect(parseRecord(events.at(-1)!)).toMatchObject({
    type: "LedgerImported",
    data: { eventCount: history.length },
  });
}

describe.each([
  ["SQLite", SqliteLedger, async () => join(createTempDir(), "ledger.db")],
  ["KurrentDB", KurrentDbLedger, createKurrentdbUrl],
  ...(HAS_POSTGRES ? [["PostgreSQL", PostgresLedger, createPostgresUrl] as const] : []),
])("an import into %s", (_, Store, createEmptyLedger) => {
  const importInto = (ledger: string, events = history) =>
    importExport(writeExportFile(formatExportLines(events)), { data: "", ledger, pool: "etl" });

  /** Imports, and fails every `append` or `setImporting` after the first `allowedWrites`. Returns whether one failed. */
  async function interruptImport(ledger: string, allowedWrites: number) {
    const spies = (["append", "setImporting"] as const).map((method) => {
      const original: any = Store.prototype[method];
      return vi.spyOn(Store.prototype, method).mockImplementation(function (this: unknown, ...args: unknown[]) {
        return allowedWrites-- > 0 ? original.apply(this, args) : Promise.reject(new Error("interrupted"));
      });
    });
    const error = await importInto(ledger).then(
      () => undefined,
      (thrown: Error) => thrown.message,
    );
    for (const spy of spies) spy.mockRestore();
    return error === "interrupted";
  }

  test("can be rerun after an interruption at any write, and is unreadable until then", async () => {
    let allowedWrites = 1;
    for (
      let ledger = await createEmptyLedger();
      await interruptImport(ledger, allowedWrites);
      ledger = await createEmptyLedger()
    ) {
      await expect(readEvents(ledger)).rejects.toThrow(allowedWrites === 1 ? /no pool/ : /being imported/);
      await importInto(ledger);
      await expectImported(ledger);
      allowedWrites += 1;
    }
    expect(allowedWrites).toBeGreaterThan(5);
  });

  test("is not finished by another export, nor by a shorter one", async () => {
    const ledger = await createEmptyLedger();
    await interruptImport(ledger, 3);
    const other = new Driver({ retries: 1 }).history;
    for (const events of [other, createSmallPool().history]) {
      await expect(importInto(ledger, events)).rejects.toThrow(/unfinished import of another export/);
    }
    await importInto(ledger);
    await expectImported(ledger);
  });

  test("is rejected if the pool has events, which are unchanged", async () => {
    const ledger = await writeHistory(await createEmptyLedger(), createSmallPool().history);
    await expect(importInto(ledger)).rejects.toThrow(/pool "etl" is not empty/);
    expect(await readEvents(ledger)).toEqual(createSmallPool().history);
  });

  test("fails if a controller creates the pool concurrently", async () => {
    const ledger = await createEmptyLedger();
    const created = new Driver().history.map((event) => ({ ...event, hash: `${event.position}`.repeat(64) }));
    const spy = vi.spyOn(Store.prototype, "append").mockImplementationOnce(async function (this: any, ...args) {
      spy.mockRestore();
      await writeHistory(ledger, created);
      return this.append(...args);
    });
    await expect(importInto(ledger)).rejects.toThrow(/another process wrote/);
    expect(await withLedger({ data: "", ledger }, (opened) => opened.isImporting("etl"))).toBe(false);
  });

  test("is served only once it is finished, by a controller that was already running", async () => {
    const ledger = await createEmptyLedger();
    await interruptImport(ledger, 2);
    const { connection } = await startTestBroker();
    const server = await startServer({ connection, dataDir: createTempDir(), ledger, log: testLog });
    onTestFinished(() => server.close());
    const [shortTimeoutClient, defaultClient] = await Promise.all([
      connect({ ...connection, requestTimeoutMs: 1_500 }),
      connect(connection),
    ]);
    onTestFinished(async () => {
      await Promise.all([shortTimeoutClient.close(), defaultClient.close()]);
    });
    const stateQuery = { tenantId: "acme", instance: "shop" };
    await expect(shortTimeoutClient.pool("etl").state(stateQuery)).rejects.toThrow(/being imported/);
    await importInto(ledger);
    expect(await defaultClient.pool("etl").state(stateQuery)).toEqual([{ name: "cursor", value: "acme-cursor" }]);
  });
});

const lines = formatExportLines(history);
const redacted = lines.with(3, lines[3]!.replace(/,"salt".*/, "}"));

test.each([
  ["lacks a payload", redacted, /lacks the payload of event 4, which no redaction/],
  ["is corrupt in its last event", lines.with(-1, lines.at(-1)!.replace("xx", "xy")), /corrupt at position \d+, line/],
  ["is empty", [], /there is no event/],
])("an export that %s is rejected before a ledger is created", async (_, content, message) => {
  const dataDir = join(createTempDir(), "new");
  await expect(importExport(writeExportFile(content), { data: dataDir, pool: "etl" })).rejects.toThrow(message);
  expect(existsSync(dataDir)).toBe(false);
});

test("an export that is truncated between commits is rejected by its noted head", async () => {
  const notedHead = { position: history.length, hash: driver.head.hash };
  const pendingImport = importExport(
    writeExportFile(lines.slice(0, -1)),
    { data: createTempDir(), pool: "etl" },
    notedHead,
  );
  await expect(pendingImport).rejects.toThrow(/the noted head was at/);
});

test("the size limit of an imported commit counts a repeated actor in each event", async () => {
  const smallHistory = createSmallPool().history;
  const { type, at, data } = smallHistory.map(parseRecord).find((event) => event.type === "ExecutionQueued");
  const builder = new CommitBuilder(smallHistory.at(-1)!, Date.parse(at), systemRandom);
  const actor = { subject: "x".repeat(100_000) };
  for (let index = 0; index < 20; index += 1)
    builder.add({ type, data: { ...data, executionId: `e${index}` } }, "c", actor);
  const file = writeExportFile(formatExportLines([...smallHistory, ...toEventRecords(builder.seal())]));
  await expect(
    importExport(file, { data: "", ledger: join(createTempDir(), "ledger.db"), pool: "etl" }),
  ).rejects.toThrow("maximum commit size");
});
