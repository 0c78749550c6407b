import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { mergeAccessRecords, readAccessRecords } from "../../../src/audit/export-access.ts";
import { openLedger } from "../../../src/storage/open-ledger.ts";
import { AccessStream } from "../../../src/storage/tokens/access-stream.ts";
import { createHttpClient, startHttpServer } from "../http/http-server.ts";
import { runCli, startServe } from "../../support/processes.ts";
import { startTestBroker } from "../../support/broker.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { keepLedgerInFile } from "../../support/test-ledger.ts";
import { writeExportFile } from "../../support/audit-fixtures.ts";

const RELEASED_TOKENS = JSON.parse(readFileSync(new URL("../../fixtures/tokens-0.1.0.json", import.meta.url), "utf8"));

test("tokens and their revocations apply in the ledger that imports an export", async () => {
  keepLedgerInFile();
  const env = { LEASEHOLD_HTTP_TOKEN: RELEASED_TOKENS.operatorToken };
  const { http, dataDir } = await startHttpServer(env);
  const issueToken = async (tenantId: string) => (await http.post("/v1/tokens", { tenantId })).body;
  const [valid, revoked] = [await issueToken("a"), await issueToken("a")];
  await http.post("/v1/tokens/revoke", { tokenId: revoked.tokenId });
  await http.post("/v1/tokens/revoke", { tenantId: "acme" });
  const reissued = await issueToken("acme");

  const [exported, redacted] = await Promise.all([
    runCli(["audit", "export", "--data", dataDir]),
    runCli(["audit", "export", "--data", dataDir, "--no-payloads"]),
  ]);
  expect(redacted.stdout).not.toContain(valid.tokenId);
  const targetDir = createTempDir();
  const importLines = (text: string) =>
    runCli(["ledger", "import", writeExportFile(text), "--pool", "etl", "--data", targetDir]);
  expect(await importLines(exported.stdout.replace("TokenRevoked", "Unknown"))).toMatchObject({
    code: 1,
    stderr: expect.stringContaining("accessRecords"),
  });
  expect(await importLines(exported.stdout)).toMatchObject({ code: 0 });

  const target = await startServe({ ...(await startTestBroker()).env, ...env }, targetDir, "--port", "0");
  const url = JSON.parse(await target.waitForLine(/"msg":"ready"/)).http;
  const tokens = [RELEASED_TOKENS.acme, revoked.token, RELEASED_TOKENS.zeta, valid.token, reissued.token];
  const statuses = await Promise.all(
    tokens.map(async (token) => (await createHttpClient(url, token).get("queue")).status),
  );
  expect(statuses).toEqual([401, 401, 200, 200, 200]);
});

function createRecord(second: number, type: string, data: object): any {
  return { at: new Date(second * 1_000).toISOString(), actor: { subject: "cli" }, event: { type, data } };
}

test("merging token records is idempotent, and undoes no revocation of the target ledger", async () => {
  const ledger = await openLedger(join(createTempDir(), "ledger.db"));
  onTestFinished(() => ledger.close());
  const [first, second, third] = ["a", "b", "c"].map((id) => ({ tokenId: id, tenantId: id, scope: "read" }) as const);
  await mergeAccessRecords(ledger, [
    createRecord(1, "TokenFirstUsed", first!),
    createRecord(8, "TokenRevoked", { tokenId: "a" }),
    createRecord(9, "TenantTokensRevoked", { tenantId: "b" }),
  ]);
  const imported = [
    createRecord(2, "TokenFirstUsed", first!),
    createRecord(3, "TokenIssued", second!),
    createRecord(4, "TenantTokensRevoked", { tenantId: "c" }),
    createRecord(5, "TokenIssued", third!),
  ];
  await Promise.all([mergeAccessRecords(ledger, imported), mergeAccessRecords(ledger, imported)]);

  const stream = new AccessStream(ledger);
  await stream.sync();
  expect([first!, second!, third!].map((claims) => stream.table.findRevocation(claims) !== undefined)).toEqual([
    true,
    true,
    false,
  ]);
  expect(await readAccessRecords(ledger)).toHaveLength(5);
});
