// Tracks the open leases: what each holds exclusively, and which events may use its token.
import type { EventData, LeaseEndData, LeaseFields } from "../../events/catalog.ts";
import { reallocateCollection } from "../../platform/collections/reallocate.ts";
import { BatchChecker } from "./batches.ts";
import type { Batch } from "./batches.ts";
import { createHolder } from "./processes.ts";
import type { Holder } from "./processes.ts";
import type { SnapshotRows } from "./snapshot-rows.ts";
import { quoteId, fail } from "./violation.ts";
import type { IsRuleActive, Rule } from "./violation.ts";

interface LastWrite {
  readonly sequence: number;
  readonly position: number;
  readonly names?: Set<string>;
}

const LEASES_PER_REALLOCATION = 256;
const NO_WRITE: LastWrite = { sequence: 0, position: 0 };

export interface OpenLease {
  readonly ref: LeaseFields;
  readonly holder: Holder;
  readonly instance: string | undefined;
  readonly grantedAt: number;
  /** Excludes the grace period after an outage. */
  ttlEndsAt: number;
  /** Whether it was open at an election, an import or a restore. */
  spansGap: boolean;
  readonly instanceClaim: string | undefined;
  lastWrite: LastWrite;
  lastReport: number;
  batch: Batch | undefined;
}

type GrantFields = LeaseFields & { readonly batchToken?: number | undefined };

function formatInstanceClaim(tenantId: string, instance: string): string {
  return `instance ${quoteId(instance)} of tenant ${quoteId(tenantId)}`;
}

/** Not a loop over the names, because a computed property access is several times slower. */
function findDifferentField(a: LeaseFields, b: LeaseFields): keyof LeaseFields | undefined {
  if (a.tenantId !== b.tenantId) return "tenantId";
  if (a.executionId !== b.executionId) return "executionId";
  if (a.containerId !== b.containerId) return "containerId";
  return a.memberId === b.memberId ? undefined : "memberId";
}

export class LeaseChecker {
  count = 0;
  readonly batches = new BatchChecker();
  readonly #isRuleActive: IsRuleActive;
  #open = new Map<number, OpenLease>();
  readonly #openBatches = new Map<number, Batch>();
  /** The token that holds each instance. */
  readonly #claimed = new Map<string, number>();
  /** Leases whose holders have died or left. */
  readonly #abandoned = new Set<number>();
  highestToken = 0;

  constructor(isRuleActive: IsRuleActive) {
    this.#isRuleActive = isRuleActive;
  }

  get openCount(): number {
    return this.#open.size;
  }

  /** Records a token that a process has seen, possibly in a ledger that this one replaced. */
  observeToken(token: number): void {
    this.highestToken = Math.max(this.highestToken, token);
  }

  restore(rows: SnapshotRows, holders: ReadonlyMap<string, Holder>): void {
    const { position, lastToken } = rows.get("progress");
    this.batches.restore(rows);
    const electedAt = rows.get("pool").election?.at ?? 0;
    for (const row of rows.list("leases").toSorted((a, b) => a.token - b.token)) {
      const { memberId, token, grantedAt } = row;
      const holder = holders.get(row.processKey) ?? {
        ...createHolder({ memberId, incarnation: "", role: "worker", slots: 1, busy: [] }),
        removedAt: position,
      };
      const lease = this.onGranted(row, holder, row.instance, grantedAt, (row.ttlEndsAt ?? Infinity) - grantedAt);
      lease.spansGap = row.unobservedMs > 0 || grantedAt <= electedAt;
      lease.lastWrite = { sequence: row.lastWrite, position: 0 };
      lease.lastReport = row.lastReport;
      if (lease.batch !== undefined) lease.batch.billedMs = row.batchBilledMs ?? 0;
      if (!holders.has(row.processKey)) this.#abandoned.add(token);
    }
    this.observeToken(lastToken);
  }

  listOpen(): Iterable<OpenLease> {
    return this.#open.values().filter(({ ref }) => !this.#abandoned.has(ref.token));
  }

  findOpenToken(tenantId: string): number | undefined {
    return this.#open.values().find(({ ref }) => ref.tenantId === tenantId)?.ref.token;
  }

