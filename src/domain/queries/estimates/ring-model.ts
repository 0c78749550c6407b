// The wait of an execution in one ring. The fluid model gives the long-run progress of its tenant. The ring's order and the
// running leases correct that for the first turn, and for slots that become free one at a time.
import type { PoolState } from "../../../../projections/pool-state.ts";
import type { Ring, RingEntry } from "../../../../projections/ring.ts";
import { createFlow, createFlowContext, isSuspended, MAX_READ_QUEUES } from "./flows.ts";
import type { FlowContext, TenantFlow } from "./flows.ts";
import { FluidModel } from "./fluid-model.ts";
import { ModelCache } from "./model-cache.ts";
import { getMeanMs } from "./recent-load.ts";
import { getRunningLeases } from "./running-leases.ts";
import type { RunningLeases } from "./running-leases.ts";
import { SlotSchedule } from "./slot-schedule.ts";

/** The tenant's own executions that the ring runs before the one in question. */
export interface WorkAhead {
  readonly itemCount: number;
  readonly workMs: number;
}

export class RingModel {
  inputCount: number;
  readonly #state: PoolState;
  readonly #ring: Ring;
  readonly #context: FlowContext;
  readonly #entryCount: number;
  readonly #isFairShare: boolean;
  readonly #flows = new Map<string, TenantFlow>();
  /** By rank, the work of the next turns of the tenants before it. */
  readonly #turnWorkMs = [0];
  /** Totals of the flows. */
  #backlogMs = 0;
  #arrivalSlots = 0;
  /** Beyond the half batch by which a tenant is ahead of the fluid on average. */
  readonly #meanLeadRounds: number;
  readonly #fluid: FluidModel;
  readonly #runningLeases: RunningLeases;
  readonly #freeInMs: number[];
  readonly #schedule: SlotSchedule;
  readonly #ownSchedules = new Map<string, SlotSchedule>();

