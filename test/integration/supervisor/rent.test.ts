import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import type { MemberInfo } from "leasehold";
import { poolKey, startSupervisor } from "leasehold/supervisor";
import { expect, onTestFinished, test, vi } from "vitest";
import { startServer } from "../../../src/server/main.ts";
import { startTestBroker } from "../../support/broker.ts";
import { readAllEvents, testLog } from "../../support/rig.ts";
import { ADAPTER, isRunning, writeModuleFile, submitAndWait, startSupervisedRig } from "../../support/supervised.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { keepLedgerInFile } from "../../support/test-ledger.ts";

const createSpec = (startupValues: unknown) => ({ adapterId: "etl", module: ADAPTER, startupValues });

test("different passwords get separate processes, key order is ignored, the cursor survives, and no password leaks", async () => {
  keepLedgerInFile();
  const [first, second] = ["hunter2/first secret", "hunter2/the second secret"];
  vi.stubEnv("DB_PASSWORD", first);
  onTestFinished(() => void vi.unstubAllEnvs());
  const { supervisor, pool, listPids, logs, dataDir, broker } = await startSupervisedRig();
  const specs = [
    createSpec({ host: "db", password: first }),
    createSpec({ password: first, host: "db" }),
    createSpec({ host: "db", password: second }),
  ];
  const pools = await Promise.all(specs.map((item) => supervisor.rent(item)));

  const runs = [];
  for (const item of pools) runs.push((await submitAndWait(item, "advance", { instance: "shop" })).output);
  expect(runs.map(({ cursor }) => cursor)).toEqual([1, 2, 3]);
  expect(runs[1].pid).toBe(runs[0].pid);
  expect(runs[2].pid).not.toBe(runs[0].pid);
  expect(listPids()).toHaveLength(2);
  for (const other of [{ instance: "warehouse" }, { tenantId: "zeta", instance: "shop" }]) {
    expect((await submitAndWait(pools[0]!, "advance", other)).output).toEqual({ cursor: 1, pid: runs[0].pid });
  }
  expect((await submitAndWait(pools[0]!, "values")).output.passwordLength).toBe(first.length);
  expect((await submitAndWait(pools[2]!, "values")).output.passwordLength).toBe(second.length);

  const keys = await Promise.all([specs[0]!, specs[2]!].map(poolKey));
  const registered = await readAllEvents(pool, { types: ["MemberRegistered"] });
  expect(new Set(registered.map(({ data }) => data.poolKey))).toEqual(new Set(keys));
  expect(new Set(registered.map(({ data }) => data.configDigest))).toEqual(new Set(keys));

  const procFileContents = listPids().flatMap((pid) =>
    ["cmdline", "environ"].map((name) => readFileSync(`/proc/${pid}/${name}`, "latin1")),
  );
  // The module quotes its password in each way that an error can leave a process.
  const { error } = await submitAndWait(pools[0]!, "quote");
  expect(error!.message).toBe("login failed for postgres://app:[startupValues.password]@[startupValues.host]");
  await submitAndWait(pools[0]!, "pid", { input: { failLeave: true } });
  const uncaught = await pools[2]!.submit({ tenantId: "acme", pipeline: "uncaught" });
  await expect
    .poll(async () => JSON.stringify(await pools[2]!.execution(uncaught)))
    .toContain("Error: lost [startupValues.password]");
  await expect.poll(() => JSON.stringify(logs)).toContain("process crashed");
  await expect.poll(() => JSON.stringify(logs)).toContain("cannot log out with [startupValues.password]");

  const files = readdirSync(dataDir, { recursive: true, withFileTypes: true }).filter((entry) => entry.isFile());
  const stored = files.map(({ parentPath, name }) => readFileSync(join(parentPath, name), "latin1")).join();
  expect(stored).toContain("login failed for");
  for (const content of [...keys, ...procFileContents, stored, JSON.stringify(logs)]) {
    expect(content.includes("hunter2") || content.includes(broker.token)).toBe(false);
  }
});

test("a failed leave gives a new process, and no other tenant runs in the old one", async () => {
  const { supervisor, pool: plain } = await startSupervisedRig({ quarantineAfter: 1 });
  const pool = await supervisor.rent(createSpec({ password: "hunter2" }));
  const journal = join(createTempDir(), "journal");
  const tenants = ["a", "b", "c"];
  // Submitted together, so that the next tenant is waiting when the release goes out.
  const results = await Promise.all(
    tenants.map((tenantId) => submitAndWait(pool, "pid", { tenantId, input: { journal, failLeave: true } })),
  );
  expect(results.map(({ status, attempts }) => [status, attempts])).toEqual(tenants.map(() => ["completed", 1]));
  expect(new Set(results.map(({ output }) => output)).size).toBe(3);
  const entered = readFileSync(journal, "utf8").trim().split("\n");
  expect(entered.sort()).toEqual(results.map(({ output, tenantId }) => `${output} ${tenantId}`).sort());
  await expect.poll(() => results.some(({ output }) => isRunning(output))).toBe(false);
  expect(supervisor.status()).toMatchObject([{ state: "running", crashes: 0 }]);
  const drains = await readAllEvents(plain, { types: ["MemberDrainRequested"] });
  expect(drains[0]!.data.reason).toContain('"db" failed to leave');
});