  onGranted(ref: GrantFields, holder: Holder, instance: string | undefined, at: number, ttlMs = Infinity): OpenLease {
    const { token, memberId, tenantId, batchToken } = ref;
    const instanceClaim = instance === undefined ? undefined : formatInstanceClaim(tenantId, instance);
    if (instanceClaim !== undefined) {
      const other = this.#claimed.get(instanceClaim);
      if (other !== undefined) fail("one-lease", `${instanceClaim} has lease ${other} already`);
      this.#claimed.set(instanceClaim, token);
    }
    // A superseded process keeps its lease until it has fenced itself, while a successor has the same id.
    const other = holder.role === "member" ? holder.tokens.get(memberId) : undefined;
    const batch = batchToken === undefined ? undefined : this.#openBatch(batchToken);
    if (other !== undefined && other !== batch?.leases[0]?.ref.token)
      fail("one-lease", `member ${quoteId(memberId)} (${holder.incarnation}) has lease ${other} already`);
    if (token <= this.highestToken) fail("tokens-rise", `token ${token} comes after ${this.highestToken}`);
    this.highestToken = token;
    const lease: OpenLease = {
      ref,
      holder,
      instance,
      grantedAt: at,
      ttlEndsAt: at + ttlMs,
      spansGap: false,
      instanceClaim,
      lastWrite: NO_WRITE,
      lastReport: 0,
      batch,
    };
    if (this.count % LEASES_PER_REALLOCATION === 0) {
      this.#open = reallocateCollection(this.#open);
      holder.tokens = reallocateCollection(holder.tokens);
    }
    this.#open.set(token, lease);
    holder.tokens.set(holder.role === "member" && other === undefined ? memberId : token, token);
    if (batch?.leases.push(lease) === 2) batch.leases[0]!.ttlEndsAt = lease.ttlEndsAt;
    this.count += 1;
    return lease;
  }

  onExtended(data: EventData<"LeaseExtended">, at: number): void {
    const lease = this.expectHeld(data, "no-stale-write");
    for (const each of lease.batch?.leases ?? [lease]) each.ttlEndsAt = at + data.ttlMs;
  }

