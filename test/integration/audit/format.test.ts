// `fixtures/format-1.db` is a ledger as the first release writes it. Every later release must return the same results.
import { readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { connect } from "leasehold";
import { describe, expect, onTestFinished, test } from "vitest";
import { startServer } from "../../../src/server/main.ts";
import { sealCommit } from "../../../src/storage/ledger/chain.ts";
import { EMPTY_HEAD } from "../../../src/storage/ledger/ledger.ts";
import { startTestBroker } from "../../support/broker.ts";
import { CLI, runCli, startNode } from "../../support/processes.ts";
import { readAllEvents, testLog } from "../../support/rig.ts";
import {
  writeExportFile,
  formatExportLines,
  createSmallPool,
  writeCommits,
  copyFormat1Fixture,
} from "../../support/audit-fixtures.ts";
import { executeSql } from "../../support/sqlite.ts";

test("format 2 is decoded in a process that disallows code generation", async () => {
  const file = join(import.meta.dirname, "../../fixtures/format-2/export.jsonl");
  const env = { NODE_OPTIONS: "--disallow-code-generation-from-strings" };
  const verified = await runCli(["audit", "verify", "--file", file], { env });
  expect(verified).toMatchObject({ code: 0, stdout: expect.stringContaining("export: ok") });
});

describe("a ledger of format 1", () => {
  test("has every type of event, and verifies", async () => {
    const dataDir = copyFormat1Fixture();
    const { stdout } = await runCli(["audit", "export", "--data", dataDir]);
    const types = stdout.split("\n").map((line) => JSON.parse(line).type);
    expect(new Set(types).size).toBe(38);
    const verified = await runCli(["audit", "verify", "--data", dataDir, "--json"]);
    expect(JSON.parse(verified.stdout).pools).toMatchObject([{ ok: true, executions: 5, leases: 6, openLeases: 1 }]);
  });

  test("is served with unchanged query results", async () => {
    const { connection } = await startTestBroker();
    const server = await startServer({ connection, dataDir: copyFormat1Fixture(), log: testLog });
    onTestFinished(() => server.close());
    const client = await connect(connection);
    onTestFinished(() => client.close());
    const pool = client.pool("etl");

    expect(await pool.execution({ tenantId: "acme", executionId: "orders" })).toMatchObject({
      status: "completed",
      executionClass: 0,
      input: { since: "2027-01-01", city: "Zürich" },
      progress: { rows: 7 },
      output: { rows: 42 },
    });
    const { entries } = await pool.queue();
    expect(
      entries.map((entry) => [
        entry.pipelineRtId,
        entry.borrowerTenantId,
        entry.positionInTenant,
        entry.tenantsAheadInRotation,
      ]),
    ).toEqual([
      ["sync", "acme", 1, 0],
      ["tick", "acme", 2, 0],
      ["sync", "zeta", 1, 1],
    ]);
    expect(await pool.state({ tenantId: "acme", instance: "shop" })).toEqual([
      { name: "cursor", value: "42" },
      { name: "note", value: "repaired" },
    ]);
    expect(await pool.state({ tenantId: "acme", instance: "poller" })).toEqual([{ name: "offset", value: "9" }]);
    expect(await pool.containers()).toMatchObject([
      { containerId: "poller", workerId: "w1", metadata: { region: "eu" } },
    ]);
    expect(await pool.usage()).toMatchObject([
      { tenantId: "acme", leases: 3, heldMs: 2_000, workMs: 900 },
      { tenantId: "zeta", leases: 2, heldMs: 1_000, workMs: 0 },
    ]);
    expect(await readAllEvents(pool, { types: ["ExecutionCancelled"] })).toMatchObject([
      { actor: { name: "operator" } },
    ]);
  });
});

function rewriteFile(path: string, transform: (bytes: Buffer) => Buffer | string) {
  writeFileSync(path, transform(readFileSync(path)));
}

async function writeNewerPool(path: string) {
  const created = [["PoolCreated", "ledgerId", "format"], 1, "id", { subject: "controller" }, null, "newer", 3];
  rmSync(path);
  await writeCommits(path, [sealCommit(EMPTY_HEAD, JSON.stringify(created), [""])]);
}

/** A writer upgrades the file's schema before it reads an event, so this does it first. */
async function changeByte(path: string) {
  await writeCommits(path, []);
  rewriteFile(path, (bytes) => Buffer.from(bytes.toString("latin1").replaceAll('"city"', '"City"'), "latin1"));
}

describe.each<[string, RegExp, (path: string) => unknown]>([
  ["of a newer format", /has format 3.*upgrade Leasehold/, (path) => executeSql(path, "PRAGMA user_version = 3")],
  ["with a pool of a newer format", /newer release of Leasehold/, writeNewerPool],
  ["that is a text file", /is not a Leasehold ledger/, (path) => rewriteFile(path, () => "tenant,rows\nacme,42\n")],
  [
    "that is another program's database",
    /is not a Leasehold ledger/,
    (path) => [rmSync(path), executeSql(path, "CREATE TABLE t (a)")],
  ],
  ["that is truncated", /is corrupt/, (path) => rewriteFile(path, (bytes) => bytes.subarray(0, bytes.length / 2))],
  ["with a changed byte", /at position 4\b.*payload does not match/, changeByte],
])("a ledger %s", (_, message, modifyLedger) => {
  test("gets a clear error from each command, and is not modified", async () => {
    const dataDir = copyFormat1Fixture();
    const path = join(dataDir, "ledger.db");
    await modifyLedger(path);
    const before = readFileSync(path);

    const commands = [
      "audit verify",
      "audit export",
      "audit show --tenant acme",
      "queue --at 2100-01-01",
      "projections rebuild",
    ];
    for (const command of commands) {
      const { code, stdout, stderr } = await runCli([...command.split(" "), "--data", dataDir, "--pool", "etl"]);
      expect([command, code, command === "audit verify" ? stdout + stderr : stderr]).toEqual([
        command,
        1,
        expect.stringMatching(message),
      ]);
    }
    const exported = writeExportFile(formatExportLines(createSmallPool().history));
    expect((await runCli(["ledger", "import", exported, "--data", dataDir, "--pool", "etl"])).code).toBe(1);

    // The controller exits if it cannot open the file. It halts a pool that it cannot read, and serves the others.
    const controller = startNode([CLI, "serve", "--data", dataDir], { env: (await startTestBroker()).env });
    await controller.waitForLine(message);
    await controller.kill("SIGTERM");
    expect(readFileSync(path).equals(before)).toBe(true);
  });
});
