import { expect, test } from "vitest";
import { startRig } from "../../support/rig.ts";
import { STRICT_CONFIG } from "../../support/supervised-isolation.ts";
import { isRunning, submitAndWait } from "../../support/supervised.ts";
import { listLeaseEnds, startRunExec, startWork } from "./rig.ts";

test.for(["default", "ignore"])("SIGTERM to every process requeues at no cost (its handling: %s)", async (input) => {
  const { pool, broker } = await startRig(STRICT_CONFIG);
  const run = await startRunExec(broker.env);
  const { pids } = await startWork(pool, "hang", { input });
  for (const pid of [...pids.toReversed(), run.pid]) process.kill(pid, "SIGTERM");
  expect(await run.exited).toBe(0);
  expect(await listLeaseEnds(pool)).toMatchObject([{ outcome: "returned", reason: "closed" }]);
  expect(run.stderr.join("\n")).not.toContain("crashed");
});

test("the program ends with a killed member, and with a killed supervisor", async () => {
  const { pool, broker } = await startRig({ ...STRICT_CONFIG, maxLostLeases: 2 });
  const run = await startRunExec(broker.env, "--kill-grace", "500ms");
  const first = await startWork(pool, "hang");
  process.kill(first.pids.at(-1)!, "SIGKILL");
  expect(await pool.result(first.ref)).toMatchObject({ status: "completed", attempts: 2 });
  expect(first.pids.filter(isRunning)).toEqual([]);

  const second = await startWork(pool, "hang");
  await run.kill("SIGKILL");
  await expect.poll(() => second.pids.filter(isRunning)).toEqual([]);
});

test("printed text is no message and reaches a slow reader, and the program has no broker credentials", async () => {
  const { pool, broker } = await startRig(STRICT_CONFIG);
  const run = await startRunExec(broker.env);
  expect(JSON.stringify((await submitAndWait(pool, "describe")).output)).not.toContain(broker.connection.token);

  run.child.stdout.pause();
  const ref = await pool.submit({ tenantId: "acme", pipeline: "print_lines", input: 5_000 });
  await expect.poll(() => run.child.stdout.readableLength).toBeGreaterThan(0);
  run.sendSignal("SIGTERM");
  await run.waitForLine(/process is draining/);
  run.child.stdout.resume();
  expect(await run.exited).toBe(0);
  expect(run.stdout.filter((line) => line.startsWith("line "))).toHaveLength(5_000);
  expect(await pool.result(ref)).toMatchObject({ output: "sent" });
});
