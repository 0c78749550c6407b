// The rate at which a tenant keeps queueing work. The arrivals between two of its lease ends are one burst, and a burst
// counts only once another follows it. So a single bulk submit has no rate, whatever its size.

/** The rate is measured over the current block of bursts and the previous one. */
const BURSTS_PER_BLOCK = 64;
const MIN_BURST_COUNT = 4;
/** Poisson arrivals exceed this multiple of their mean gap, or of their mean burst size, about once in 400 times. */
const OUTLIER_FACTOR = 6;
/** Commits group arrivals, so a shorter gap does not show that they have stopped. */
const MIN_OUTLIER_GAP_MS = 20;

export interface Arrivals {
  /** The counted bursts, their arrivals, and the start of the first. */
  burstCount: number;
  arrivalCount: number;
  windowStartAt: number;
  /** The same for the current block. */
  blockArrivalCount: number;
  blockStartAt: number;
  /** The last burst, which is not counted yet. */
  burstSize: number;
  burstStartAt: number;
  lastArrivalAt: number;
  isBurstOpen: boolean;
}

export function createArrivals(): Arrivals {
  return {
    burstCount: 0,
    arrivalCount: 0,
    windowStartAt: 0,
    blockArrivalCount: 0,
    blockStartAt: 0,
    burstSize: 0,
    burstStartAt: 0,
    lastArrivalAt: 0,
    isBurstOpen: false,
  };
}

/** Arrivals per millisecond. 0 if there are too few, or if a long gap or a large burst has ended their pattern. */
export function getArrivalRate(arrivals: Arrivals, now: number): number {
  const { burstCount, arrivalCount, burstStartAt, lastArrivalAt } = arrivals;
  if (burstCount < MIN_BURST_COUNT) return 0;
  const windowMs = Math.max(1, burstStartAt - arrivals.windowStartAt);
  const rate = arrivalCount / windowMs;
  const expectedSize = arrivalCount / burstCount + rate * (lastArrivalAt - burstStartAt);
  const maxGapMs = Math.max(MIN_OUTLIER_GAP_MS, (OUTLIER_FACTOR * windowMs) / burstCount);
  return now - lastArrivalAt > maxGapMs || arrivals.burstSize > OUTLIER_FACTOR * expectedSize ? 0 : rate;
}

function startBurst(arrivals: Arrivals, at: number): void {
  if (arrivals.burstSize === 0 || (arrivals.burstCount >= MIN_BURST_COUNT && getArrivalRate(arrivals, at) === 0)) {
    arrivals.burstCount = arrivals.arrivalCount = arrivals.blockArrivalCount = 0;
    arrivals.windowStartAt = arrivals.blockStartAt = at;
  } else {
    arrivals.arrivalCount += arrivals.burstSize;
    arrivals.blockArrivalCount += arrivals.burstSize;
    if (++arrivals.burstCount % BURSTS_PER_BLOCK === 0) {
      arrivals.burstCount = BURSTS_PER_BLOCK;
      arrivals.arrivalCount = arrivals.blockArrivalCount;
      arrivals.windowStartAt = arrivals.blockStartAt;
      arrivals.blockArrivalCount = 0;
      arrivals.blockStartAt = at;
    }
  }
  arrivals.burstSize = 0;
  arrivals.burstStartAt = at;
  arrivals.isBurstOpen = true;
}

export function recordArrival(arrivals: Arrivals, at: number, arrivalCount: number): void {
  if (!arrivals.isBurstOpen) startBurst(arrivals, at);
  arrivals.burstSize += arrivalCount;
  arrivals.lastArrivalAt = at;
}
