import { join } from "node:path";
import { DatabaseSync } from "node:sqlite";
import { connect } from "leasehold";
import type { Pool } from "leasehold";
import { pino } from "pino";
import { expect, onTestFinished, test } from "vitest";
import { FaultRegistry, summarizeFaults } from "../../../src/server/controller/resources/faults.ts";
import { systemClock } from "../../../src/platform/clock.ts";
import { startHttpServer } from "../http/http-server.ts";
import { startTestBroker } from "../../support/broker.ts";
import { startObservedController } from "../../support/observed-controller.ts";
import { runCli } from "../../support/processes.ts";
import { readAllEvents } from "../../support/rig.ts";
import { keepLedgerInFile } from "../../support/test-ledger.ts";

async function addCorruptEvent(pool: Pool, dataDir: string) {
  for (const input of ["original", "later"]) await pool.submit({ tenantId: "acme", pipeline: "sync", input });
  const database = new DatabaseSync(join(dataDir, "ledger.db"), { timeout: 5_000 });
  database.exec("UPDATE commits SET events = replace(events, 'original', 'modified')");
  database.close();
}

test("a fault is logged and counted once, and only a critical one fails readiness", () => {
  let nowMs = 0;
  const messages: string[] = [];
  const log = pino({}, { write: (line) => void messages.push(JSON.parse(line).msg) });
  const registry = new FaultRegistry({ ...systemClock, monotonicMs: () => nowMs }, log);
  const getSummary = () => summarizeFaults(registry.listFaults(), undefined);

  registry.reportFault("projections_rebuilt", "rebuilt", { pool: "a" });
  expect(getSummary()).toMatchObject({ problem: null, isReady: true, faults: [{ severity: "warning", pool: "a" }] });
  for (const pool of ["a", "a", "b"]) registry.reportFault("relay_failed", "no space", { pool });
  expect(getSummary()).toMatchObject({ problem: "pool a: no space", isReady: true });
  expect(registry.countActivations("relay_failed")).toBe(2);
  registry.reportFault("credentials_rejected", "rejected");
  expect(getSummary()).toMatchObject({ problem: "rejected", isReady: false });

  registry.clearFault("credentials_rejected");
  registry.clearFault("credentials_rejected");
  registry.clearFault("relay_failed", "a");
  nowMs += 3_600_000;
  expect(registry.listFaults()).toMatchObject([{ kind: "relay_failed", pool: "b" }]);
  expect(messages).toEqual(["rebuilt", "no space", "no space", "rejected", ...Array(2).fill("the fault has ended")]);
});

test("a corrupt event found by a read reaches the log, the metrics, `controllers` and /readyz", async () => {
  const broker = await startTestBroker();
  const observed = await startObservedController({ connection: broker.connection });
  const client = await connect(broker.connection);
  onTestFinished(() => client.close());
  const pool = client.pool("etl");
  await pool.configure();
  expect(await observed.getReadyStatus()).toBe(200);

  await addCorruptEvent(pool, observed.dataDir);
  for (let count = 0; count < 2; count += 1) {
    await expect(readAllEvents(pool)).rejects.toMatchObject({ code: "ledger_damaged" });
  }

  expect(observed.logLines.filter(({ level }) => level >= 50)).toMatchObject([
    { fault: "ledger_corrupt", pool: "etl" },
  ]);
  expect(await observed.scrapeMetrics()).toMatchObject({
    'fault{pool="etl",kind="ledger_corrupt",severity="critical"}': 1,
    'faults_total{kind="ledger_corrupt"}': 1,
  });
  expect(await observed.getReadyStatus()).toBe(503);
  expect((await observed.getPath("/readyz?scope=controller")).status).toBe(200);
  expect((await observed.getPath("/readyz?scope=pool")).status).toBe(400);
  const listResult = await runCli(["controllers"], { env: broker.env });
  expect(listResult).toMatchObject({ code: 1, stdout: expect.stringMatching(/pool etl: .* at position \d+/) });

  observed.controller.faults.reportFault("publish_denied", "denied");
  expect(await (await observed.getPath("/readyz?scope=controller")).json()).toMatchObject({
    problem: expect.stringContaining("publish_denied"),
  });
});

test("a corrupt event found by the dashboard's history is a fault too", async () => {
  keepLedgerInFile();
  const { http, pool, dataDir } = await startHttpServer();
  await addCorruptEvent(pool, dataDir);
  const response = await http.get(`/dashboard/pools/etl/snapshot?at=${(await pool.info()).position}`);
  expect(response.body).toMatchObject({ error: { code: "ledger_damaged" } });
  expect(await http.get("/readyz")).toMatchObject({
    status: 503,
    body: { problem: expect.stringContaining("ledger_corrupt") },
  });
});
