// Recomputes from the events alone whose turn it is, and checks each grant against that. There is one ring for each kind
// of member that accepts work, and a tenant is in it while it has work that the kind takes and is not blocked.
import type { EventData, LeaseEndData } from "../../events/catalog.ts";
import { ANY_PIPELINE_KIND } from "../../events/member-kind.ts";
import type { MemberKind } from "../../events/member-kind.ts";
import type { Batch } from "./batches.ts";
import { DeficitChecker } from "./deficits.ts";
import type { OpenLease } from "./leases.ts";
import type { Holder } from "./processes.ts";
import { createPipelineQueue, createRing, createRingEntry, getRingKey, isTurnBefore, takesPipeline } from "./rings.ts";
import type { PipelineQueue, QueuedEntry, Ring, RingEntry, TenantQueue } from "./rings.ts";
import { ShareChecker } from "./shares.ts";
import type { SnapshotRows } from "./snapshot-rows.ts";
import type { TenantLimitChecker } from "./tenant-limits.ts";
import { quoteId, fail } from "./violation.ts";
import type { IsRuleActive } from "./violation.ts";

interface TenantState {
  readonly queues: Map<string | undefined, TenantQueue>;
  running: number;
  isBlocked: boolean;
}

function describeTurn({ tenantQueue, account, since }: RingEntry): string {
  const share = account && `has ${account.leaseCount} leases at a used time of ${account.usedMs} ms`;
  return `tenant ${quoteId(tenantQueue.tenantId)}, which ${share ?? `has waited since position ${since}`}`;
}

export class RotationChecker {
  /** The time of the current event. */
  at = 0;
  readonly #ringsByPoolKey = new Map<string | undefined, Ring[]>();
  /** Only the processes that accept work. */
  readonly #ringsByHolder = new Map<Holder, Ring>();
  /** Only tenants with queued or running executions. */
  readonly #tenants = new Map<string, TenantState>();
  readonly #shares = new ShareChecker();
  readonly #deficits = new DeficitChecker();
  readonly #limits: TenantLimitChecker;
  readonly #isRuleActive: IsRuleActive;

  constructor(limits: TenantLimitChecker, isRuleActive: IsRuleActive) {
    this.#limits = limits;
    this.#isRuleActive = isRuleActive;
  }

