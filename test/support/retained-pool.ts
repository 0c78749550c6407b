// A driven pool in a real ledger, with snapshots and removals at the moments that a test chooses.
import { join } from "node:path";
import { onTestFinished } from "vitest";
import { PoolExport } from "../../src/audit/export.ts";
import type { Redacted } from "../../src/audit/export-lines.ts";
import { systemClock } from "../../src/platform/clock.ts";
import { systemRandom } from "../../src/platform/random.ts";
import { executeRemovals } from "../../src/storage/removals.ts";
import { buildSnapshotAt } from "../../src/storage/checkpoints/snapshot-writer.ts";
import type { Ledger } from "../../src/storage/ledger/ledger.ts";
import { openLedger } from "../../src/storage/open-ledger.ts";
import type { Snapshot } from "../../src/storage/snapshots/format.ts";
import { appendForgedEvents, createSmallPool } from "./audit-fixtures.ts";
import { replayEvents } from "./driver.ts";
import type { Driver } from "./driver.ts";
import { assembleCommits } from "./records.ts";
import { createTempDir } from "./temp-dir.ts";

export const RETENTION_MS = 60_000;

export class RetainedPool {
  readonly driver: Driver;
  readonly ledger: Ledger;
  readonly location: string;

  constructor(driver: Driver, ledger: Ledger, location: string) {
    [this.driver, this.ledger, this.location] = [driver, ledger, location];
  }

  /** By default `createSmallPool`, in a SQLite file. Both retention periods are `RETENTION_MS`. */
  static async create(driver = createSmallPool(), location = join(createTempDir(), "ledger.db")) {
    const ledger = await openLedger(location);
    onTestFinished(() => ledger.close());
    driver.sendRequest("configure", { retentionMs: RETENTION_MS, contentRetentionMs: RETENTION_MS });
    const pool = new RetainedPool(driver, ledger, location);
    await pool.sync();
    return pool;
  }

  get writeOptions() {
    return { ledger: this.ledger, pool: "etl", clock: systemClock, random: systemRandom };
  }

  /** Appends the driver's new commits. */
  async sync() {
    const head = await this.ledger.readHead("etl");
    const commits = assembleCommits(this.driver.history.slice(head.position), head);
    if (commits.length > 0) await this.ledger.append("etl", ...commits);
  }

  /** Appends and folds an event that no command has decided. */
  async record(type: string, data: object) {
    const { history, state, now } = this.driver;
    history.push(appendForgedEvents(history, { type, data, at: new Date(now).toISOString() }).at(-1)!);
    replayEvents(state, history);
    await this.sync();
  }

  async recordSnapshot(snapshot: Snapshot) {
    const { snapshotId, head, digest, bytes } = snapshot;
    await this.record("SnapshotTaken", { snapshotId, head, digest, bytes });
    return snapshot;
  }

  async takeSnapshot() {
    await this.sync();
    return this.recordSnapshot((await buildSnapshotAt(this.writeOptions, this.driver.head.position))!);
  }

  /** Makes the store calls of the pending removals, and with `isRecorded` appends `RemovalCompleted`. */
  async completeRemovals(isRecorded = true) {
    await this.sync();
    const removals = this.driver.state.retention.listPendingRemovals();
    await executeRemovals(this.writeOptions, removals);
    if (isRecorded) await this.record("RemovalCompleted", { throughPosition: removals.at(-1)!.position });
  }

  /** Trims everything up to now. */
  async trim() {
    const snapshot = await this.takeSnapshot();
    this.driver.advanceTime(RETENTION_MS);
    await this.record("HistoryTrimmed", { snapshotId: snapshot.snapshotId, start: snapshot.head });
    await this.completeRemovals();
    return snapshot;
  }

  /** Removes the content of everything that has finished. */
  async expire() {
    const snapshot = await this.takeSnapshot();
    this.driver.advanceTime(RETENTION_MS);
    await this.record("ContentExpired", { snapshotId: snapshot.snapshotId, throughPosition: snapshot.head.position });
    await this.completeRemovals();
    return snapshot;
  }

  async erase(tenantId: string) {
    this.driver.sendRequest("eraseTenant", { tenantId });
    for (const ms of [0, this.driver.state.settings.pool.heartbeatMs]) this.driver.advanceTime(ms);
    await this.completeRemovals();
  }

  async exportLines(redacted?: Redacted) {
    await this.sync();
    const poolExport = await PoolExport.open(this.ledger, "etl", redacted);
    return (await Array.fromAsync(poolExport.generateLines())).flat();
  }
}

/** A pool with a trim, then an expiry, then an erasure of `zeta`, and work of `acme` and `beta` throughout. */
export async function createPoolWithRemovals() {
  const pool = await RetainedPool.create();
  const { driver } = pool;
  driver.submit("acme", "waiting", { input: "acme-waiting", delayMs: 86_400_000 });
  const trimmed = await pool.trim();
  driver.submit("beta", "done", { input: "beta-done" });
  driver.sendRequest("cancel", { tenantId: "beta", executionId: "done" });
  driver.submit("beta", "waiting", { input: "beta-waiting", delayMs: 86_400_000 });
  const expired = await pool.expire();
  driver.submit("zeta", "late", { input: "zeta-late" });
  await pool.erase("zeta");
  // Otherwise a controller that serves the pool would remove more.
  driver.sendRequest("configure", { retentionMs: null, contentRetentionMs: null });
  driver.submit("acme", "last", { input: "acme-last" });
  await pool.takeSnapshot();
  return { pool, trimmed, expired };
}