  constructor(state: PoolState, now: number, ring: Ring) {
    const { active, blocked, slotCount } = ring;
    this.#state = state;
    this.#ring = ring;
    this.#context = createFlowContext(state, now, ring);
    this.#entryCount = active.size + blocked.size;
    this.#isFairShare = state.queue.rings.isFairShare;
    this.#runningLeases = getRunningLeases(state, now);
    // A backoff may last hours, and is likely to be renewed.
    const isCompeting = (tenantId: string): boolean =>
      !isSuspended(state, tenantId) && !state.throttling.isBackedOff(tenantId);
    let [roundMs, leadMs] = [Number.MIN_VALUE, 0];
    const { recentLoad } = this.#context;
    const submitting = recentLoad.listSubmitting(ring.poolKey);
    this.inputCount = slotCount + submitting.length;
    for (const entry of active.toArray().concat(blocked.toArray())) {
      const { tenantQueue, pipelineQueues, turn, grantsThisTurn } = entry;
      const { tenantId } = tenantQueue;
      this.inputCount += Math.min(pipelineQueues.size, MAX_READ_QUEUES);
      if (turn === null && !isCompeting(tenantId)) continue;
      const flow = createFlow(this.#context, tenantId, entry);
      this.#flows.set(tenantId, flow);
      if (turn === null) continue;
      const grantCount = this.#isFairShare ? 1 : Math.min(flow.weight - grantsThisTurn, flow.maxSlots);
      const firstMs = getMeanMs(recentLoad.getDurations(tenantQueue, pipelineQueues.first()!.pipeline));
      const turnMs = Math.min(flow.backlogMs, firstMs + (Math.max(grantCount, flow.batchSize) - 1) * flow.meanMs);
      this.#turnWorkMs.push(this.#turnWorkMs.at(-1)! + turnMs);
      roundMs += flow.weight * flow.meanMs;
      leadMs += (this.#countLeadRounds(entry, flow, true) * flow.weight - (flow.batchSize - 1) / 2) * flow.meanMs;
    }
    this.#meanLeadRounds = Math.max(0, leadMs / roundMs);
    for (const { tenantId } of submitting) {
      if (this.#flows.has(tenantId) || !isCompeting(tenantId)) continue;
      this.#flows.set(tenantId, createFlow(this.#context, tenantId));
    }
    this.#fluid = new FluidModel([...this.#flows.values()], slotCount, this.#isFairShare);

    let [usedSlots, durationMs, residualMs] = [Number.MIN_VALUE, 0, 0];
    for (const flow of this.#flows.values()) {
      const slots = Math.min(this.#fluid.getInitialSlots(flow), flow.backlogMs > 0 ? Infinity : flow.arrivalSlots);
      usedSlots += slots;
      this.#backlogMs += flow.backlogMs;
      this.#arrivalSlots += flow.arrivalSlots;
      durationMs += slots * flow.batchSize * flow.meanMs;
      residualMs += slots * flow.residualMs;
    }
    const leases = this.#runningLeases.byRing.get(ring) ?? [];
    // A slot that is neither idle nor leased runs work whose lease has ended.
    this.#freeInMs = Array.from({ length: slotCount }, (_, index) =>
      index < ring.idleSlots.length
        ? 0
        : (leases[index - ring.idleSlots.length]?.remainingMs ?? durationMs / usedSlots),
    ).sort((a, b) => a - b);
    this.#schedule = new SlotSchedule(this.#freeInMs, durationMs / usedSlots, residualMs / usedSlots);
  }

  isOutdated(): boolean {
    const { active, blocked, slotCount } = this.#ring;
    const changeCount =
      Math.abs(active.size + blocked.size - this.#entryCount) + Math.abs(slotCount - this.#freeInMs.length);
    return changeCount > this.inputCount / 4 || this.#isFairShare !== this.#state.queue.rings.isFairShare;
  }

  getWaitMs(entry: RingEntry, ahead: WorkAhead): number {
    const { tenantId } = entry.tenantQueue;
    // A tenant that is backed off, or that joined the ring after this model was built, has no backlog in it.
    const flow = this.#flows.getOrInsertComputed(tenantId, () => ({
      ...createFlow(this.#context, tenantId, entry),
      backlogMs: 0,
    }));
    // The earlier executions of its own batch run on the same slot.
    const batchedCount = Math.floor(ahead.itemCount) % flow.batchSize;
    const batchedMs = batchedCount === 0 ? 0 : (ahead.workMs * batchedCount) / ahead.itemCount;
    const beforeBatch = { itemCount: ahead.itemCount - batchedCount, workMs: ahead.workMs - batchedMs };
    return this.#getGrantWaitMs(entry, flow, beforeBatch) + batchedMs;
  }

  #getGrantWaitMs(entry: RingEntry, flow: TenantFlow, ahead: WorkAhead): number {
    const { tenantId } = entry.tenantQueue;
    const slots = this.#fluid.getInitialSlots(flow);
    // Such a tenant's next execution gets the slot that its own lease frees, whatever the ring's order.
    if (slots >= 0.99 * flow.maxSlots || (this.#isFairShare && slots >= 0.99)) {
      const schedule = this.#ownSchedules.getOrInsertComputed(tenantId, () => this.#scheduleOwnSlots(tenantId, flow));
      return schedule.getWaitMs(schedule.slotCount * this.#fluid.getServiceEndMs(flow, 0, ahead.workMs));
    }
    const workMs = this.#isFairShare
      ? this.#getFairShareWorkMs(entry, flow, ahead)
      : this.#getRoundRobinWorkMs(entry, flow, ahead);
    return this.#schedule.getWaitMs(Math.min(workMs, this.#getMaxWorkMs(flow, ahead)));
  }

  /** The work that is granted first if every other tenant's goes first, including what they submit meanwhile. */
  #getMaxWorkMs({ backlogMs, arrivalSlots }: TenantFlow, { workMs }: WorkAhead): number {
    const freeFraction = 1 - (this.#arrivalSlots - arrivalSlots) / this.#schedule.slotCount;
    return freeFraction > 0 ? (this.#backlogMs - backlogMs + workMs) / freeFraction : Infinity;
  }

  #getTurnWorkMs(entry: RingEntry): number {
    const rank = entry.turn === null ? Infinity : this.#ring.active.getRank(entry);
    return this.#turnWorkMs[rank] ?? this.#turnWorkMs.at(-1)!;
  }

  /** The rounds that the tenant's batches have used in advance. A running batch is added to its deficit when released. */
  #countLeadRounds({ dueRound, tenantQueue }: RingEntry, flow: TenantFlow, includesRunning: boolean): number {
    const round = this.#state.queue.rings.deficits.rounds.get(this.#ring.key)?.round ?? 0;
    const batchCount = includesRunning ? (this.#runningLeases.byTenant.get(tenantQueue.tenantId)?.length ?? 0) : 0;
    return Math.max(0, dueRound - round) + (batchCount * (flow.batchSize - 1)) / flow.weight;
  }

  /** In fluid time. A tenant that has had `leadMs` more than its share first waits until the others have caught up. */
  #getFirstGrantMs(flow: TenantFlow, turnWorkMs: number, leadMs: number): number {
    return Math.max(turnWorkMs / this.#schedule.slotCount, this.#fluid.getServiceEndMs(flow, 0, leadMs));
  }

  /** The work of all tenants that is granted first: that of whole rounds, and then the tenant's own in its last turn. */
  #getRoundRobinWorkMs(entry: RingEntry, flow: TenantFlow, { itemCount, workMs }: WorkAhead): number {
    const { slotCount } = this.#schedule;
    const roundCount = Math.floor((itemCount + Math.min(entry.grantsThisTurn, flow.weight - 1)) / flow.weight);
    const roundsMs = roundCount * flow.weight * flow.meanMs;
    const leadMs =
      (this.#countLeadRounds(entry, flow, itemCount > 0) - this.#meanLeadRounds) * flow.weight * flow.meanMs;
    const firstMs = this.#getFirstGrantMs(flow, this.#getTurnWorkMs(entry), leadMs);
    const endMs = this.#fluid.getServiceEndMs(flow, firstMs, roundsMs);
    return Math.max(workMs, slotCount * endMs + workMs - roundsMs);
  }

  #getFairShareWorkMs(entry: RingEntry, flow: TenantFlow, { workMs }: WorkAhead): number {
    const { slotCount } = this.#schedule;
    const { usedMs, leaseCount } = entry.share!;
    const clockMs = this.#state.queue.rings.shares.getClockMs(this.#ring.key);
    const leadMs = (usedMs - clockMs) * flow.weight + leaseCount * flow.batchSize * flow.meanMs;
    const firstMs = this.#getFirstGrantMs(flow, leaseCount > 0 ? 0 : this.#getTurnWorkMs(entry), leadMs);
    return slotCount * this.#fluid.getServiceEndMs(flow, firstMs, workMs);
  }

  /** The tenant keeps the slots of its last leases to end, and gets the rest as the ring's slots become free. */
  #scheduleOwnSlots(tenantId: string, flow: TenantFlow): SlotSchedule {
    const slotCount = Math.max(1, Math.round(this.#fluid.getInitialSlots(flow)));
    const { maxConcurrent } = this.#state.settings.getTenantSettings(tenantId);
    const leases = this.#runningLeases.byTenant.get(tenantId) ?? [];
    const kept =
      maxConcurrent !== null && leases.length >= maxConcurrent
        ? leases.slice(-maxConcurrent).slice(0, slotCount)
        : leases.filter(({ ring }) => ring === this.#ring).slice(-slotCount);
    const freeInMs = [
      ...kept.map(({ remainingMs }) => remainingMs),
      ...this.#freeInMs.slice(0, slotCount - kept.length),
    ];
    return new SlotSchedule(
      freeInMs.sort((a, b) => a - b),
      flow.batchSize * flow.meanMs,
      flow.residualMs,
    );
  }
}

const cache = new ModelCache((state, now, ring: Ring) => new RingModel(state, now, ring));

export function getRingModel(state: PoolState, now: number, ring: Ring): RingModel {
  return cache.get(state, now, ring);
}
