// The process settings of one spec, with their defaults.
import { MAX_BATCH_MS, MAX_BATCH_SIZE } from "../../protocol/limits.ts";
import { DEFAULT_SHUTDOWN_DEADLINE_MS } from "../member/guard.ts";
import { mergeLabels } from "../member/labels.ts";
import type { Labels } from "../member/labels.ts";
import { createInputError, validateInteger } from "../rpc/arguments.ts";

export interface Settings {
  /** Processes that are kept even when idle; 0 is allowed. Default: 1. */
  readonly min: number;
  /** The most processes alive at once, draining ones included. Default: `min`, and at least 1. */
  readonly max: number;
  /** Adds one process per this many waiting executions. Default: 10. */
  readonly scaleUpQueued: number;
  /** Adds processes once any execution has waited this long. Default: 1 s. */
  readonly scaleUpWaitMs: number;
  /** A process above `min` is drained after this long without a lease. Default: 60 s. */
  readonly idleMs: number;
  /** A process whose resident memory exceeds this is drained. Default: none. */
  readonly maxMemoryMb: number | undefined;
  /** A process is replaced after this many leases. With 1, no two leases share a process. Default: no limit. */
  readonly maxLeases: number | undefined;
  /** Override the module's `maxBatchSize` and `maxBatchMs`. A batch counts as one lease for `maxLeases`. */
  readonly maxBatchSize: number | undefined;
  readonly maxBatchMs: number | undefined;
  /** The timeout for loading the module and registering. Default: 60 s. */
  readonly startTimeoutMs: number;
  /** How long work may continue in a draining process before it is requeued. Default: until its lease ends. */
  readonly drainDeadlineMs: number | undefined;
  /** The same, for `close()`, `release()` and SIGTERM. Default: 20 s. */
  readonly shutdownDeadlineMs: number;
  /** The delay of SIGKILL after such a deadline, a lease's expiry or the supervisor's exit. Default: 5 s. */
  readonly killGraceMs: number;
  /** The restart delay after a crash before the first lease. It doubles per consecutive crash. Default: 250 ms. */
  readonly restartBackoffMs: number;
  /** The number of consecutive crashes that is a crash loop. Default: 5. */
  readonly quarantineAfter: number;
  /** How long no process is started after a crash loop. Default: 60 s. */
  readonly quarantineMs: number;
  /** Variables to add to the processes' environment. */
  readonly env: Readonly<Record<string, string | undefined>>;
  /** Labels for each process's registration. They override the module's. */
  readonly labels: Labels;
  /** Node.js flags for the processes, such as `--import`. The supervisor's own are not passed on. */
  readonly execArgv: readonly string[];
}

export type ProcessOptions = { readonly [Name in keyof Settings]?: Settings[Name] | undefined };

const MAX_PROCESSES = 10_000;

export function resolveSettings(defaults: ProcessOptions, overrides: ProcessOptions = {}): Settings {
  const resolveInteger = <Fallback extends number | undefined>(
    name: keyof Settings,
    fallback: Fallback,
    minimum: number,
    maximum?: number,
  ): number | Fallback => {
    const value = overrides[name] ?? defaults[name];
    return value === undefined ? fallback : validateInteger(name, value, minimum, maximum);
  };
  const min = resolveInteger("min", 1, 0, MAX_PROCESSES);
  const max = resolveInteger("max", Math.max(min, 1), 1, MAX_PROCESSES);
  if (min > max) throw createInputError(`min: ${min} must be at most max (${max})`);
  return {
    min,
    max,
    scaleUpQueued: resolveInteger("scaleUpQueued", 10, 1),
    scaleUpWaitMs: resolveInteger("scaleUpWaitMs", 1_000, 0),
    idleMs: resolveInteger("idleMs", 60_000, 0),
    maxMemoryMb: resolveInteger("maxMemoryMb", undefined, 1),
    maxLeases: resolveInteger("maxLeases", undefined, 1),
    maxBatchSize: resolveInteger("maxBatchSize", undefined, 1, MAX_BATCH_SIZE),
    maxBatchMs: resolveInteger("maxBatchMs", undefined, 1, MAX_BATCH_MS),
    startTimeoutMs: resolveInteger("startTimeoutMs", 60_000, 1),
    drainDeadlineMs: resolveInteger("drainDeadlineMs", undefined, 0),
    shutdownDeadlineMs: resolveInteger("shutdownDeadlineMs", DEFAULT_SHUTDOWN_DEADLINE_MS, 0),
    killGraceMs: resolveInteger("killGraceMs", 5_000, 1),
    restartBackoffMs: resolveInteger("restartBackoffMs", 250, 1),
    quarantineAfter: resolveInteger("quarantineAfter", 5, 1),
    quarantineMs: resolveInteger("quarantineMs", 60_000, 1),
    env: { ...defaults.env, ...overrides.env },
    labels: mergeLabels(defaults.labels, overrides.labels),
    execArgv: overrides.execArgv ?? defaults.execArgv ?? [],
  };
}
