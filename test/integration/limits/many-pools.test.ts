import { expect, onTestFinished, test, vi } from "vitest";
import { Replica } from "../../../src/storage/checkpoints/replica.ts";
import { startTestPool } from "../../../src/testing/index.ts";

test("pools that are created concurrently load one per event loop iteration, so that I/O runs in between", async () => {
  const testPool = await startTestPool();
  onTestFinished(() => testPool.close());
  const load = Replica.load.bind(Replica);
  let [loadsSinceIo, maxLoadsSinceIo] = [0, 0];
  const spy = vi.spyOn(Replica, "load").mockImplementation((options) => {
    maxLoadsSinceIo = Math.max(maxLoadsSinceIo, ++loadsSinceIo);
    setImmediate(() => (loadsSinceIo = 0));
    return load(options);
  });
  onTestFinished(() => spy.mockRestore());

  const client = testPool.client();
  await Promise.all(Array.from({ length: 20 }, (_, index) => client.pool(`p${index}`).configure()));

  expect(spy).toHaveBeenCalledTimes(20);
  // The next load may be scheduled before the `setImmediate` that resets `loadsSinceIo`.
  expect(maxLoadsSinceIo).toBeLessThanOrEqual(2);
});
