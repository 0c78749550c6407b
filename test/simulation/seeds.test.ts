import { expect, test } from "vitest";
import { eventTypes } from "../../src/events/catalog.ts";
import { BATCH_COVERAGE } from "./batches.ts";
import { FAULTS } from "./faults.ts";
import { HOSTILE_LOADS } from "./hostile-tenant.ts";
import { simulate } from "./simulate.ts";
import { HOSTILE_PIPELINES } from "./tenant-code.ts";
import { APPEND_FAULTS } from "./environment/store.ts";

test("200 seeds violate no guarantee, and together cover every fault and every event type", async () => {
  const covered = new Set<string>();
  const problems = [];
  for (let seed = 1; seed <= 200; seed += 1) {
    const { problem, counters } = await simulate(seed);
    if (problem !== undefined) problems.push(`npm run sim -- --replay ${seed}: ${problem}`);
    for (const name of counters.keys()) covered.add(name);
  }
  expect(problems).toEqual([]);

  const expected = [
    ...Object.keys(FAULTS).map((kind) => `fault: ${kind}`),
    ...APPEND_FAULTS.map((kind) => `fault: an append ${kind}`),
    ...["drop", "delay", "duplicate"].map((kind) => `fault: ${kind} a message`),
    ...eventTypes
      // `ChildResultsReleased` needs a run of an hour.
      .filter((type) => !["LedgerImported", "FormatUpgraded", "ChildResultsReleased"].includes(type))
      .map((type) => `event: ${type}`),
    ...["fenced", "declared_dead", "resumed", "reclaimed"].map((type) => `status: ${type}`),
    ...[...Object.keys(HOSTILE_LOADS), ...HOSTILE_PIPELINES].map((name) => `hostile: ${name}`),
    "check: an execution kept its instance between attempts",
    ...BATCH_COVERAGE,
    "check: a lease from a backup was not billed for the backup's age",
    "check: a subscriber resumed after a restore",
    "check: a subscriber resumed after a trim",
    "check: an erased tenant had no payload in the store",
    "check: a followed log matched the ledger",
    "check: a snapshot was recomputed",
    "check: a pool was deleted",
    "check: a parent read the results of all of its children",
    "check: a child was cancelled with its parent",
    "hostile: rejected with queue_full",
    "check: a tenant reached its memory limit",
    "check: a grant matched the reported order",
    "check: a query result matched a replay",
  ];
  expect(expected.filter((name) => !covered.has(name))).toEqual([]);
}, 900_000);

test("a seed is deterministic, with or without tracing, and regardless of earlier runs", async () => {
  const simulateWithTrace = async (seed: number) => {
    const lines: string[] = [];
    return { report: await simulate(seed, (line) => lines.push(line)), lines };
  };
  const seeds = [1, 2, 3, 4, 5, 6];
  const firstRuns = new Map();
  for (const seed of seeds) firstRuns.set(seed, await simulateWithTrace(seed));
  for (const seed of seeds.toReversed()) {
    expect(await simulateWithTrace(seed)).toEqual(firstRuns.get(seed));
    expect(await simulate(seed)).toEqual(firstRuns.get(seed).report);
  }
  expect(new Set([...firstRuns.values()].map(({ report }) => report.digest)).size).toBe(seeds.length);
});
