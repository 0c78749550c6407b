import * as fc from "fast-check";
import { expect, test } from "vitest";
import { foldEvent } from "../../../../projections/fold.ts";
import { PoolState } from "../../../../projections/pool-state.ts";
import { Checker } from "../../../../src/audit/checker/checker.ts";
import { FinishedExecutions } from "../../../../src/audit/checker/finished-executions.ts";
import { SnapshotRows } from "../../../../src/audit/checker/snapshot-rows.ts";
import { listSnapshotContent } from "../../../../src/storage/checkpoints/snapshot-writer.ts";
import { CheckpointStore } from "../../../../src/storage/checkpoints/store.ts";
import type { LedgerEvent } from "../../../../src/storage/ledger/chain.ts";
import { arbitraryMixedHistory } from "../../../support/mixed-histories.ts";
import { decodeRecords } from "../../../support/records.ts";

const RUNS = Number(process.env.LEASEHOLD_TEST_RUNS ?? 25);

function restoreChecker(events: readonly LedgerEvent[]) {
  const store = new CheckpointStore(":memory:");
  const state = new PoolState(store);
  for (const event of events) foldEvent(state, event, event);
  store.save(state, events.at(-1)!);
  const rows = new SnapshotRows();
  for (const row of listSnapshotContent(store).rows) if (row) rows.add(JSON.parse(JSON.stringify(row)));
  store.close();
  const checker = new Checker(new Map());
  checker.restore(rows);
  return checker;
}

/** The rule and position of the first violation. */
function findViolation(checker: Checker, events: readonly LedgerEvent[]) {
  try {
    for (const event of events) checker.check(event);
    return undefined;
  } catch (error: any) {
    return [error.rule, error.position];
  }
}

test("a checker that starts from a snapshot accepts the rest, and detects an omitted event as a whole check does", async () => {
  let violationCount = 0;
  const property = fc.property(
    arbitraryMixedHistory(100),
    fc.array(fc.nat(), { minLength: 4, maxLength: 4 }),
    (runHistory, choices) => {
      const events = decodeRecords(runHistory().history);
      const commitEnds = events.filter(({ hash }, index) => hash !== events[index + 1]?.hash);
      for (const choice of choices) {
        const { position } = commitEnds[choice % commitEnds.length]!;
        const [before, after] = [events.slice(0, position), events.slice(position)];
        expect(findViolation(restoreChecker(before), after)).toBeUndefined();
        // A snapshot has no finished executions, and does not say when a rate limit was set, or whether a lease was
        // granted before an election in the same millisecond.
        if (after[choice % 5]?.type === "ControllerElected") continue;
        const forged = after.toSpliced(choice % 5, 1).filter(({ type }) => type !== "LateErrorReported");
        const expected = findViolation(new Checker(new Map()), [...before, ...forged]);
        const actual = findViolation(restoreChecker(before), forged);
        const types = [expected, actual].map((violation) => events[violation?.[1] - 1]?.type);
        if (types.includes("ExecutionRetried") || types.includes("TenantThrottled")) continue;
        expect(actual).toEqual(expected);
        if (expected !== undefined) violationCount += 1;
      }
    },
  );
  await fc.assert(property, { seed: 7, numRuns: RUNS, endOnFailure: true });
  expect(violationCount).toBeGreaterThan(RUNS / 2);
});

test("the index of finished executions returns the last version of each, and nothing for other ids", () => {
  const finished = new FinishedExecutions(new Map());
  const createExecution = (index: number, run: number) => ({
    tenantId: `t${index % 7}`,
    executionId: String(index),
    instance: index % 2 ? "i" : undefined,
    poolKey: undefined,
    submittedAt: index,
    executionClass: 1,
    status: "failed" as const,
    attempts: 2,
    run,
    changedAt: index + 1,
  });
  for (let index = 0; index < 20_000; index += 1) finished.set(createExecution(index, 1));
  for (let index = 0; index < 20_000; index += 3) finished.set(createExecution(index, 2));
  for (let index = 0; index < 20_000; index += 11) {
    const expected = createExecution(index, index % 3 === 0 ? 2 : 1);
    expect(finished.get(expected.tenantId, expected.executionId)).toEqual(expected);
    expect(finished.get(`t${(index + 1) % 7}`, expected.executionId)).toBeUndefined();
  }
});
