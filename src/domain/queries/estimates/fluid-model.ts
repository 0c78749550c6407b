// One ring as a fluid. At any time there is a level, which gives each tenant a number of slots; a tenant that cannot use
// them takes fewer, and the level rises until all slots are used. The level is computed for intervals that grow
// geometrically, and only as far as a read needs, so the cost does not depend on the number of executions.

/** An interval's length as a fraction of the time before it. */
const INTERVAL_GROWTH = 0.2;
const BISECTION_COUNT = 8;
const TOLERANCE = 0.002;

/** One tenant's load on the ring. Work is in milliseconds of one slot. */
export interface Flow {
  readonly weight: number;
  readonly meanMs: number;
  readonly backlogMs: number;
  /** The slots that its future submits would occupy. */
  readonly arrivalSlots: number;
  readonly maxSlots: number;
  /** The work that its rate limit allows now, and the slots that the limit sustains. Infinite without a limit. */
  readonly allowanceMs: number;
  readonly allowanceSlots: number;
}

interface ActiveFlow {
  readonly flow: Flow;
  backlogMs: number;
  allowanceMs: number;
  /** The most that it can use in the current interval. */
  demandSlots: number;
}

interface Interval {
  readonly endMs: number;
  readonly level: number;
  readonly idleSlots: number;
}

export class FluidModel {
  readonly #slotCount: number;
  readonly #isFairShare: boolean;
  readonly #intervals: Interval[] = [];
  #active: ActiveFlow[];
  /** Used by the flows that have no backlog any more. */
  #steadySlots = 0;
  #level: number;

  constructor(flows: readonly Flow[], slotCount: number, isFairShare: boolean) {
    this.#slotCount = slotCount;
    this.#isFairShare = isFairShare;
    this.#active = flows.map((flow) => {
      const { backlogMs, allowanceMs, arrivalSlots, maxSlots } = flow;
      return {
        flow,
        backlogMs,
        allowanceMs,
        demandSlots: Math.min(maxSlots, backlogMs > 0 ? slotCount : arrivalSlots),
      };
    });
    // A lower bound: at this level the flows have at most one slot together.
    this.#level = 1 / flows.reduce((sum, { weight, meanMs }) => sum + weight * (isFairShare ? 1 : meanMs), 1);
    const lowestLevel = this.#level;
    this.#raiseLevel();
    // The first interval ends when the first backlog could be empty.
    const firstMs = this.#active.reduce(
      (min, { flow }) => (flow.backlogMs > 0 ? Math.min(min, flow.backlogMs / this.#getSlots(flow, this.#level)) : min),
      Infinity,
    );
    this.#level = lowestLevel;
    this.#addInterval(0, firstMs === Infinity ? 1 : firstMs);
  }

  /** The slots that `flow` has at first, while it has a backlog. */
  getInitialSlots(flow: Flow): number {
    return this.#getOwnSlots(flow, this.#intervals[0]!);
  }

  /** The time until `flow` has been served `workMs` more than at `fromMs`. Its own rate limit does not apply. */
  getServiceEndMs(flow: Flow, fromMs: number, workMs: number): number {
    for (let index = 0, atMs = fromMs; workMs > 0; index += 1) {
      if (index === this.#intervals.length) {
        const { endMs } = this.#intervals.at(-1)!;
        this.#addInterval(endMs, endMs * INTERVAL_GROWTH);
      }
      const interval = this.#intervals[index]!;
      if (interval.endMs <= atMs) continue;
      const slots = this.#getOwnSlots(flow, interval);
      if (workMs <= slots * (interval.endMs - atMs)) return atMs + workMs / slots;
      workMs -= slots * (interval.endMs - atMs);
      atMs = interval.endMs;
    }
    return fromMs;
  }

  /** The idle slots count for a flow that would take them, but is limited by its rate or is not in the model. */
  #getOwnSlots(flow: Flow, { level, idleSlots }: Interval): number {
    const takesIdleSlots = flow.allowanceSlots < Infinity || flow.backlogMs === 0;
    return Math.min(flow.maxSlots, this.#slotCount, this.#getSlots(flow, level) + (takesIdleSlots ? idleSlots : 0));
  }

  /** Round robin divides grants by weight, and fair share divides time. */
  #getSlots({ weight, meanMs }: Flow, level: number): number {
    return weight * level * (this.#isFairShare ? 1 : meanMs);
  }

  #countUsedSlots(level: number): number {
    let usedSlots = this.#steadySlots;
    for (const { flow, demandSlots } of this.#active) usedSlots += Math.min(demandSlots, this.#getSlots(flow, level));
    return usedSlots;
  }

  /** Raises the level until all slots are used or all demand is met. Returns the slots that stay idle. */
  #raiseLevel(): number {
    const demandSlots = this.#active.reduce((sum, each) => sum + each.demandSlots, this.#steadySlots);
    const targetSlots = Math.min(this.#slotCount, demandSlots) * (1 - TOLERANCE);
    let [low, high] = [this.#level, this.#level];
    while (this.#countUsedSlots(high) < targetSlots) [low, high] = [high, 2 * high];
    for (let count = 0; count < BISECTION_COUNT && low < high; count += 1) {
      const middle = (low + high) / 2;
      if (this.#countUsedSlots(middle) < targetSlots) low = middle;
      else high = middle;
    }
    this.#level = high;
    return Math.max(0, this.#slotCount - demandSlots);
  }

  #addInterval(startMs: number, lengthMs: number): void {
    for (const each of this.#active) {
      const { arrivalSlots, allowanceSlots, maxSlots } = each.flow;
      each.backlogMs += arrivalSlots * lengthMs;
      each.allowanceMs += allowanceSlots * lengthMs;
      each.demandSlots = Math.min(maxSlots, Math.min(each.backlogMs, each.allowanceMs) / lengthMs);
    }
    const idleSlots = this.#raiseLevel();
    const level = this.#level;
    this.#intervals.push({ endMs: startMs + lengthMs, level, idleSlots });
    this.#active = this.#active.filter((each) => {
      const servedMs = Math.min(each.demandSlots, this.#getSlots(each.flow, level)) * lengthMs;
      const isEmpty = servedMs >= each.backlogMs * (1 - TOLERANCE);
      each.backlogMs -= servedMs;
      each.allowanceMs -= servedMs;
      if (isEmpty) this.#steadySlots += each.flow.arrivalSlots;
      return !isEmpty;
    });
  }
}
