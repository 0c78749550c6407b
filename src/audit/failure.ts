// A failed check as a value, which a report contains and a thread can return.
import { BrokenChainError } from "../storage/ledger/ledger.ts";
import { CorruptSnapshotError, getSnapshotPosition } from "../storage/snapshots/format.ts";
import { ViolationError } from "./checker/violation.ts";
import type { Rule } from "./checker/violation.ts";

export interface VerifyFailure {
  readonly ok: false;
  readonly position: number;
  readonly rule: Rule;
  readonly problem: string;
}

/** Rethrows an error that is not a failed check. */
export function toFailure(error: unknown): VerifyFailure {
  if (error instanceof CorruptSnapshotError)
    return { ok: false, position: getSnapshotPosition(error.snapshotId), rule: "snapshot", problem: error.message };
  if (!(error instanceof ViolationError || error instanceof BrokenChainError)) throw error;
  const rule = error instanceof ViolationError ? error.rule : "chain";
  return { ok: false, position: error.position, rule, problem: error.problem };
}
