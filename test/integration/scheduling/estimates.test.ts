import { setTimeout as sleep } from "node:timers/promises";
import { expect, onTestFinished, test, vi } from "vitest";
import { waitForAbort } from "../../support/rig.ts";
import { runForJson, runForTable } from "../cli/run-in-process.ts";
import { startHttpServer } from "../http/http-server.ts";

test("the SDK, the CLI and HTTP show an estimate, and a new controller has the durations for it", async () => {
  const { broker, http, pool, addMember, addController, createTenantClient } = await startHttpServer();
  for (const [name, value] of Object.entries(broker.env)) vi.stubEnv(name, value);
  onTestFinished(() => void vi.unstubAllEnvs());
  await addMember({ work: ({ input, signal }) => (input === "block" ? waitForAbort(signal) : sleep(50)) });
  const submit = (executionId, input?) => pool.submit({ tenantId: "acme", pipeline: "sync", executionId, input });
  await pool.result(await submit("sample"));
  await submit("running", "block");
  for (const executionId of ["first", "second"]) await submit(executionId);
  const ref = await submit("last");

  const readAt = Date.now();
  const tenant = await createTenantClient("acme");
  const results = [
    await pool.execution(ref),
    (await pool.executions()).entries.at(-1),
    (await pool.queue({ explain: true })).entries.at(-1),
    (await tenant.get("execution?executionId=last")).body,
    (await tenant.get("queue?explain=true")).body.entries.at(-1),
    await runForJson("execution show last --tenant acme"),
    { estimatedStartAtUtc: (await runForTable("queue")).at(-1)!["ESTIMATED START"] },
  ];
  // Two executions of about 50 ms are ahead of it.
  for (const { estimatedStartAtUtc } of results) expect(Date.parse(estimatedStartAtUtc)).toBeGreaterThan(readAt + 50);
  expect((await runForJson("queue")).entries.at(-1)).not.toHaveProperty("estimatedStartAtUtc");

  await http.process.kill("SIGTERM");
  const restartedAt = Date.now();
  await addController({}, "--port", "0");
  expect(Date.parse((await pool.execution(ref)).estimatedStartAtUtc!)).toBeGreaterThan(restartedAt);
});
