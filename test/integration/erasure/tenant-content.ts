// A workload that stores every kind of content, each with a marker of the form `<tenant>#<kind>`.
import type { Pool } from "leasehold";
import { startMember, startWorker } from "leasehold/member";
import { expect, onTestFinished } from "vitest";
import { searchFiles } from "../../support/markers.ts";
import { readAllEvents, waitForAbort } from "../../support/rig.ts";

const LIVE_KINDS = ["failure", "metadata", "progress", "running", "schedule", "state", "waiting"];
const KINDS = [...LIVE_KINDS, "error", "input", "output"].sort();

export const createMarkerPattern = (tenantId: string) => new RegExp(`${tenantId}#[a-z]+(?=")`);
const listMarkers = (tenantId: string, kinds: string[]) => kinds.map((kind) => `${tenantId}#${kind}`);

export async function startProcesses(connection: object) {
  const options = { ...connection, pool: "etl", closeGraceMs: 100 };
  const member = await startMember({
    ...options,
    slots: 4,
    async work({ tenantId, pipeline, progress, state, signal }) {
      if (pipeline === "fail") throw new Error(`${tenantId}#error`);
      if (pipeline !== "run") return `${tenantId}#output`;
      await state.set("cursor", `${tenantId}#state`);
      progress(`${tenantId}#progress`);
      await waitForAbort(signal);
      throw new Error(`${tenantId}#interrupted`);
    },
  });
  const failedTenantIds = new Set<string>();
  const worker = await startWorker({
    ...options,
    async run({ tenantId, signal }) {
      if (failedTenantIds.has(tenantId)) return waitForAbort(signal);
      failedTenantIds.add(tenantId);
      throw new Error(`${tenantId}#failure`);
    },
  });
  onTestFinished(() => Promise.all([member.close(), worker.close()]).then(() => {}));
}

export async function storeContent(pool: Pool, tenantId: string, waitingCount = 1) {
  const submit = (executionId: string, pipeline: string, kind: string, options = {}) =>
    pool.submit({ tenantId, executionId, pipeline, input: `${tenantId}#${kind}`, retries: 0, ...options });
  await pool.result(await submit("completed", "complete", "input"));
  await pool.result(await submit("failed", "fail", "input"));
  await submit("running", "run", "running", { instance: "shop" });
  await Promise.all(
    Array.from({ length: waitingCount }, (_, index) => submit(`w${index}`, "p", "waiting", { poolKey: "unserved" })),
  );
  const scheduled = { pipeline: "complete", input: `${tenantId}#schedule` };
  await pool.ensureSchedule({ tenantId, scheduleId: "s", everyMs: 86_400_000, submit: scheduled });
  await pool.ensureContainer({ tenantId, containerId: "c", metadata: `${tenantId}#metadata` });
  const types = ["ProgressReported", "ContainerFailed"] as const;
  await expect.poll(() => readAllEvents(pool, { tenantId, types: [...types] })).toHaveLength(2);
  // This listing waits for the leader's checkpoint.
  await pool.state({ tenantId, instance: "shop" });
}

/** The distinct markers in the files whose names begin with `prefix`. */
export function findMarkers(directory: string, tenantId: string, prefix = "") {
  const files = Object.entries(searchFiles(directory, createMarkerPattern(tenantId)));
  return [...new Set(files.flatMap(([name, markers]) => (name.startsWith(prefix) ? markers : [])))].sort();
}

export function expectStored(dataDir: string, tenantId: string) {
  expect(findMarkers(dataDir, tenantId, "ledger.db")).toEqual(listMarkers(tenantId, KINDS));
  expect(findMarkers(dataDir, tenantId, "projections")).toEqual(
    expect.arrayContaining(listMarkers(tenantId, LIVE_KINDS)),
  );
}

/** The markers in every kind of read. */
export async function readMarkers(pool: Pool, tenantId: string) {
  const results = await Promise.all([
    readAllEvents(pool),
    pool.executions(),
    pool.queue({ explain: true }),
    pool.schedules(),
    pool.containers(),
    pool.members(),
    pool.state({ tenantId, instance: "shop" }),
    ...["completed", "failed", "running", "w0"].map((executionId) => pool.execution({ tenantId, executionId })),
  ]);
  return [...new Set(JSON.stringify(results).match(new RegExp(createMarkerPattern(tenantId), "g")))].sort();
}

export async function expectReadable(pool: Pool, tenantId: string) {
  expect(await readMarkers(pool, tenantId)).toEqual(listMarkers(tenantId, KINDS));
}
