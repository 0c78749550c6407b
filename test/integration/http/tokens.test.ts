import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { DatabaseSync } from "node:sqlite";
import { TokenClient } from "leasehold";
import { pino } from "pino";
import { expect, onTestFinished, test, vi } from "vitest";
import { readCommitAt } from "../../../src/storage/ledger/lookups.ts";
import { compressFacts } from "../../../src/storage/ledger/facts-compression.ts";
import { Authenticator } from "../../../src/server/http/authenticator.ts";
import { openLedger } from "../../../src/storage/open-ledger.ts";
import { operations } from "../../../src/protocol/operations.ts";
import { AccessStream } from "../../../src/storage/tokens/access-stream.ts";
import { LedgerTokenManager } from "../../../src/server/tokens/ledger-token-manager.ts";
import { TokenSigner } from "../../../src/server/tokens/signer.ts";
import { runCli } from "../../support/processes.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { keepLedgerInFile } from "../../support/test-ledger.ts";
import { createHttpClient, createErrorResponse, startHttpServer } from "./http-server.ts";

const DAY_MS = 24 * 3_600_000;
const UNAUTHORIZED = createErrorResponse(401, "unauthorized");
const SSE_HEADERS = { accept: "text/event-stream" };
/** Printed by `leasehold token` of release 0.1.0. */
const RELEASED_TOKENS = JSON.parse(readFileSync(new URL("../../fixtures/tokens-0.1.0.json", import.meta.url), "utf8"));

const getStatus = async (url: string, token: string) => (await createHttpClient(url, token).get("queue")).status;

test("each scope allows its operations and no others", async () => {
  const { http, createTenantClient } = await startHttpServer();
  const names = Object.keys(operations).filter((name) => (operations as any)[name].callers.includes("tenant"));
  const listAllowed = async (scope?: string) => {
    const client = await createTenantClient("a", { scope });
    // A tenant may pause only its instances and schedules.
    const getFields = (name: string) => (name.endsWith("pause") ? { instance: "shop" } : {});
    const statuses = await Promise.all(names.map(async (name) => (await client.post(name, getFields(name))).status));
    return names.filter((_, index) => statuses[index] !== 403).sort();
  };
  const reads =
    "containers events execution executions input logs pausedInstances queue results schedules state usage".split(" ");
  expect(await listAllowed("read")).toEqual(reads);
  expect(await listAllowed("submit")).toEqual([...reads, "submit"].sort());
  expect(await listAllowed("manage")).toEqual(names.toSorted());
  expect(await listAllowed()).toEqual(names.toSorted());
  const reader = await createTenantClient("a", { scope: "read" });
  expect(await reader.post("submit", [{ pipeline: "p" }])).toMatchObject(createErrorResponse(403, "forbidden"));

  const metrics = createHttpClient(http.url, (await http.post("/v1/tokens", { scope: "metrics" })).body.token);
  expect(await (await metrics.send("/metrics")).text()).toContain("leasehold_executions");
  for (const path of ["queue", "pool", "/v1/pools", "/v1/tokens", "/openapi.json", "/a/v1/adapterPool/etl/queue"])
    expect(await metrics.get(path), path).toMatchObject(createErrorResponse(403, "forbidden"));
  expect(await metrics.post("pause", {})).toMatchObject(createErrorResponse(403, "forbidden"));
  for (const fields of [{ scope: "metrics", tenantId: "a" }, { scope: "operator" }, { scope: "read" }])
    expect(await http.post("/v1/tokens", fields)).toMatchObject(createErrorResponse(400, "invalid_request"));
});

