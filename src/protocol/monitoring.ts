// The results of the operators' summary queries: `tenantSummaries`, `instances`, `activity` and `storage`.
import { z } from "zod";
import { erasure, maintenanceProgress, page, removedPositions, tenantLimits, tenantSettings } from "./results.ts";

const string = z.string();
const integer = z.int();
const time = z.iso.datetime();

/** `id` is ascending. The others are descending, and then by id. An id that equals `search` is always first. */
export const tenantOrder = z.enum(["id", "backlog", "memberTime"]);

const tenantSummary = tenantSettings.extend({
  /** The settings that do not come from `tenantDefaults`. */
  overrides: z.array(tenantLimits.keyof()),
  /** What excludes it from its rings now. */
  blockedBy: z
    .enum(["tenant_erasing", "tenant_paused", "crash_backoff", "memory_limit", "rate_limited", "max_concurrent"])
    .nullable(),
  /** Its scheduled, held, queued and waiting executions, which `maxQueued` limits. */
  backlog: integer,
  /** What `maxQueuedBytes` limits. */
  backlogBytes: integer,
  queued: integer,
  /** Its open leases of executions, which `maxConcurrent` limits. A batch is one. */
  leased: integer,
  /** The `heldMs` of its leases that ended since `memberTime.sinceUtc`, plus the time so far of its open ones. */
  memberMs: integer,
});

export const tenantSummaryPage = page(tenantSummary).extend({
  /** The number of tenants on all pages, and the number without `search`. */
  matchCount: integer,
  tenantCount: integer,
  /** `totalMs` is the sum of every tenant's `memberMs`. With thousands of tenants, `asOfUtc` can be seconds ago. */
  memberTime: z.object({ sinceUtc: time, asOfUtc: time, totalMs: integer }),
});

export const instance = z.object({
  tenantId: string,
  instance: string,
  isPaused: z.boolean(),
  /** The started execution that has the instance until its outcome. Meanwhile `setState` is rejected. */
  ownerExecutionId: string.nullable(),
});

export const activityRange = z.enum(["hour", "day"]);

const activityBucket = z.object({
  startUtc: time,
  /** The part of the bucket that the counts cover. It is less than `bucketMs` in the current one, and next to a gap. */
  coveredMs: integer,
  /** New executions, and explicit retries. */
  submitted: integer,
  /** Grants. */
  started: integer,
  completed: integer,
  failed: integer,
  cancelled: integer,
  /** Attempts that failed, expired or were lost, and after which the execution had no outcome yet. */
  retried: integer,
  /** The sum and the maximum of the time that the `started` attempts were queued. */
  waitedMs: integer,
  maxWaitedMs: integer,
});

export const activity = z.object({
  sinceUtc: time,
  untilUtc: time,
  bucketMs: integer,
  /** Oldest first. A bucket is omitted if nothing is known of it: before the pool's creation, or lost in a restore. */
  buckets: z.array(activityBucket),
});

/** `freeBytes` is the available space of the file system, or null if that is not known. */
const diskUse = z.object({ bytes: integer, freeBytes: integer.nullable() });

export const storage = z.object({
  /** The whole store, which all pools share. Null if the store does not report its size. */
  ledger: diskUse.nullable(),
  /** This pool's checkpoint on its leader. Null if it is in memory. */
  projections: diskUse.nullable(),
  /** The newest snapshot. `bytes` is its uncompressed size. */
  snapshot: z.object({ position: integer, bytes: integer }).nullable(),
  retentionMs: integer.nullable(),
  contentRetentionMs: integer.nullable(),
  position: integer,
  ...removedPositions,
  /** The times of the first event after `trimmedThrough`, and of the first after `contentExpiredThrough`. */
  historySinceUtc: time,
  contentSinceUtc: time,
  /** The removals that are recorded, and that the stores have not completed. */
  pendingRemovalCount: integer,
  /** What the leader's maintenance is doing, and why its last attempt failed, if it did. */
  progress: maintenanceProgress.nullable(),
  problem: string.nullable(),
  /** Up to 20 tenants' latest erasures: those in progress, those with a manual step, and then the newest. */
  erasures: z.array(erasure),
  erasureCount: integer,
});

export type TenantOrder = z.infer<typeof tenantOrder>;
export type TenantSummary = z.infer<typeof tenantSummary>;
export type TenantSummaryPage = z.infer<typeof tenantSummaryPage>;
export type InstanceInfo = z.infer<typeof instance>;
export type ActivityBucket = z.infer<typeof activityBucket>;
export type ActivityInfo = z.infer<typeof activity>;
export type DiskUse = z.infer<typeof diskUse>;
export type StorageInfo = z.infer<typeof storage>;
