// `ControllerElected.rulesVersion` records which rules decide the events of that term, so each part of a history is
// verified against the rules that it was written with. To change a rule, add an entry here with a version above the
// last released one, and make its check conditional on `isRuleActive`.

/** The first version that has each rule. */
const RULE_VERSIONS = {
  /** An execution owns its instance from its first grant until its outcome. */
  instanceOwnership: 2,
  /** `heldMs` excludes time without evidence of the holder, time past the TTL, and waived leases. */
  boundedBilling: 2,
  /** A member that declares pipelines is granted only those, from the ring of its kind. */
  routing: 3,
  /** The state, and so each snapshot, has the recent durations and arrivals that start estimates use. */
  workloads: 3,
  /** The state, and so each snapshot, has the time buckets of the `activity` query. */
  activity: 4,
  /** The state keeps the durations of only the most recent tenants that have had a single lease. */
  transientWorkloads: 4,
} as const;

export type VersionedRule = keyof typeof RULE_VERSIONS;

/** The version that this release decides by. */
export const RULES_VERSION: number = Math.max(...Object.values(RULE_VERSIONS));

/** An election without `rulesVersion` has version 1. */
export function isRuleActive(rule: VersionedRule, rulesVersion = 1): boolean {
  return rulesVersion >= RULE_VERSIONS[rule];
}
