import { readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import type { ProjectionOptions, Snapshot } from "leasehold";
import { expect, test } from "vitest";
import { createSubmission } from "../../support/gated-work.ts";
import { startRig } from "../../support/rig.ts";
import { keepLedgerInFile } from "../../support/test-ledger.ts";
import { submitMany } from "./history.ts";

/** A projection that lists the ids that were submitted, and reports which of them each run folded. */
async function startIdProjection() {
  const rig = await startRig();
  const checkpoint = join(rig.dataDir, "own", "ids");
  const options = { types: ["ExecutionQueued"], initial: (): string[] => [], checkpoint } as const;
  async function runProjection(changes: Partial<ProjectionOptions<string[], "ExecutionQueued">> = {}) {
    const folded: string[] = [];
    let state: string[] | undefined;
    const evolve = (ids: string[], { data }: any) => (folded.push(data.executionId), [...ids, data.executionId]);
    for await (const update of rig.pool.project({ ...options, evolve, ...changes })) ({ state } = update);
    return { state, folded };
  }
  return { ...rig, checkpoint, options, runProjection };
}

test("a run resumes from its checkpoint, and restarts if the version or filter changes or the file is corrupt", async () => {
  const { pool, checkpoint, runProjection } = await startIdProjection();
  expect(await runProjection()).toEqual({ state: [], folded: [] });
  await pool.submit(createSubmission("a"));
  expect(await runProjection()).toEqual({ state: ["a"], folded: ["a"] });
  await pool.submit(createSubmission("b", "zeta"));
  expect(await runProjection()).toEqual({ state: ["a", "b"], folded: ["b"] });
  expect(await runProjection()).toEqual({ state: ["a", "b"], folded: [] });

  const fullReplay = { state: ["a", "b"], folded: ["a", "b"] };
  writeFileSync(checkpoint, readFileSync(checkpoint).subarray(0, -1));
  expect(await runProjection()).toEqual(fullReplay);
  expect(await runProjection({ version: 2 })).toEqual(fullReplay);
  expect(await runProjection({ version: 2, tenantId: "zeta" })).toEqual({ state: ["b"], folded: ["b"] });
});

test("a page that is partly folded, by an error or an abort, is not saved", async () => {
  const { pool, runProjection } = await startIdProjection();
  const ids = (await submitMany(pool, 1_500)).map(({ executionId }) => executionId);
  const createInterruptedFold = (eventCount: number, interrupt: () => void) => (state: string[], event: any) => {
    if (state.push(event.data.executionId) === eventCount) interrupt();
  };
  await expect(runProjection({ evolve: createInterruptedFold(1_200, () => expect.fail("a bug")) })).rejects.toThrow(
    "a bug",
  );
  const abortController = new AbortController();
  await runProjection({
    evolve: createInterruptedFold(1_300, () => abortController.abort()),
    signal: abortController.signal,
  });
  const { state, folded } = await runProjection();
  expect(state).toEqual(ids);
  expect(folded.length).toBeLessThan(1_000);
});

test("a custom store replaces the file, and an unrelated file is not overwritten", async () => {
  const { pool, dataDir, runProjection } = await startIdProjection();
  let savedSnapshot: Snapshot<string[]> | undefined;
  const checkpoint = {
    load: () => savedSnapshot,
    save: (snapshot: typeof savedSnapshot) => (savedSnapshot = structuredClone(snapshot)),
  };
  await pool.submit(createSubmission("a"));
  await runProjection({ checkpoint });
  expect(await runProjection({ checkpoint })).toEqual({ state: ["a"], folded: [] });

  const notes = join(dataDir, "notes.txt");
  writeFileSync(notes, "mine");
  await expect(runProjection({ checkpoint: notes })).rejects.toThrow(/is not a checkpoint file/);
  expect(readFileSync(notes, "utf8")).toBe("mine");
  await expect(runProjection({ after: "now" } as object)).rejects.toThrow(/after: is not a known option/);
});

test("a follower restarts when the ledger is replaced", async () => {
  keepLedgerInFile();
  const { pool, dataDir, options, stopController, startController } = await startIdProjection();
  await pool.submit(createSubmission("lost"));
  const states = [];
  const evolve = (ids: string[], { data }: any) => [...ids, data.executionId];
  for await (const { state } of pool.project({ ...options, evolve, follow: true })) {
    if (state.length === 0) continue;
    if (states.push(state) === 2) break;
    await stopController();
    rmSync(dataDir, { recursive: true });
    await startController();
    void pool.configure().then(() => pool.submit(createSubmission("new")));
  }
  expect(states).toEqual([["lost"], ["new"]]);
});