  /** Call after the processes and the queued executions have been added. */
  restore(rows: SnapshotRows): void {
    const { position } = rows.get("progress");
    for (const { tenantId, status } of rows.list("executions"))
      if (status === "leased") (this.#tenants.get(tenantId) ?? this.#addTenant(tenantId)).running += 1;
    for (const [batchToken, leases] of Map.groupBy(rows.list("leases"), (lease) => lease.batchToken))
      if (batchToken !== undefined) this.#tenants.get(leases[0]!.tenantId)!.running -= leases.length - 1;
    this.updateBlocked(position);
    this.#shares.restore(rows);
    this.#deficits.restore(rows);
    for (const { tenantId, poolKey, turns, ...lastTurn } of rows.list("queue")) {
      const tenant = this.#tenants.get(tenantId);
      const tenantQueue = tenant?.queues.get(poolKey || undefined);
      if (tenantQueue === undefined || tenant!.isBlocked !== (lastTurn.turn === null))
        fail("snapshot", `the turn of tenant ${quoteId(tenantId)} does not match its executions and limits`);
      Object.assign(tenantQueue, { since: lastTurn.turn ?? 0, grants: lastTurn.grantsThisTurn });
      for (const entry of tenantQueue.entries) {
        const { turn, grantsThisTurn } = turns?.[entry.ring.kind.id] ?? lastTurn;
        if (this.#shares.isEnabled)
          (entry.account = this.#shares.expectRestored(entry.ring.key, tenantId)).isQueued = true;
        this.#reposition(tenant!, entry, turn ?? 0, grantsThisTurn);
      }
    }
  }

  setAcceptsWork(holder: Holder, acceptsWork: boolean): void {
    const ring = this.#ringsByHolder.get(holder);
    if (acceptsWork === (ring !== undefined)) return;
    if (ring !== undefined) {
      this.#ringsByHolder.delete(holder);
      if (--ring.processCount === 0) this.#removeRing(ring);
      return;
    }
    const kind = this.#getKind(holder);
    const existing = this.#ringsByPoolKey.get(holder.poolKey)?.find((each) => each.kind.id === kind.id);
    const joined = existing ?? this.#addRing(holder.poolKey, kind);
    joined.processCount += 1;
    this.#ringsByHolder.set(holder, joined);
  }

  /** Call after the rules version has been updated. */
  onElected(): void {
    const moved = [...this.#ringsByHolder].filter(([holder, { kind }]) => kind.id !== this.#getKind(holder).id);
    for (const acceptsWork of [false, true]) for (const [holder] of moved) this.setAcceptsWork(holder, acceptsWork);
  }

  /** Call after the limits have been updated. */
  onConfigured(data: EventData<"PoolConfigured">, leases: Iterable<OpenLease>, position: number): void {
    const { scheduling } = data.settings;
    if (scheduling !== undefined && (scheduling === "fair-share") !== this.#shares.isEnabled) this.#switchMode(leases);
    for (const tenantId of data.tenantDefaults ? this.#tenants.keys() : data.tenants.map((each) => each.tenantId)) {
      this.#updateBlocked(tenantId, position);
      const tenant = this.#tenants.get(tenantId);
      for (const { entries } of tenant?.queues.values() ?? [])
        for (const entry of entries) this.#reposition(tenant!, entry);
    }
  }

  /** Call after the limits of `tenantIds` change. The default is all tenants. */
  updateBlocked(position: number, tenantIds: Iterable<string> = this.#tenants.keys()): void {
    for (const tenantId of tenantIds) this.#updateBlocked(tenantId, position);
  }

  add(queued: QueuedEntry, position: number): void {
    const { tenantId, poolKey, pipeline } = queued;
    const tenant = this.#tenants.get(tenantId) ?? this.#addTenant(tenantId);
    let tenantQueue = tenant.queues.get(poolKey);
    if (tenantQueue === undefined) {
      tenantQueue = { tenantId, pipelines: new Map(), entries: [], since: position, grants: 0 };
      tenant.queues.set(poolKey, tenantQueue);
    }
    const existing = tenantQueue.pipelines.get(pipeline);
    if (existing !== undefined) {
      existing.queue.add(queued);
      if (existing.queue.first === queued) for (const link of existing.links) link.entry.links.update(link);
      return;
    }
    const pipelineQueue = createPipelineQueue(queued);
    tenantQueue.pipelines.set(pipeline, pipelineQueue);
    for (const ring of this.#ringsByPoolKey.get(poolKey) ?? [])
      if (takesPipeline(ring, pipeline)) this.#link(tenant, tenantQueue, pipelineQueue, ring, position, 0);
  }

  remove(queued: QueuedEntry): void {
    const tenant = this.#tenants.get(queued.tenantId)!;
    const tenantQueue = tenant.queues.get(queued.poolKey)!;
    const { queue, links } = tenantQueue.pipelines.get(queued.pipeline)!;
    queue.delete(queued);
    if (queue.first !== undefined) {
      for (const link of links) link.entry.links.update(link);
      return;
    }
    for (const link of links) {
      link.entry.links.delete(link);
      if (link.entry.links.first === undefined) this.#removeEntry(link.entry);
    }
    tenantQueue.pipelines.delete(queued.pipeline);
    if (tenantQueue.pipelines.size === 0) tenant.queues.delete(queued.poolKey);
    if (tenant.running === 0 && tenant.queues.size === 0) this.#tenants.delete(queued.tenantId);
  }

  onGranted(
    queued: QueuedEntry,
    holder: Holder,
    { token, batchToken }: EventData<"LeaseGranted">,
    position: number,
  ): void {
    const { tenantId, executionId, poolKey, pipeline } = queued;
    const ring = this.#ringsByHolder.get(holder) ?? fail("one-lease", `${quoteId(holder.memberId)} accepts no work`);
    if (!takesPipeline(ring, pipeline))
      fail("routing", `${quoteId(holder.memberId)} does not declare the pipeline ${quoteId(pipeline)}`);
    const tenant = this.#tenants.get(tenantId)!;
    const tenantQueue = tenant.queues.get(poolKey)!;
    const entry = tenantQueue.entries.find((each) => each.ring === ring)!;
    // The further grants of a batch use the turn and the member of its first.
    const isTurn = batchToken === undefined;
    this.#limits.onGranted(tenantId, tenant.running - (isTurn ? 0 : 1), this.at);
    const front = ring.entries.first!;
    if (isTurn && isTurnBefore(front, entry))
      fail("fair-turns", `${describeTurn(front)}, is skipped for ${quoteId(tenantId)}`);
    const next = entry.links.first!.queue.first!;
    if (next !== queued) {
      const skipped = `execution ${quoteId(next.executionId)} of tenant ${quoteId(tenantId)}`;
      fail("fair-turns", `${skipped} is skipped for ${quoteId(executionId)}`);
    }

    if (!isTurn) return this.remove(queued);
    if (!this.#shares.isEnabled) this.#advanceRound(entry, position);
    tenant.running += 1;
    if (entry.account !== undefined) this.#shares.onGranted(entry.account, token);
    this.remove(queued);
    const isInRing = entry.links.first !== undefined;
    const isTurnOver = !isInRing || entry.grants + 1 >= this.#limits.getWeight(tenantId);
    tenantQueue.since = isTurnOver ? position : entry.since;
    tenantQueue.grants = isTurnOver ? 0 : entry.grants + 1;
    if (isInRing) this.#reposition(tenant, entry, tenantQueue.since, tenantQueue.grants);
    this.#updateBlocked(tenantId, position);
  }

  /** For the release of a batch's further execution. It costs nothing unless another tenant is waiting. */
  chargeBatchedGrant(holder: Holder, tenantId: string, position: number): void {
    if (this.#shares.isEnabled) return;
    const ringKey = getRingKey(holder.poolKey, this.#getKind(holder));
    const ring = this.#ringsByPoolKey.get(holder.poolKey)?.find(({ key }) => key === ringKey);
    const tenant = this.#tenants.get(tenantId);
    const entry = ring && this.#findEntry(ring, tenantId);
    const turn = tenant?.isBlocked ? undefined : entry;
    if (ring?.entries.size === (turn === undefined ? 0 : 1)) return;
    this.#deficits.chargeGrant(ringKey, tenantId, turn, this.#limits.getWeight(tenantId), position);
    if (entry !== undefined) this.#reposition(tenant!, entry);
  }

  /** `batch` no longer has the lease. */
  onLeaseEnded({ tenantId, token, heldMs }: LeaseEndData, batch: Batch | undefined, position: number): void {
    const tenant = this.#tenants.get(tenantId)!;
    const isLast = !batch?.leases.length;
    if (isLast) tenant.running -= 1;
    if (this.#shares.isEnabled) {
      const account = this.#shares.onLeaseEnded(
        batch?.token ?? token,
        isLast,
        heldMs / this.#limits.getWeight(tenantId),
        this.at,
      );
      for (const { entries } of tenant.queues.values())
        for (const entry of entries) if (entry.account === account) this.#reposition(tenant, entry);
    }
    if (tenant.running === 0 && tenant.queues.size === 0) this.#tenants.delete(tenantId);
    else this.#updateBlocked(tenantId, position);
  }

  #findEntry(ring: Ring, tenantId: string): RingEntry | undefined {
    return this.#tenants
      .get(tenantId)
      ?.queues.get(ring.poolKey)
      ?.entries.find((each) => each.ring === ring);
  }

  #advanceRound(granted: RingEntry, position: number): void {
    const { ring, tenantQueue } = granted;
    for (const tenantId of this.#deficits.advanceRound(ring.key, tenantQueue.tenantId, granted, position) ?? []) {
      const entry = this.#findEntry(ring, tenantId);
      if (entry !== undefined) this.#reposition(this.#tenants.get(tenantId)!, entry, position - 1);
    }
  }

  #getKind({ declaredKind }: Holder): MemberKind {
    return this.#isRuleActive("routing") ? declaredKind : ANY_PIPELINE_KIND;
  }

  #switchMode(leases: Iterable<OpenLease>): void {
    const shares = this.#shares;
    shares.reset(!shares.isEnabled);
    for (const { ref, holder, batch } of shares.isEnabled ? leases : []) {
      const ringKey = getRingKey(holder.poolKey, this.#getKind(holder));
      if (holder.role === "member")
        shares.onGranted(shares.activate(ringKey, ref.tenantId, this.at), batch?.token ?? ref.token);
    }
    for (const tenant of this.#tenants.values())
      for (const { entries } of tenant.queues.values()) for (const entry of entries) this.#activate(tenant, entry);
  }

  #addRing(poolKey: string | undefined, kind: MemberKind): Ring {
    const ring = createRing(poolKey, kind);
    this.#ringsByPoolKey.getOrInsert(poolKey, []).push(ring);
    for (const tenant of this.#tenants.values()) {
      const tenantQueue = tenant.queues.get(poolKey);
      if (tenantQueue === undefined) continue;
      const { pipelines, since, grants } = tenantQueue;
      for (const [pipeline, pipelineQueue] of pipelines)
        if (takesPipeline(ring, pipeline)) this.#link(tenant, tenantQueue, pipelineQueue, ring, since, grants);
    }
    return ring;
  }

  #removeRing(ring: Ring): void {
    const rings = this.#ringsByPoolKey.get(ring.poolKey)!;
    rings.splice(rings.indexOf(ring), 1);
    if (rings.length === 0) this.#ringsByPoolKey.delete(ring.poolKey);
    for (const { queues } of this.#tenants.values()) {
      const entry = queues.get(ring.poolKey)?.entries.find((each) => each.ring === ring);
      if (entry === undefined) continue;
      this.#removeEntry(entry);
      for (const each of entry.tenantQueue.pipelines.values())
        each.links = each.links.filter((link) => link.entry !== entry);
    }
  }

  /** `since` and `grants` apply if the tenant is not in `ring` yet. */
  #link(
    tenant: TenantState,
    tenantQueue: TenantQueue,
    { queue, links }: PipelineQueue,
    ring: Ring,
    since: number,
    grants: number,
  ): void {
    let entry = tenantQueue.entries.find((each) => each.ring === ring);
    if (entry === undefined) {
      tenantQueue.entries.push((entry = createRingEntry(ring, tenantQueue, since, grants)));
      this.#activate(tenant, entry);
    }
    const link = { queue, entry, heapIndex: undefined };
    entry.links.add(link);
    links.push(link);
  }

  #removeEntry(entry: RingEntry): void {
    const { ring, tenantQueue, account } = entry;
    ring.entries.delete(entry);
    const last = tenantQueue.entries.pop()!;
    if (last !== entry) tenantQueue.entries[tenantQueue.entries.indexOf(entry)] = last;
    if (account !== undefined) Object.assign(account, { isQueued: false, activeAt: this.at });
  }

  #addTenant(tenantId: string): TenantState {
    const tenant = { queues: new Map(), running: 0, isBlocked: !!this.#limits.findBlockReason(tenantId, 0) };
    this.#tenants.set(tenantId, tenant);
    return tenant;
  }

  #updateBlocked(tenantId: string, position: number): void {
    const tenant = this.#tenants.get(tenantId);
    if (tenant === undefined) return;
    const isBlocked = this.#limits.findBlockReason(tenantId, tenant.running) !== undefined;
    if (isBlocked === tenant.isBlocked) return;
    tenant.isBlocked = isBlocked;
    for (const tenantQueue of tenant.queues.values()) {
      for (const turn of [tenantQueue, ...tenantQueue.entries]) Object.assign(turn, { since: position, grants: 0 });
      for (const entry of tenantQueue.entries) {
        if (isBlocked) entry.ring.entries.delete(entry);
        else this.#activate(tenant, entry);
      }
    }
  }

  #activate(tenant: TenantState, entry: RingEntry): void {
    const { tenantId } = entry.tenantQueue;
    entry.account = this.#shares.isEnabled ? this.#shares.activate(entry.ring.key, tenantId, this.at) : undefined;
    if (entry.account !== undefined) entry.account.isQueued = true;
    this.#reposition(tenant, entry);
  }

  #reposition({ isBlocked }: TenantState, entry: RingEntry, since = entry.since, grants = entry.grants): void {
    const { account, tenantQueue } = entry;
    entry.since = since;
    entry.grants = grants;
    entry.leasesPerWeight = account ? Math.floor(account.leaseCount / this.#limits.getWeight(tenantQueue.tenantId)) : 0;
    entry.usedMs = account?.usedMs ?? 0;
    entry.dueRound = account ? 0 : this.#deficits.getDueRound(entry.ring.key, tenantQueue.tenantId);
    if (!isBlocked) entry.ring.entries.update(entry);
  }
}
