import { existsSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { expect, test } from "vitest";
import { submitMany } from "../subscribing/history.ts";
import { startNode } from "../../support/processes.ts";
import { startRig } from "../../support/rig.ts";

const SCRIPT = fileURLToPath(new URL("../../../examples/projection/failures.js", import.meta.url));

test("the projection counts each execution once, through a kill -9", async () => {
  const { broker, dataDir, pool, startMember } = await startRig();
  const checkpoint = join(dataDir, "failures.checkpoint");
  await startMember({ work: ({ input }) => (input === "bad" ? Promise.reject(new Error("no")) : 1) });
  const runExecutions = async (count: number, input: string) =>
    Promise.all((await submitMany(pool, count, { input })).map((ref) => pool.result(ref)));
  const startProjection = () => startNode([SCRIPT, "etl", checkpoint], { env: broker.env });

  await runExecutions(5, "good");
  const killed = startProjection();
  await killed.waitForLine(/"completed":5,"failed":0/);
  expect(existsSync(checkpoint)).toBe(true);
  await runExecutions(2, "bad");
  await killed.waitForLine(/"completed":5,"failed":2/);
  await killed.kill();

  await runExecutions(3, "good");
  const restarted = startProjection();
  expect(JSON.parse(await restarted.waitForLine(/pipelines/)).pipelines).toEqual([
    { tenantId: "acme", pipeline: "sync", completed: 8, failed: 2 },
  ]);
  expect(await restarted.kill("SIGTERM")).toBe(0);
});
