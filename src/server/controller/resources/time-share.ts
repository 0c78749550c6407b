// Limits the share of a controller's thread that one tenant gets while others need it. Fair queueing alone would keep
// the thread busy with a heavy tenant whenever no other request is queued, so every other request would wait for one of
// its requests or commits. A tenant is not limited while no light tenant is active.

/** The fraction of elapsed time that an account earns as credit. */
const TIME_SHARE = 0.2;
/** The maximum credit of an account, and the maximum debt that it carries into its next charge. */
const BURST_MS = 20;
/** An exhausted account resumes at this credit, so that its requests still share commits. */
const RESUME_CREDIT_MS = 2;
/** How long a light tenant's request, or a change of tenant on one account, has an effect. */
const ACTIVITY_MS = 2_000;

interface Account {
  creditMs: number;
  updatedAt: number;
  isExhausted: boolean;
  /** The tenant of the last charge. Undefined for an operator's own request, which is never limited. */
  tenantId: string | undefined;
  /** Until this time the account serves several tenants, and is not limited because that would delay them all. */
  sharedUntil: number;
}

interface Activity {
  readonly tenantId: string | undefined;
  at: number;
}

/** The account of a tenant's own subjects and due work, in all pools. Any other sender has one of its own. */
export function getTenantAccount(tenantId: string): string {
  return `tenant ${tenantId}`;
}

/** Times are monotonic. */
export class TimeShare {
  /** An account that is in neither map has its full credit. */
  #accounts = new Map<string, Account>();
  #olderAccounts = new Map<string, Account>();
  #rotateAt = 0;
  /** The last two tenants that were charged while they had at least half of their credit. */
  #lastLight: Activity = { tenantId: undefined, at: -Infinity };
  #previousLight = this.#lastLight;

  charge(key: string, tenantId: string | undefined, costMs: number, now: number): void {
    if (now >= this.#rotateAt) {
      [this.#olderAccounts, this.#accounts, this.#rotateAt] = [this.#accounts, new Map(), now + ACTIVITY_MS];
    }
    let account = this.#accounts.get(key);
    if (account === undefined) {
      const newAccount = { creditMs: BURST_MS, updatedAt: now, isExhausted: false, tenantId, sharedUntil: 0 };
      this.#accounts.set(key, (account = this.#olderAccounts.get(key) ?? newAccount));
    }
    if (account.tenantId !== tenantId) [account.tenantId, account.sharedUntil] = [tenantId, now + ACTIVITY_MS];
    const creditMs = Math.max(-BURST_MS, Math.min(BURST_MS, getCreditMs(account, now - costMs)));
    account.isExhausted = creditMs < costMs || (account.isExhausted && creditMs < RESUME_CREDIT_MS);
    [account.creditMs, account.updatedAt] = [creditMs - (1 - TIME_SHARE) * costMs, now];
    if (tenantId === undefined || creditMs < BURST_MS / 2) return;
    if (this.#lastLight.tenantId === tenantId) this.#lastLight.at = now;
    else [this.#previousLight, this.#lastLight] = [this.#lastLight, { tenantId, at: now }];
  }

  /** Returns the time until the account may be served again. */
  getDelayMs(key: string, now: number): number {
    const account = this.#accounts.get(key) ?? this.#olderAccounts.get(key);
    if (!account?.isExhausted || account.tenantId === undefined || now < account.sharedUntil) return 0;
    const other = this.#lastLight.tenantId === account.tenantId ? this.#previousLight : this.#lastLight;
    if (now >= other.at + ACTIVITY_MS) return 0;
    return Math.max(0, (RESUME_CREDIT_MS - getCreditMs(account, now)) / TIME_SHARE);
  }
}

function getCreditMs({ creditMs, updatedAt }: Account, now: number): number {
  return creditMs + TIME_SHARE * Math.max(0, now - updatedAt);
}