test("a revocation applies on every controller when it returns, ends open requests, and survives a restart", async () => {
  const { http, pool, addController } = await startHttpServer();
  const standby = await addController({}, "--port", "0");
  const tokens = new TokenClient({ url: http.url, token: http.token, actor: "ada" });
  // Concurrent appends through two controllers conflict, and are retried.
  const [leaked, kept, ...others] = await Promise.all(
    [http, standby, http, standby].map(({ url, token }, index) =>
      new TokenClient({ url, token }).issue({ tenantId: index < 3 ? "a" : "b" }),
    ),
  );
  expect(Date.parse(leaked!.expiresAtUtc!) - Date.parse(leaked!.issuedAtUtc!)).toBeCloseTo(90 * DAY_MS, -5);

  const holder = createHttpClient(standby.url, leaked!.token);
  const ref = await pool.submit({ tenantId: "a", pipeline: "p" });
  const poll = holder.post("results", { refs: [{ tenantId: "a", executionId: ref.executionId }], waitMs: 30_000 });
  const [idle, busy] = await Promise.all([
    holder.send("events?types=ScheduleEnsured&until=2999-01-01", {}, SSE_HEADERS),
    holder.send("events", {}, SSE_HEADERS),
  ]);
  expect(await tokens.revoke({ tokenId: leaked!.tokenId })).toEqual({ revokedCount: 1 });
  expect(await holder.get("queue")).toMatchObject(UNAUTHORIZED);
  await pool.submit({ tenantId: "a", pipeline: "p", executionId: "after-revocation" });
  expect(await poll).toMatchObject(UNAUTHORIZED);
  for (const stream of [idle, busy]) {
    const text = await stream.text();
    expect(text).toMatch(/event: error\ndata: .*unauthorized.*\n\n$/);
    expect(text).not.toContain("after-revocation");
  }
  expect(await getStatus(standby.url, kept!.token)).toBe(200);
  expect(await tokens.revoke({ tokenId: leaked!.tokenId })).toEqual({ revokedCount: 0 });
  await expect(tokens.revoke({ tokenId: "unknown" })).rejects.toMatchObject({ code: "not_found" });
  await expect(tokens.revoke({})).rejects.toMatchObject({ code: "invalid_request" });

  expect(await tokens.revoke({ tenantId: "a" })).toEqual({ revokedCount: 2 });
  const renewed = await tokens.issue({ tenantId: "a", expiresInMs: null });
  await Promise.all([http.process.kill(), standby.process.kill()]);
  const restarted = await addController({}, "--port", "0");
  const statuses = [leaked, kept, ...others, renewed].map((issued) => getStatus(restarted.url, issued!.token));
  expect(await Promise.all(statuses)).toEqual([401, 401, 401, 200, 200]);

  const lister = new TokenClient({ url: restarted.url, token: restarted.token });
  const first = await lister.list({ tenantId: "a", limit: 3 });
  expect(first.entries.map(({ revokedBy }) => revokedBy)).toEqual(["ada", "ada", "ada"]);
  const { token: _, ...info } = renewed;
  expect(await lister.list({ tenantId: "a", after: first.next })).toEqual({ entries: [info], next: null });
  expect(info).toMatchObject({ issuedBy: "ada", expiresAtUtc: null, revokedAtUtc: null, scope: "manage" });
});

test("tokens of release 0.1.0 work until they are revoked, by id or by tenant", async () => {
  const { http } = await startHttpServer({ LEASEHOLD_HTTP_TOKEN: RELEASED_TOKENS.operatorToken });
  const getStatuses = (...names: string[]) =>
    Promise.all(names.map((name) => getStatus(http.url, RELEASED_TOKENS[name])));
  expect(await getStatuses("acme", "acmeInEtl", "zeta", "expired")).toEqual([200, 200, 200, 401]);
  expect(
    (await createHttpClient(http.url, RELEASED_TOKENS.acme).post("removeSchedule", { scheduleId: "s" })).status,
  ).toBe(200);

  const { entries } = (await http.get("/v1/tokens?tenantId=acme")).body;
  expect(entries).toHaveLength(2);
  const { tokenId } = entries.find(({ pool }: any) => pool === "etl");
  await http.post("/v1/tokens/revoke", { tokenId });
  expect(await getStatuses("acme", "acmeInEtl")).toEqual([200, 401]);
  await http.post("/v1/tokens/revoke", { tenantId: "acme" });
  expect(await getStatuses("acme", "acmeUnused", "zeta")).toEqual([401, 401, 200]);
});

test("the commands work on the ledger or through a controller, and audit verify covers their records", async () => {
  const { http, dataDir } = await startHttpServer();
  const runCommand = (line: string) => runCli([...line.split(" "), "--data", dataDir]);
  const [reader, metrics, link] = await Promise.all([
    runCommand("token --tenant a --scope read --actor ada"),
    runCommand(`token --scope metrics --expires-in never --json --url ${http.url}`),
    runCommand(`dashboard --url ${http.url}`),
  ]);
  const signIn = link.stdout.split("#token=")[1]!;
  expect([await getStatus(http.url, reader.stdout), await getStatus(http.url, signIn)]).toEqual([200, 200]);
  expect(JSON.parse(metrics.stdout)).toMatchObject({ scope: "metrics", tenantId: null, expiresAtUtc: null });

  const listed = await runCommand("token list --json");
  expect(listed.stdout).not.toContain(reader.stdout.split(".").at(-1));
  const byScope = Object.groupBy<string, any>(JSON.parse(listed.stdout).entries, ({ scope }) => scope);
  expect(byScope).toMatchObject({ read: [{ issuedBy: "ada" }], metrics: [{}], operator: [{ issuedAtUtc: null }] });
  const revoked = await Promise.all([
    runCommand(`token revoke ${byScope.operator![0].tokenId}`),
    runCommand("token revoke --tenant a"),
  ]);
  expect(revoked).toMatchObject([{ code: 0 }, { code: 0 }]);
  expect([await getStatus(http.url, reader.stdout), await getStatus(http.url, signIn)]).toEqual([401, 401]);

  const emptyDir = createTempDir();
  const [verified, missing, ambiguous] = await Promise.all([
    runCommand("audit verify"),
    runCli(["token", "revoke", "--tenant", "a", "--data", emptyDir]),
    runCommand("token revoke"),
  ]);
  expect(verified).toMatchObject({ code: 0, stdout: expect.stringContaining("@access: ok, 5 events") });
  expect(missing).toMatchObject({ code: 1, stderr: expect.stringContaining("--url") });
  expect(existsSync(join(emptyDir, "ledger.db"))).toBe(false);
  expect(ambiguous.code).toBe(2);
});

