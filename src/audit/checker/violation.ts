import type { VersionedRule } from "../../events/rules-version.ts";

/** The names of the checks, as reports and the manual show them. */
export type Rule =
  | "chain"
  | "head"
  | "restored"
  | "trimmed"
  | "snapshot"
  | "retention"
  | "erasure"
  | "time"
  | "one-lease"
  | "tokens-rise"
  | "no-stale-write"
  | "logs"
  | "one-outcome"
  | "one-ending"
  | "one-tick"
  | "routing"
  | "fan-in"
  | "fair-turns";

/** The first event at which a history violates a guarantee. */
export class ViolationError extends Error {
  override readonly name = "ViolationError";
  readonly rule: Rule;
  readonly position: number;
  readonly problem: string;

  constructor(rule: Rule, position: number, problem: string) {
    super(`the history fails the ${rule} check at position ${position}: ${problem}`);
    this.rule = rule;
    this.position = position;
    this.problem = problem;
  }
}

/** `Checker.check` adds the position of the event that is being checked. */
export function fail(rule: Rule, problem: string): never {
  throw new ViolationError(rule, 0, problem);
}

/** Whether a rule applies to the event that is being checked. */
export type IsRuleActive = (rule: VersionedRule) => boolean;

/** Quotes a user-supplied id for a violation message. */
export function quoteId(id: string): string {
  return JSON.stringify(id);
}
