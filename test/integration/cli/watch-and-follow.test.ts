// Commands that run until they are stopped.
import { expect, test } from "vitest";
import { createSubmission } from "../../support/gated-work.ts";
import { CLI, startNode } from "../../support/processes.ts";
import { startRig } from "../../support/rig.ts";

test("queue --watch prints the queue again whenever it has changed, until Ctrl-C", async () => {
  const { pool, broker } = await startRig();
  const watch = startNode([CLI, "queue", "--watch"], { env: broker.env });
  await watch.waitForLine(/^TENANT/);
  await pool.submit(createSubmission("arrived"));
  await watch.waitForLine(/^acme +0 +1 +arrived/);
  await watch.kill("SIGINT");
  expect([watch.stdout.filter((line) => line.startsWith("TENANT")).length, watch.stderr]).toEqual([2, []]);
});

test("events --follow survives a controller restart, and exits without an error when stdout is closed", async () => {
  const { pool, broker, stopController, startController } = await startRig();
  const follow = startNode([CLI, "events", "--follow"], { env: broker.env });
  await follow.waitForLine(/ControllerElected/);
  await stopController();
  await startController();
  await pool.submit(createSubmission("e"));
  await follow.waitForLine(/ExecutionQueued/);
  expect(follow.stdout.map((line) => parseInt(line))).toEqual([1, 2, 3, 4]);

  follow.child.stdout.destroy();
  await pool.cancel(createSubmission("e"));
  expect([await follow.exited, follow.stderr]).toEqual([0, []]);
});
