import { expect, test } from "vitest";
import { runCli } from "../../support/processes.ts";
import { readAllEvents } from "../../support/rig.ts";
import { startProcesses } from "./real-processes.ts";

test("an interrupted sync finishes before the next execution of its instance starts, whatever its class", async () => {
  const { pool, dataDir, startMember } = await startProcesses({
    retries: 1,
    retryBackoffMs: 300,
    memberTimeoutMs: 2_000,
  });
  await Promise.all([startMember(), startMember()]);

  for (const interruption of ["yield", "RetryAfter", "failure", "crash"]) {
    const work = { tenantId: interruption, pipeline: "sync", instance: "shop" };
    const refs = await Promise.all([
      pool.submit({ ...work, executionId: "first", input: { interruption } }),
      pool.submit({ ...work, executionId: "second", input: {}, executionClass: 0 }),
    ]);
    await Promise.all(refs.map((ref) => pool.result(ref)));
    const writes = await readAllEvents(pool, { types: ["StateWritten"], tenantId: interruption, payloads: true });
    const cursors = ["1", "2", "3", "4", "5", undefined];
    expect(writes.map(({ data, payload }) => [data.executionId, payload?.value])).toEqual(
      ["first", "second"].flatMap((executionId) => cursors.map((cursor) => [executionId, cursor])),
    );
  }
  expect(await runCli(["audit", "verify", "--data", dataDir])).toMatchObject({ code: 0 });
});
