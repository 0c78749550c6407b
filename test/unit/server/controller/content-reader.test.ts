import { expect, onTestFinished, test } from "vitest";
import { ERASED } from "../../../../projections/payloads.ts";
import { ContentNeeded } from "../../../../src/domain/history.ts";
import { systemClock } from "../../../../src/platform/clock.ts";
import { LEDGER_CHANGED } from "../../../../src/server/controller/reads/deposition.ts";
import { ContentReader } from "../../../../src/server/controller/requests/content-reader.ts";
import { createResources } from "../../../../src/server/controller/requests/resources.ts";
import { toRejection } from "../../../../src/server/controller/resources/faults.ts";
import { Replica } from "../../../../src/storage/checkpoints/replica.ts";
import { removePayloads } from "../../../../src/storage/ledger/chain.ts";
import { CommitBuilder } from "../../../../src/storage/ledger/commit-builder.ts";
import { SqliteLedger } from "../../../../src/storage/ledger/sqlite/sqlite-ledger.ts";

const [pool, tenantId, position] = ["etl", "acme", 2];

/** A leader whose state has a cancelled execution, with its input at `position`. The ledger has lost that input. */
async function createLeader() {
  const ledger = new SqliteLedger(":memory:");
  onTestFinished(() => ledger.close());
  async function appendEvents(...events: any[]) {
    const builder = new CommitBuilder(await ledger.readHead(pool), 1, { salt: () => "salt" } as any);
    for (const event of events) builder.add(event, "id", { subject: "controller" });
    await ledger.append(pool, builder.seal());
  }
  const ref = { tenantId, executionId: "first" };
  const submit = { ...ref, pipeline: "sync", executionClass: 1, status: "queued" };
  await appendEvents(
    { type: "PoolCreated", data: { ledgerId: "ledger", format: 2 } },
    { type: "ExecutionQueued", data: submit, payload: JSON.stringify({ input: "x".repeat(100) }) },
    { type: "ExecutionCancelled", data: ref },
  );
  const replica = await Replica.load({ ledger, pool, path: ":memory:" });
  onTestFinished(() => replica.close());
  await ledger.redact(pool, { ranges: [[1, 3]], rewritePayloads: (commit) => removePayloads(commit, () => true) });

  const reportedErrors: unknown[] = [];
  const reader = new ContentReader({
    clock: systemClock,
    ledger,
    pool,
    resources: createResources(systemClock, 2 ** 30),
    state: replica.state,
    rejectRead: (error) => (reportedErrors.push(error), toRejection(error)),
  });
  async function readInput() {
    const command: any = { requestBatch: { sender: "admin", tryReserveWait: () => true } };
    const rejection = await reader.load(command, tenantId, new ContentNeeded([[{ tenantId, position }]]));
    return rejection ?? command.payloads.get(position);
  }
  return { replica, appendEvents, readInput, reportedErrors };
}

test("a deposed leader reports no corruption for a payload that its successor has removed", async () => {
  const { replica, appendEvents, readInput, reportedErrors } = await createLeader();
  await appendEvents(
    { type: "ControllerElected", data: { controllerId: "successor", epoch: "next" } },
    { type: "TenantErasureRequested", data: { tenantId } },
    { type: "TenantErased", data: { tenantId } },
  );
  expect(await readInput()).toBe(LEDGER_CHANGED);
  await replica.catchUp();
  expect(await readInput()).toBe(ERASED);
  expect(reportedErrors).toEqual([]);
});

test("a current leader reports a payload that is missing without a record", async () => {
  const { readInput, reportedErrors } = await createLeader();
  expect(await readInput()).not.toBe(LEDGER_CHANGED);
  expect(reportedErrors).toMatchObject([{ position, message: expect.stringContaining("its payload is missing") }]);
});