test("keyed and plain work each reach only their own processes", async () => {
  const { supervisor, pool, run } = await startSupervisedRig();
  const rented = await supervisor.rent(createSpec({ password: "hunter2" }));
  const plain = await pool.submit({ tenantId: "acme", pipeline: "values" });
  expect((await submitAndWait(rented, "values")).output.keys).toEqual(["password"]);
  expect((await pool.execution(plain)).status).toBe("queued");
  await run();
  expect((await pool.result(plain)).output).toMatchObject({ keys: [] });
});

test("one explicit key never covers two configurations, in one supervisor or in two", async () => {
  const { supervisor, connection, pool, listPids } = await startSupervisedRig();
  const createKeyedSpec = (password: string) => ({ ...createSpec({ password }), poolKey: "shop" });
  await supervisor.rent(createKeyedSpec("old"));
  await expect(supervisor.rent(createKeyedSpec("newer"))).rejects.toMatchObject({ code: "pool_key_conflict" });
  const otherModule = { ...createKeyedSpec("old"), module: writeModuleFile("export default { work() {} }") };
  await expect(supervisor.rent(otherModule)).rejects.toThrow("another module");

  const other = await startSupervisor({ ...connection, min: 0, log: testLog });
  onTestFinished(() => other.close());
  await expect(other.rent(createKeyedSpec("newer"))).rejects.toMatchObject({ code: "pool_key_conflict" });

  const [before] = listPids();
  await supervisor.release(createKeyedSpec("old"));
  expect([isRunning(before!), await pool.members()]).toEqual([false, []]);
  expect((await submitAndWait(await supervisor.rent(createKeyedSpec("newer")), "values")).output.passwordLength).toBe(
    5,
  );
});

test("startupValues are copied at the call", async () => {
  const { supervisor } = await startSupervisedRig();
  const values = { password: "abc" };
  const renting = supervisor.rent(createSpec(values));
  values.password = "changed";
  expect((await submitAndWait(await renting, "values")).output.passwordLength).toBe(3);
});

test("a child with startup values gets a variable only by name", async () => {
  vi.stubEnv("REGION", "north");
  onTestFinished(() => void vi.unstubAllEnvs());
  const { supervisor, run } = await startSupervisedRig({ env: { NAMED: "yes" } });
  const pools = await Promise.all([run(), supervisor.rent(createSpec({ password: "hunter2" }))]);
  const readVariable = (input: string) =>
    Promise.all(pools.map(async (pool) => (await submitAndWait(pool, "variable", { input })).output));
  expect(await readVariable("REGION")).toEqual(["north", null]);
  expect(await readVariable("NAMED")).toEqual(["yes", "yes"]);
});

test("invalid options are rejected by name, and a closed supervisor starts nothing", async () => {
  const { supervisor, connection } = await startSupervisedRig();
  await expect(startSupervisor({ ...connection, min: 3, max: 2 })).rejects.toThrow("min: 3 must be at most max (2)");
  await expect(startSupervisor({ ...connection, idleMs: NaN })).rejects.toThrow("idleMs: must be an integer");
  await expect(startSupervisor({ ...connection, authenticator: () => {} })).rejects.toThrow(
    "authenticator: a function",
  );
  await expect(supervisor.rent({ adapterId: "a.b", module: ADAPTER })).rejects.toThrow("adapterId");
  await expect(supervisor.rent({ adapterId: "etl", module: "absent.js" })).rejects.toThrow(/there is no file .*absent/);
  const renting = supervisor.rent(createSpec({})).catch((error) => error);
  await supervisor.close();
  expect(await renting).toMatchObject({ code: "closed" });
  expect(supervisor.status()).toEqual([]);
});

test("with memberConnection, the processes do not need the supervisor's permissions", async () => {
  const broker = await startTestBroker(`authorization { users: [
    { user: controller, password: one }
    { user: operator, password: two, permissions: { publish: { deny: "leasehold.v1.etl.member.*" } } }
    { user: process, password: three, permissions: { publish: { deny: "leasehold.v1.etl.admin" } } }
  ] }`);
  const served = await startServer({
    connection: { servers: broker.url, user: "controller", pass: "one" },
    dataDir: createTempDir(),
    log: testLog,
  });
  onTestFinished(() => served.close());
  const servers = broker.url.replace("//", "//operator:two@");
  await expect(startSupervisor({ servers, memberConnection: {} })).rejects.toThrow("memberConnection: must have");
  await expect(startSupervisor({ servers })).rejects.toThrow(/set memberConnection.*shareCredentials/);
  const supervisor = await startSupervisor({
    servers,
    memberConnection: { user: "process", pass: "three" },
    log: testLog,
  });
  onTestFinished(() => supervisor.close());
  const pool = await supervisor.rent(createSpec({}));
  await pool.configure({ memberTimeoutMs: 600_000 });
  const { output: pid } = await submitAndWait(pool, "pid");
  const [{ memberId }] = (await pool.members()) as [MemberInfo];
  process.kill(pid, "SIGKILL");
  await expect.poll(async () => (await pool.members()).map((item) => item.memberId)).not.toContain(memberId);
});