  recordGap(): void {
    for (const lease of this.#open.values()) lease.spansGap = true;
  }

  markAbandoned(holder: Holder): void {
    for (const token of holder.tokens.values()) this.#abandoned.add(token);
  }

  /** Abandoned leases must end before the next grant, or their executions would be skipped. */
  checkNoneAbandoned(): void {
    for (const token of this.#abandoned)
      fail("one-ending", `lease ${token} was never ended, though its holder is gone`);
  }

  expectOpen(ref: LeaseFields, rule: Rule): OpenLease {
    const lease = this.#open.get(ref.token);
    if (lease === undefined) return fail(rule, `lease ${ref.token} has ended, or never began`);
    const field = findDifferentField(lease.ref, ref);
    if (field !== undefined) fail(rule, `lease ${ref.token} was granted with another ${field}`);
    return lease;
  }

  /** Like `expectOpen`, for an event that only the lease's holder can cause. */
  expectHeld(ref: LeaseFields, rule: Rule): OpenLease {
    const lease = this.expectOpen(ref, rule);
    const { removedAt } = lease.holder;
    if (removedAt !== undefined)
      fail(rule, `the holder of lease ${ref.token} has been gone since position ${removedAt}`);
    return lease;
  }

  onStateWritten(data: EventData<"StateWritten">, position: number, isAnyoneReclaiming: boolean): void {
    const { token, sequence } = data;
    // A reclaiming worker restores missing state under the container's lease, whichever process holds it.
    const isRestored = sequence === 0 && data.containerId !== undefined && isAnyoneReclaiming;
    const lease = isRestored ? this.expectOpen(data, "no-stale-write") : this.expectHeld(data, "no-stale-write");
    if (lease.instance !== data.instance) {
      fail("no-stale-write", `lease ${token} is not for instance ${quoteId(data.instance)}`);
    }
    if (isRestored) return;
    const last = lease.lastWrite;
    // The changes of one write share its `sequence`, and have consecutive positions.
    const isSameWrite = sequence === last.sequence && position === last.position + 1 && !last.names?.has(data.name);
    if (sequence <= last.sequence && !isSameWrite) {
      fail("no-stale-write", `write ${sequence} of lease ${token} comes after its write ${last.sequence}`);
    }
    lease.lastWrite = { sequence, position, names: ((isSameWrite && last.names) || new Set<string>()).add(data.name) };
  }

  onProgress(data: EventData<"ProgressReported">): void {
    const lease = this.expectHeld(data, "no-stale-write");
    if (data.sequence <= lease.lastReport) {
      fail(
        "no-stale-write",
        `report ${data.sequence} of lease ${data.token} comes after its report ${lease.lastReport}`,
      );
    }
    lease.lastReport = data.sequence;
  }

  onStateSet({ tenantId, instance }: EventData<"StateSet">): void {
    const claim = formatInstanceClaim(tenantId, instance);
    const token = this.#claimed.get(claim);
    if (token !== undefined) fail("no-stale-write", `an operator writes to ${claim} while lease ${token} has it`);
  }

  onEnded(data: LeaseEndData, isByHolder: boolean, at: number): OpenLease {
    const { token, heldMs, workMs, unbilledMs = 0 } = data;
    const lease = isByHolder ? this.expectHeld(data, "one-ending") : this.expectOpen(data, "one-ending");
    const durationMs = at - lease.grantedAt;
    const [minHeldMs, maxHeldMs] = this.#getHeldRange(lease, data, isByHolder, at);
    if (heldMs < minHeldMs || heldMs > maxHeldMs || workMs > heldMs || heldMs + unbilledMs !== durationMs) {
      fail("one-ending", `lease ${token} lasted ${durationMs} ms, but bills ${heldMs} held and ${workMs} of work`);
    }
    this.batches.onEnded(lease, data);
    this.#open.delete(token);
    this.#abandoned.delete(token);
    if (lease.instanceClaim !== undefined) this.#claimed.delete(lease.instanceClaim);
    const { holder, batch } = lease;
    holder.tokens.delete(token);
    if (batch !== undefined) this.#removeFromBatch(batch, lease, heldMs);
    const successor = batch?.leases[0];
    if (successor === undefined) holder.tokens.delete(data.memberId);
    else holder.tokens.set(data.memberId, successor.ref.token);
    const mayStillRun = data.outcome === "refused" || (data.outcome === "lost" && data.reason === "erased");
    if (mayStillRun && holder.role === "member") holder.busy.add(data.memberId);
    return lease;
  }

  /** In a snapshot, the batch's first lease may have ended. */
  #openBatch(token: number): Batch {
    return this.#openBatches.getOrInsertComputed(token, () => {
      const first = this.#open.get(token);
      const batch: Batch = { token, leases: first === undefined ? [] : [first], billedMs: 0 };
      if (first !== undefined) first.batch = batch;
      return batch;
    });
  }

  #removeFromBatch(batch: Batch, lease: OpenLease, heldMs: number): void {
    batch.leases.splice(batch.leases.indexOf(lease), 1);
    batch.billedMs += heldMs;
    if (batch.leases.length === 0) this.#openBatches.delete(batch.token);
  }

  /** Heartbeats are not in the ledger, so where they decide `heldMs` only its bounds can be checked. */
  #getHeldRange(
    lease: OpenLease,
    { isWaived }: LeaseEndData,
    isByHolder: boolean,
    at: number,
  ): [min: number, max: number] {
    if (!this.#isRuleActive("boundedBilling")) return [at - lease.grantedAt, at - lease.grantedAt];
    // The leases of a batch divide its time, and the last is billed for what remains.
    const { batch } = lease;
    const maxHeldMs = isWaived ? 0 : Math.min(at, lease.ttlEndsAt) - lease.grantedAt - (batch?.billedMs ?? 0);
    const isLast = batch === undefined || batch.leases.length === 1;
    return [isByHolder && isLast && !lease.spansGap ? maxHeldMs : 0, maxHeldMs];
  }
}
