import { readdirSync, readFileSync, statSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { verifyHistory } from "../../../src/audit/history.ts";
import { filterHistory } from "../../../src/audit/filter-history.ts";
import type { HistoryFilter } from "../../../src/audit/filter-history.ts";
import { formatCsv } from "../../../src/cli/commands/usage-csv.ts";
import { Driver } from "../../support/driver.ts";
import { createKurrentdbUrl } from "../../support/kurrentdb-server.ts";
import { runCli } from "../../support/processes.ts";
import { startRig } from "../../support/rig.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { createAllEventTypes } from "../../support/all-event-types.ts";
import {
  writeExportFile,
  createLedgerFile,
  formatExportLines,
  createSmallPool,
  writeHistory,
  toAsyncIterable,
} from "../../support/audit-fixtures.ts";

const { history, head } = createSmallPool();
const notedHead = `${head.position}:${head.hash}`;

describe("audit verify", () => {
  test("checks every pool, prints each head, and exits 1 if one fails", async () => {
    const ledger = await createLedgerFile(history);
    expect(await runCli(["audit", "verify", "--ledger", ledger, "--head", notedHead])).toMatchObject({
      code: 0,
      stdout: `etl: ok, ${head.position} events, 2 executions, 5 leases (2 open)\nhead ${notedHead}`,
    });
    await writeHistory(ledger, history.with(4, { ...history[4]!, body: history[4]!.body.replace("m1", "m7") }), "bad");
    const { code, stdout } = await runCli(["audit", "verify", "--ledger", ledger]);
    expect([code, stdout]).toEqual([1, expect.stringMatching(/^bad: FAILED at position 5 \(chain\).*\netl: ok/)]);
    expect((await runCli(["audit", "verify", "--ledger", ledger, "--head", notedHead])).stderr).toMatch(
      /one of bad, etl/,
    );
    expect((await runCli(["audit", "verify", "--ledger", ledger, "--head", "12"])).code).toBe(2);
  });

  test("shows the record of a deleted pool, and confirms its last head", async () => {
    const { pool, dataDir } = await startRig();
    await pool.submit({ tenantId: "acme", pipeline: "sync" });
    const { head: last } = await pool.delete();
    const lastHead = `${last!.position}:${last!.hash}`;
    const verify = (...args: string[]) => runCli(["audit", "verify", "--data", dataDir, ...args]);
    const record = expect.stringMatching(new RegExp(`pool "etl" was deleted .*${lastHead}`));
    expect(
      await Promise.all([
        verify(),
        verify("--pool", "etl", "--head", lastHead),
        verify("--pool", "etl", "--head", notedHead),
      ]),
    ).toMatchObject([
      { code: 0, stdout: expect.stringMatching(/^@deletions: ok/) },
      { code: 0, stdout: record },
      { code: 1, stdout: record },
    ]);
  });

  test("names the line of an export on standard input", async () => {
    const input = formatExportLines(history).toSpliced(5, 1).join("\n\n");
    const { code, stdout } = await runCli(["audit", "verify", "--file", "-"], { input });
    expect([code, stdout]).toEqual([1, "export: FAILED at position 6, line 11 (chain): found event 7 instead"]);
  });

  test("reads a ledger that a controller is writing to", async () => {
    const { pool, startMember, dataDir } = await startRig();
    await startMember({ slots: 2, work: (lease) => lease.state.set("cursor", "1") });
    let isBusy = true;
    const load = ["a", "b", "c"].map(async (tenantId) => {
      while (isBusy) await pool.result(await pool.submit({ tenantId, pipeline: "sync", instance: "shop" }));
    });
    const verified = await runCli(["audit", "verify", "--data", dataDir]);
    const exported = await runCli(["audit", "export", "--data", dataDir]);
    isBusy = false;
    await Promise.all(load);
    expect(verified).toMatchObject({ code: 0 });
    const args = ["audit", "verify", "--file", "-", "--head", verified.stdout.split("head ")[1]!];
    expect(await runCli(args, { input: exported.stdout })).toMatchObject({ code: 0 });
  });

  test("does not print the password of a ledger that it cannot use", async () => {
    const ledger = (await createKurrentdbUrl()).replace("://", "://admin:hunter2@");
    for (const location of [ledger, `${ledger}&unknown=1`, ledger.replace("esdb", "edsb")]) {
      const { code, stdout, stderr } = await runCli(["audit", "verify", "--ledger", location]);
      expect([code, stdout + stderr]).toEqual([1, expect.not.stringContaining("hunter2")]);
    }
  });
});

describe("audit export", () => {
  // The retry of zeta's execution repeats its input.
  test.each([
    [[], ["acme-secret", "acme-cursor", "acme-output", "acme-metadata", "zeta-secret", "zeta-secret", "zeta-error"]],
    [
      ["--redact", "acme"],
      ["zeta-secret", "zeta-secret", "zeta-error"],
    ],
    [["--redact", "acme", "--redact", "zeta"], []],
    [["--no-payloads"], []],
  ])("with %j contains %j, a salt for each, and verifies", async (flags, secrets) => {
    const { stdout, stderr } = await runCli(["audit", "export", "--ledger", await createLedgerFile(history), ...flags]);
    expect((stdout.match(/(acme|zeta)-[a-z]+/g) ?? []).sort()).toEqual(secrets.toSorted());
    expect(stdout.match(/"salt"/g) ?? []).toHaveLength(secrets.length);
    expect(stdout).not.toMatch(/[\u2028\u009b]/);
    expect(stderr).toContain(notedHead);
    const verified = await runCli(["audit", "verify", "--file", "-", "--head", notedHead, "--json"], { input: stdout });
    expect(JSON.parse(verified.stdout)).toMatchObject({ ok: true, pools: [{ payloadsLeftOut: 7 - secrets.length }] });
  });

  test("names its head, so that a copy truncated between two commits neither verifies nor imports", async () => {
    const lines = (await runCli(["audit", "export", "--ledger", await createLedgerFile(history)])).stdout.split("\n");
    expect(lines.map((line) => JSON.parse(line).exportHead)).toEqual([
      notedHead,
      ...history.slice(1).map(() => undefined),
    ]);
    const input = lines
      .slice(0, lines.findLastIndex((line, index) => index < 12 && JSON.parse(line).endsCommit) + 1)
      .join("\n");
    const dataDir = createTempDir();
    const [imported, verified] = await Promise.all([
      runCli(["ledger", "import", "--data", dataDir, "--pool", "etl"], { input }),
      runCli(["audit", "verify", "--file", "-"], { input }),
    ]);
    expect(imported).toMatchObject({ code: 1, stderr: expect.stringMatching(/truncated.*nothing was imported/) });
    expect(readdirSync(dataDir)).toEqual([]);
    expect(verified).toMatchObject({ code: 1, stdout: expect.stringContaining(`first line names ${notedHead}`) });
  });

  test("writes nothing for a mistyped tenant, and overwrites no file", async () => {
    const ledger = await createLedgerFile(history);
    const mistyped = await runCli(["audit", "export", "--ledger", ledger, "--redact", "Acme"]);
    expect(mistyped).toEqual({ code: 1, stdout: "", stderr: expect.stringContaining('no tenant "Acme"') });
    const existingFile = writeExportFile("existing");
    expect((await runCli(["audit", "export", "--ledger", ledger, "--output", existingFile])).code).toBe(1);
    expect(readFileSync(existingFile, "utf8")).toBe("existing");
  });
});

test("a pool moves from SQLite to KurrentDB and back with its history unchanged", async () => {
  const [kurrentdbUrl, file, dataDir] = [
    await createKurrentdbUrl(),
    join(createTempDir(), "etl.jsonl"),
    createTempDir(),
  ];
  await runCli(["audit", "export", "--ledger", await createLedgerFile(history), "--output", file]);
  expect(statSync(file).mode & 0o777).toBe(0o600);
  const imported = await runCli([
    "ledger",
    "import",
    file,
    "--ledger",
    kurrentdbUrl,
    "--pool",
    "moved",
    "--head",
    notedHead,
  ]);
  expect(imported.stdout).toContain(`moved: imported ${head.position} events`);
  const input = (await runCli(["audit", "export", "--ledger", kurrentdbUrl])).stdout;
  expect(input).toContain(readFileSync(file, "utf8").replace(/^.*/, ""));
  expect((await runCli(["ledger", "import", "--data", dataDir, "--pool", "etl"], { input })).code).toBe(0);
  const verified = await runCli(["audit", "verify", "--data", dataDir, "--head", notedHead]);
  expect(verified.stdout).toContain(`etl: ok, ${head.position + 2} events`);
});

describe("audit show", () => {
  async function readSteps(filter: HistoryFilter, driver = createAllEventTypes()) {
    const steps = [];
    for await (const step of filterHistory(verifyHistory(toAsyncIterable(driver.history)), filter)) steps.push(step);
    return steps;
  }
  const readTypes = async (filter: HistoryFilter, driver?: Driver) =>
    (await readSteps(filter, driver)).map(({ type }) => type);

  test("shows the actor, and why a lease was lost", async () => {
    const ledger = await createLedgerFile(history);
    const { stdout } = await runCli(["audit", "show", "--ledger", ledger, "--execution", "z1"]);
    expect(stdout.split("\n")).toEqual(
      [
        /ExecutionQueued .*\[leasehold.v1.etl.admin, /,
        /"m1" got lease/,
        /MemberDeclaredDead/,
        /"m1" lost lease .* silent for the member timeout.*held 0 ms; now queued/,
        /"m2" got lease .* attempt 2/,
        /as failed.*boom: "zeta-error"/,
        /retried as run 2.*\["dana" on leasehold.v1.etl.admin, the-retry\]/,
        /attempt 3/,
      ].map((line) => expect.stringMatching(line)),
    );
    const request = await runCli(["audit", "show", "--ledger", ledger, "--correlation", "the-retry", "--json"]);
    expect(JSON.parse(request.stdout)).toMatchObject([{ type: "ExecutionRetried" }, { type: "LeaseGranted" }]);
    expect((await runCli(["audit", "show", "--ledger", ledger, "--execution", "none"])).code).toBe(1);
    expect((await runCli(["audit", "show", "--ledger", ledger])).code).toBe(2);
  });

  test("includes the process's events in a slot's history, and every slot's events in the process's", async () => {
    const processTypes = await readTypes({ memberId: "m1" });
    expect(await readTypes({ memberId: "m1#1" })).toEqual([
      "MemberRegistered",
      "LeaseGranted",
      "MemberResumed",
      "MemberDrainRequested",
      "LeaseExpired",
      "MemberLeft",
    ]);
    expect(processTypes).toEqual(
      expect.arrayContaining(["StateWritten", "LeaseReleased", "LeaseExpired", "MemberLeft"]),
    );
  });

  test("excludes other tenants from a tenant's history", async () => {
    const steps = await readSteps({ tenantId: "zeta" });
    expect(steps.map(({ type }) => type)).toEqual(
      expect.arrayContaining(["PoolConfigured", "TenantThrottled", "LeasingPaused"]),
    );
    expect(JSON.stringify(steps)).not.toContain("acme");
    expect(await readTypes({ executionId: "click" })).toEqual(["ExecutionJoined"]);
  });

  test("formats every event type", async () => {
    for (const { text } of await readSteps({})) expect(text).not.toMatch(/undefined|null|\[object/);
  });

  test("escapes terminal control characters in user strings", async () => {
    const driver = new Driver();
    driver.submit("a\u202eb", "e");
    driver.registerProcess("m").release("failed", { error: { code: "x", message: "\u001b[2J\u009b\nforged line" } });
    const { stdout } = await runCli([
      "audit",
      "show",
      "--ledger",
      await createLedgerFile(driver.history),
      "--execution",
      "e",
    ]);
    expect(stdout.split("\n")).toEqual(Array(3).fill(expect.stringMatching(/^[ -~]+$/)));
  });
});

describe("usage", () => {
  test("reports the same values as a table, JSON and CSV", async () => {
    const { pool, startMember, broker } = await startRig();
    await startMember({ work: () => 1 });
    for (const tenantId of ["=cmd()", "acme", "acme"])
      await pool.result(await pool.submit({ tenantId, pipeline: "p" }));
    const runUsage = async (...flags: string[]) => (await runCli(["usage", ...flags], { env: broker.env })).stdout;
    const [formula, acme] = await pool.usage();

    expect(JSON.parse(await runUsage("--json"))).toEqual([formula, acme]);
    expect(await runUsage("--tenant", "acme")).toMatch(/^TENANT .*\nacme +total +2 +\d\.\d{3} [^\n]*$/);
    expect((await runUsage("--csv")).split("\n")).toEqual([
      "\ufefftenantId,periodStartUtc,leases,waitedMs,heldMs,workMs,runningMs",
      `"'=cmd()",,1,${formula!.waitedMs},${formula!.heldMs},${formula!.workMs},0`,
      `acme,,2,${acme!.waitedMs},${acme!.heldMs},${acme!.workMs},0`,
    ]);
    expect(JSON.parse(await runUsage("--json", "--until", "2020-01-01", "--period", "day"))).toEqual([]);
  });

  test.each([
    ["+1", `"'+1"`],
    ["-1", `"'-1"`],
    ["@x", `"'@x"`],
    [" =1", `"' =1"`],
    ["＝1", `"'＝1"`],
    ["a;=1", `"a;'=1"`],
    ['a,"b"', '"a,""b"""'],
    ["007", `"'007"`],
    ["1e5", `"'1e5"`],
    ["1042", "1042"],
    ["Zürich", '"Zürich"'],
  ])("CSV escapes the tenant id %j so that a spreadsheet reads a string", (tenantId, cell) => {
    expect(formatCsv([tenantId], { tenantId: (value) => value })).toBe(`\ufefftenantId\r\n${cell}\r\n`);
  });
});