test("restoring a backup does not undo a later revocation", async () => {
  keepLedgerInFile();
  const { http, dataDir, addController } = await startHttpServer();
  const issueToken = async (tenantId: string) => (await http.post("/v1/tokens", { tenantId })).body.token;
  const tokens = [await issueToken("a"), await issueToken("b")];
  const backupPath = join(createTempDir(), "backup.db");
  expect((await runCli(["ledger", "backup", backupPath, "--data", dataDir])).code).toBe(0);
  await http.post("/v1/tokens/revoke", { tenantId: "a" });
  await http.process.kill("SIGTERM");
  expect((await runCli(["ledger", "restore", backupPath, "--data", dataDir])).code).toBe(0);
  const { url } = await addController({}, "--port", "0");
  expect(await Promise.all(tokens.map((token) => getStatus(url, token)))).toEqual([401, 200]);
});

async function openAccessStream(path: string) {
  const ledger = await openLedger(path);
  onTestFinished(() => ledger.close());
  const [signer, stream] = [new TokenSigner("an-operator-token"), new AccessStream(ledger)];
  const authenticator = new Authenticator(signer, stream, pino({ level: "silent" }), () => {});
  return {
    ledger,
    manager: new LedgerTokenManager(stream, () => signer, { subject: "cli" }),
    checkToken: async (token: string) => authenticator.checkAccess(await authenticator.verifyHeader(`Bearer ${token}`)),
  };
}

test("without a readable record, only a metrics token that is already known is accepted", async () => {
  const { ledger, manager, checkToken } = await openAccessStream(join(createTempDir(), "ledger.db"));
  const [tenant, metrics] = [await manager.issue({ tenantId: "a" }), await manager.issue({ scope: "metrics" })];
  const empty = await openAccessStream(join(createTempDir(), "ledger.db"));
  await expect(empty.checkToken(tenant.token)).rejects.toThrow(/does not know/);

  vi.spyOn(ledger, "readHead").mockRejectedValue(new Error("/secret/path is unreadable"));
  await expect.poll(() => checkToken(tenant.token).catch(({ code }) => code)).toBe("unavailable");
  await expect(checkToken(tenant.token)).rejects.not.toThrow(/secret/);
  await expect(checkToken(metrics.token)).resolves.toBeUndefined();
});

test("an edited record fails audit verify, and validates no token", async () => {
  keepLedgerInFile();
  const { dataDir, http, addController } = await startHttpServer();
  const path = join(dataDir, "ledger.db");
  const { token } = (await http.post("/v1/tokens", { tenantId: "acme" })).body;
  await http.post("/v1/tokens/revoke", { tenantId: "acme" });
  await http.process.kill("SIGTERM");
  const database = new DatabaseSync(path, { timeout: 5_000 });
  const ledger = await openLedger(path, { isReadOnly: true });
  const { facts } = (await readCommitAt(ledger, "@access", 2))!;
  await ledger.close();
  database
    .prepare("UPDATE commits SET facts = ? WHERE stream = '@access' AND first = 2")
    .run(compressFacts(facts.replace("acme", "acmf")));
  database.close();

  const { code, stdout } = await runCli(["audit", "verify", "--data", dataDir]);
  expect({ code, stdout }).toEqual({ code: 1, stdout: expect.stringContaining("@access: FAILED at position 2") });
  const restarted = await addController({}, "--port", "0");
  expect(await createHttpClient(restarted.url, token).get("queue")).toMatchObject(
    createErrorResponse(503, "unavailable"),
  );
  expect((await restarted.get("/readyz")).status).toBe(503);
  expect((await restarted.get("queue")).status).toBe(200);
});
