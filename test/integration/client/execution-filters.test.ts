import { expect, test } from "vitest";
import { keepLedgerInFile } from "../../support/test-ledger.ts";
import { runForJson, runInProcess, startCliRig } from "../cli/run-in-process.ts";
import { startHttpServer } from "../http/http-server.ts";

const getIds = (page) => page.entries.map((entry) => entry.executionId);

/** Each tenant has five runs of the instance `crm`, and the last of them submits three children that wait. */
async function submitHistory(pool, startMember) {
  await startMember({
    async work({ executionId, commit }) {
      const child = (index) => ({ executionId: `page-${index}`, pipeline: "page", delayMs: 1e9 });
      if (executionId === "run-5") await commit({ submit: [1, 2, 3].map(child) });
    },
  });
  for (const run of [1, 2, 3, 4, 5]) {
    for (const tenantId of ["acme", "zeta"])
      await pool.result(await pool.submit({ tenantId, executionId: `run-${run}`, pipeline: "sync", instance: "crm" }));
  }
}

test("the SDK and the CLI filter by pipeline, instance and parent, in either order and in the past", async () => {
  keepLedgerInFile();
  const { pool, dataDir, startMember } = await startCliRig();
  await submitHistory(pool, startMember);
  const lastRuns = { tenantId: "acme", instance: "crm", order: "newest", limit: 3 } as const;
  const first = await pool.executions(lastRuns);
  expect(getIds(first)).toEqual(["run-5", "run-4", "run-3"]);
  const second = await pool.executions({ ...lastRuns, after: first.next });
  expect([getIds(second), second.next]).toEqual([["run-2", "run-1"], null]);
  expect(getIds(await pool.executions({ instance: "crm", limit: 3 }))).toEqual(["run-1", "run-1", "run-2"]);
  expect(getIds(await pool.executions({ tenantId: "zeta", pipeline: "page" }))).toEqual(["page-1", "page-2", "page-3"]);
  await expect(pool.executions({ order: "latest" as never })).rejects.toMatchObject({ code: "invalid_request" });

  const { position } = await pool.info();
  expect(await pool.cancelMany({ tenantId: "acme", instance: "crm" })).toBe(0);
  expect(await runForJson("cancel --all --tenant acme --parent run-5")).toEqual({ cancelled: 3 });
  expect(await pool.retryMany({ tenantId: "acme", status: "cancelled", parentExecutionId: "run-4" })).toBe(0);
  expect(await pool.retryMany({ tenantId: "acme", status: "cancelled", parentExecutionId: "run-5", limit: 1 })).toBe(1);
  expect((await runInProcess("cancel page-1 --tenant acme --instance crm")).code).toBe(2);

  const children = "execution list --tenant acme --parent run-5 --order newest";
  expect(getIds(await runForJson(`${children} --status cancelled`))).toEqual(["page-3", "page-2"]);
  expect(getIds(await runForJson(`${children} --status scheduled --at ${position} --data ${dataDir}`))).toEqual([
    "page-3",
    "page-2",
    "page-1",
  ]);
  const pastRuns = await runForJson(
    `execution list --tenant acme --instance crm --order newest --limit 3 --at ${position} --data ${dataDir}`,
  );
  expect(pastRuns).toEqual(first);
});

test("over HTTP, a tenant's filters find only its own executions", async () => {
  const { pool, addMember, createTenantClient } = await startHttpServer();
  await submitHistory(pool, addMember);
  const zeta = await createTenantClient("zeta");
  const { body } = await zeta.get("executions?instance=crm&pipeline=sync&order=newest&limit=2");
  expect(body.entries).toMatchObject([5, 4].map((run) => ({ tenantId: "zeta", executionId: `run-${run}` })));
  expect(getIds((await zeta.get("executions?parentExecutionId=run-5")).body)).toEqual(["page-1", "page-2", "page-3"]);
});
