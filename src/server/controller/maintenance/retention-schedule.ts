// Decides when background retention next runs for one pool. Times are pool times.
import type { PoolState } from "../../../../projections/pool-state.ts";
import { getAppliedPosition, RETENTION_SETTINGS } from "./retention-policy.ts";
import type { RetentionSetting } from "./retention-policy.ts";

/** The interval between passes is this fraction of the period, within the bounds below. */
const PASSES_PER_PERIOD = 8;
const MIN_INTERVAL_MS = 500;
const MAX_INTERVAL_MS = 3_600_000;
/** The delay after a pass, as a multiple of its duration. */
const COOLDOWN_RATIO = 4;
/**
 * A longer cooldown only equals the duration. Part of a pass's duration grows with the interval before it, so under
 * load an unbounded multiple could lengthen every interval.
 */
const MAX_MULTIPLIED_COOLDOWN_MS = 10_000;

interface NextPass {
  /** The setting's value. A change makes a pass due. */
  readonly periodMs: number;
  readonly dueAt: number;
}

export class RetentionSchedule {
  readonly #state: PoolState;
  readonly #nextPasses = new Map<RetentionSetting, NextPass>();
  #copyCheckAt = 0;

  constructor(state: PoolState) {
    this.#state = state;
  }

  /** Takes constant time. Events of maintenance itself make no pass due, or an idle pool would never stop. */
  findDueSetting(now: number): RetentionSetting | undefined {
    const { settings, retention, progress } = this.#state;
    let [dueSetting, oldestDueAt]: [RetentionSetting | undefined, number] = [undefined, Infinity];
    for (const setting of RETENTION_SETTINGS) {
      const periodMs = settings.pool[setting];
      if (periodMs === null) continue;
      const next = this.#nextPasses.get(setting);
      const dueAt = next?.periodMs === periodMs ? next.dueAt : 0;
      const hasActivity = retention.getActivityPosition(progress.position) > getAppliedPosition(this.#state, setting);
      if (hasActivity && dueAt <= now && dueAt < oldestDueAt) [dueSetting, oldestDueAt] = [setting, dueAt];
    }
    return dueSetting;
  }

  /** Whether to look for expired copies of the ledger. They age while the pool is idle, so no pass would find them. */
  isCopyCheckDue(now: number): boolean {
    return (
      now >= this.#copyCheckAt && RETENTION_SETTINGS.some((setting) => this.#state.settings.pool[setting] !== null)
    );
  }

  recordCopyCheck(now: number): void {
    this.#copyCheckAt = now + MAX_INTERVAL_MS;
  }

  /** Nothing is older than `periodMs` until `expiresAt`. */
  deferPass(setting: RetentionSetting, periodMs: number, expiresAt: number): void {
    this.#nextPasses.set(setting, { periodMs, dueAt: expiresAt });
  }

  recordPass(setting: RetentionSetting, periodMs: number, durationMs: number, now: number): void {
    const intervalMs = Math.min(MAX_INTERVAL_MS, Math.max(MIN_INTERVAL_MS, periodMs / PASSES_PER_PERIOD));
    const cooldownMs = Math.max(durationMs, Math.min(COOLDOWN_RATIO * durationMs, MAX_MULTIPLIED_COOLDOWN_MS));
    this.#nextPasses.set(setting, { periodMs, dueAt: now + Math.max(intervalMs, cooldownMs) });
  }
}
