import v8 from "node:v8";
import { expect, onTestFinished, test } from "vitest";
import { LiveReplay } from "../../../src/audit/live-replay.ts";
import { Replica } from "../../../src/storage/checkpoints/replica.ts";
import { TEMPORARY_STORE } from "../../../src/storage/checkpoints/store.ts";
import { stubBuiltin } from "../../support/builtins.ts";
import { Driver } from "../../support/driver.ts";
import { RetainedPool } from "../../support/retained-pool.ts";

test("in a small heap, a replay without a memory budget saves before its end", async () => {
  // The limit with `--max-old-space-size=64`, which allows less than 1 MiB of unsaved changes.
  stubBuiltin(v8, "getHeapStatistics", { heap_size_limit: 160 * 1024 * 1024 });
  const driver = new Driver();
  for (let index = 0; index < 10; index += 1) driver.submit("acme", `e${index}`, { input: ".".repeat(100_000) });
  const { ledger } = await RetainedPool.create(driver);
  const options = { ledger, pool: "etl", until: driver.head.position };
  using replay = await LiveReplay.open(options);
  const replica = await Replica.replayTo({ ...options, path: TEMPORARY_STORE });
  onTestFinished(() => replica.close());
  for (const { store } of [replay.replica, replica]) expect(store.savedPosition).toBeGreaterThan(0);
});
