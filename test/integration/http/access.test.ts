import { expect, test } from "vitest";
import { TokenSigner } from "../../../src/server/tokens/signer.ts";
import { runCli } from "../../support/processes.ts";
import { readAllEvents } from "../../support/rig.ts";
import { createHttpClient, createErrorResponse, startHttpServer } from "./http-server.ts";

test("only the health checks and the dashboard's static files need no token", async () => {
  const { http, createTenantClient } = await startHttpServer();
  const { paths } = (await http.get("/openapi.json")).body;
  const routes = Object.entries<object>(paths).flatMap(([path, methods]) =>
    ["get", "post"]
      .filter((method) => method in methods)
      .map((method) => [method, path.replace(/{\w+}/g, "etl")] as const),
  );
  const publicRoutes = [];
  for (const [method, path] of [
    ...routes,
    ["get", "/openapi.json"],
    ["get", "/dashboard/pools/etl/snapshot"],
    ["get", "/"],
  ]) {
    const { status } = await fetch(http.url + path, { method });
    if (status !== 401) publicRoutes.push([path, status]);
  }
  expect(publicRoutes).toEqual([
    ["/healthz", 200],
    ["/readyz", 200],
    ["/", 200],
  ]);

  const issueToken = async (fields: object): Promise<string> => (await http.post("/v1/tokens", fields)).body.token;
  const [partsA, partsB] = [
    (await issueToken({ tenantId: "a" })).split("."),
    (await issueToken({ tenantId: "b" })).split("."),
  ];
  const invalidTokens = [
    http.token.slice(0, -1),
    partsB.with(3, partsA[3]!).join("."),
    partsB.with(1, partsA[1]!).join("."),
    ["lh1", partsA[2], partsA[3]].join("."),
    await new TokenSigner("another secret").createToken({ tokenId: partsA[1]!, scope: "manage", tenantId: "a" }),
    await issueToken({ tenantId: "a", expiresInMs: 1 }),
  ];
  for (const token of invalidTokens)
    expect(await createHttpClient(http.url, token).get("queue")).toMatchObject(
      createErrorResponse(401, "unauthorized"),
    );

  const tenantA = await createTenantClient("a");
  for (const path of ["/metrics", "/v1/pools", "members", "rotation", "/dashboard/pools/etl/snapshot?at=1"]) {
    expect(await tenantA.get(path), path).toMatchObject(createErrorResponse(403, "forbidden"));
  }
  const signedIn = createHttpClient(
    http.url,
    (await new TokenSigner(http.token).createSignInLink("")).split("#token=")[1]!,
  );
  expect((await signedIn.get("members")).status).toBe(200);
  for (const api of [tenantA, signedIn])
    expect(await api.post("/v1/tokens", { tenantId: "a" })).toMatchObject(createErrorResponse(403, "forbidden"));
  expect(await http.post("/v1/tokens", {})).toMatchObject(createErrorResponse(400, "invalid_request"));
  expect(await (await http.send("/metrics")).text()).toMatch(/^leasehold_executions{.*pool="etl"/m);
});

test("a tenant's token accesses only its tenant, and the lender sees the whole queue", async () => {
  const { http, pool, client, createTenantClient, dataDir } = await startHttpServer();
  const ids = ["a b", "a.b", "*", ">", "a/é"];
  await pool.configure({ lender: "a b" });
  const tenantClients = await Promise.all(ids.map((id) => createTenantClient(id)));
  for (const api of tenantClients) await api.post("submit", { pipeline: "p", executionId: "e" });
  const getQueuePath = (id: string) => `/${encodeURIComponent(id)}/v1/adapterPool/etl/queue`;
  const { entries } = await pool.queue();

  for (const [index, id] of ids.entries()) {
    const api = tenantClients[index]!;
    const ownEntries = [entries[index]];
    expect((await api.get("queue")).body.entries).toEqual(ownEntries);
    expect((await api.get(getQueuePath(id))).body).toEqual(index === 0 ? entries : ownEntries);
    expect((await http.get(getQueuePath(id))).body).toEqual(index === 0 ? entries : ownEntries);
    expect((await api.get("events")).body.events).toMatchObject([{ data: { tenantId: id } }]);
  }
  const wildcardTenant = tenantClients[2]!;
  const otherRef = { tenantId: "a b", executionId: "e" };
  for (const name of ["cancel", "retry", "execution"])
    expect(await wildcardTenant.post(name, otherRef)).toMatchObject(createErrorResponse(403, "forbidden"));
  expect(await wildcardTenant.post("results", { refs: [otherRef] })).toMatchObject(
    createErrorResponse(403, "forbidden"),
  );
  expect(await wildcardTenant.get(getQueuePath("a b"))).toMatchObject(createErrorResponse(403, "forbidden"));
  expect((await wildcardTenant.post("cancel", { executionId: "e" })).body).toBe("cancelled");
  expect((await wildcardTenant.post("retry", { executionId: "e" })).body).toBe("retried");
  expect(await readAllEvents(pool, { types: ["ExecutionRetried"] })).toMatchObject([
    { actor: { subject: "leasehold.v1.etl.tenant.%2A" } },
  ]);

  await client.pool("other").configure();
  const { stdout } = await runCli([
    "token",
    "--tenant",
    "big",
    "--pool",
    "etl",
    "--expires-in",
    "1h",
    "--data",
    dataDir,
  ]);
  const bigTenant = createHttpClient(http.url, stdout);
  expect(await bigTenant.get("/v1/pools/other/queue")).toMatchObject(createErrorResponse(403, "forbidden"));
  // More than one page.
  await Promise.all(Array.from({ length: 2_000 }, () => pool.submit({ tenantId: "big", pipeline: "p".repeat(256) })));
  const positions = (await bigTenant.get(getQueuePath("big"))).body.map((entry: any) => entry.positionInTenant);
  expect(positions).toEqual(Array.from({ length: 2_000 }, (_, index) => index + 1));
});
