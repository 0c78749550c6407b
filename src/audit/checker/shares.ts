// Recomputes fair share's accounts: each tenant's open leases and used time in each ring, and each ring's clock.
import type { SnapshotRows } from "./snapshot-rows.ts";
import { quoteId, fail } from "./violation.ts";

const HOUR_MS = 3_600_000;

export interface Account {
  readonly ringKey: string;
  usedMs: number;
  leaseCount: number;
  isQueued: boolean;
  /** The last time that it had queued or leased work, while it has neither. */
  activeAt: number;
}

const toKey = (ringKey: string, tenantId: string): string => `${ringKey}\n${tenantId}`;

function isExpired({ isQueued, leaseCount, activeAt }: Account, at: number): boolean {
  return !isQueued && leaseCount === 0 && activeAt + HOUR_MS <= at;
}

export class ShareChecker {
  isEnabled = false;
  readonly #accounts = new Map<string, Account>();
  readonly #clocks = new Map<string, number>();
  readonly #accountsByToken = new Map<number, Account>();
  #sweepAtSize = 0;

  restore(rows: SnapshotRows): void {
    this.isEnabled = rows.get("pool").given.scheduling === "fair-share";
    for (const { ringKey, usedMs } of rows.list("share-clocks")) this.#clocks.set(ringKey, usedMs);
    for (const { ringKey, tenantId, usedMs, idleSince = 0 } of rows.list("shares")) {
      const account = { ringKey, usedMs, leaseCount: 0, isQueued: false, activeAt: idleSince };
      this.#accounts.set(toKey(ringKey, tenantId), account);
    }
    for (const { token, batchToken = token, tenantId, ringKey } of rows.list("leases"))
      if (ringKey !== undefined) this.#addLease(this.expectRestored(ringKey, tenantId), batchToken);
  }

  expectRestored(ringKey: string, tenantId: string): Account {
    return this.#accounts.get(toKey(ringKey, tenantId)) ?? fail("snapshot", `tenant ${quoteId(tenantId)} has no share`);
  }

  reset(isEnabled: boolean): void {
    this.isEnabled = isEnabled;
    for (const map of [this.#accounts, this.#clocks, this.#accountsByToken]) map.clear();
  }

  /** A tenant that joins a ring starts no earlier than its clock, and at the clock after an idle hour. */
  activate(ringKey: string, tenantId: string, at: number): Account {
    if (this.#accounts.size > this.#sweepAtSize) this.#sweep(at);
    const key = toKey(ringKey, tenantId);
    let account = this.#accounts.get(key);
    if (account === undefined || isExpired(account, at))
      this.#accounts.set(key, (account = { ringKey, usedMs: 0, leaseCount: 0, isQueued: false, activeAt: at }));
    account.usedMs = Math.max(account.usedMs, this.#clocks.get(ringKey) ?? 0);
    return account;
  }

  /** The clock advances to the tenant's used time, which may lag it by an hour at most. */
  onGranted(account: Account, token: number): void {
    const clockMs = Math.max(this.#clocks.get(account.ringKey) ?? 0, account.usedMs);
    this.#clocks.set(account.ringKey, clockMs);
    account.usedMs = Math.max(account.usedMs, clockMs - HOUR_MS);
    this.#addLease(account, token);
  }

  /** A batch counts as one lease, under its first token, until its last has ended. */
  onLeaseEnded(token: number, isLast: boolean, weightedMs: number, at: number): Account | undefined {
    const account = this.#accountsByToken.get(token);
    if (account === undefined) return undefined;
    if (isLast && this.#accountsByToken.delete(token)) account.leaseCount -= 1;
    account.usedMs += weightedMs;
    account.activeAt = at;
    return account;
  }

  #addLease(account: Account, token: number): void {
    if (!this.#accountsByToken.has(token)) account.leaseCount += 1;
    this.#accountsByToken.set(token, account);
  }

  #sweep(at: number): void {
    for (const [key, account] of this.#accounts) if (isExpired(account, at)) this.#accounts.delete(key);
    this.#sweepAtSize = 2 * this.#accounts.size;
  }
}
