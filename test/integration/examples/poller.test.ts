import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { DatabaseSync } from "node:sqlite";
import * as fc from "fast-check";
import { expect, onTestFinished, test } from "vitest";
import { readInstanceState } from "../../support/containers.ts";
import { startNode } from "../../support/processes.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";
import { createTempDir } from "../../support/temp-dir.ts";

const getScriptPath = (name: string) => fileURLToPath(new URL(`../../../examples/poller/${name}.js`, import.meta.url));

test("the poller, killed 20 times at random, yields exactly one execution per row", async () => {
  const { broker, client } = await startRig();
  const { env } = broker;
  const pool = client.pool("orders");
  const file = join(createTempDir(), "orders.db");
  const source = startNode([getScriptPath("source"), file], { env });
  await source.waitForLine(/^adding rows/);
  await source.kill();
  await pool.configure({ memberTimeoutMs: 400 });

  // Faster than the example's source, so that most kills hit a poller in the middle of a commit.
  const db = new DatabaseSync(file, { timeout: 5_000 });
  db.exec("PRAGMA synchronous = OFF");
  const insert = db.prepare("INSERT INTO orders (item) VALUES ('bolt')");
  let insertTimer: NodeJS.Timeout | undefined;
  onTestFinished(() => {
    clearInterval(insertTimer);
    db.close();
  });
  for (const lifetimeMs of await fc.sample(fc.noBias(fc.nat(120)), { seed: 20, numRuns: 20 })) {
    const poller = startNode([getScriptPath("poller")], { env });
    await poller.waitForLine(/^polling after/);
    insertTimer = setInterval(() => insert.run(), 1);
    await sleep(lifetimeMs);
    await poller.kill("SIGKILL");
    clearInterval(insertTimer);
  }

  const lastPoller = startNode([getScriptPath("poller")], { env });
  const ids = db
    .prepare("SELECT id FROM orders ORDER BY id")
    .all()
    .map(({ id }) => id as number);
  await expect.poll(() => readInstanceState({ pool }, "orders-poller")).toEqual({ cursor: String(ids.at(-1)) });
  expect(await lastPoller.kill("SIGTERM")).toBe(0);
  const queued = await readAllEvents(pool, { types: ["ExecutionQueued"], payloads: true });
  expect(queued.map(({ payload }) => (payload!.input as any).id)).toEqual(ids);
  const writers = new Set((await readAllEvents(pool, { types: ["StateWritten"] })).map(({ data }) => data.memberId));
  expect(writers.size).toBeGreaterThan(5);

  await pool.configure({ memberTimeoutMs: null });
  const loader = startNode([getScriptPath("loader")], { env });
  await loader.waitForLine(new RegExp(`^loaded row ${ids.at(-1)}:`));
  expect(loader.stdout).toHaveLength(ids.length);
});
