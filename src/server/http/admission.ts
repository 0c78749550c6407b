// Admission control. The HTTP server shares the controller's heap, so each request reserves the memory that it holds
// from its caller's budget. A tenant's tokens share one budget; operators have their own, outside the tenants' total.
import type { ServerResponse } from "node:http";
import { getHeapStatistics } from "node:v8";
import { LeaseholdError } from "../../protocol/errors.ts";
import type { Access } from "../tokens/signer.ts";
import { onResponseEnd } from "./connections.ts";
import type { ConnectionLimiter } from "./connections.ts";
import { CallerScheduler } from "./scheduler.ts";

const KIB = 1024;
/** A request's connection, headers and bookkeeping, and a small response. */
const REQUEST_BYTES = 16 * KIB;
/** When the tenants' total is used up, a tenant may still hold this much: one request with the largest content. */
const GUARANTEED_BYTES = 2_560 * KIB;
const GUARANTEED_REQUESTS = 8;
/** A tenant's connection that neither sends nor reads for this long is closed. Longer than any long poll. */
const STALL_TIMEOUT_MS = 120_000;

interface Limits {
  readonly bytes: number;
  readonly requests: number;
  /** Long polls and event streams. */
  readonly waits: number;
  /** The number of concurrent calls to one pool whose results may be large. */
  readonly concurrentCalls: number;
  /** The share of the event loop's time for parsing and serializing. */
  readonly cpuShare: number;
}

const HEAP_BYTES = getHeapStatistics().heap_size_limit;
const TENANT_TOTAL = { bytes: HEAP_BYTES / 12, requests: 2_048 };
/** Guaranteed reservations may exceed `TENANT_TOTAL`, up to this multiple of it. */
const OVERCOMMIT_FACTOR = 3;
/** All 64 waits may return a full page at once, which has to stay below the broker's `max_pending` of 64 MiB. */
const TENANT_LIMITS: Limits = { bytes: HEAP_BYTES / 36, requests: 1_024, waits: 64, concurrentCalls: 8, cpuShare: 0.2 };
const OPERATOR_LIMITS: Limits = {
  bytes: HEAP_BYTES / 12,
  requests: 3_072,
  waits: 2_048,
  concurrentCalls: 64,
  cpuShare: 1,
};

// Shared instances, so that a rejection captures no stack trace.
const CALLER_OVERLOADED = new LeaseholdError(
  "overloaded",
  "this caller has too many requests or bytes in flight at this controller; wait for responses, then try again",
);
const SERVER_OVERLOADED = new LeaseholdError(
  "overloaded",
  "this controller has too many HTTP requests in flight; try again shortly",
);
const TOO_MANY_WAITS = new LeaseholdError(
  "overloaded",
  "this caller has too many long polls and event streams open at this controller; one `results` call takes many refs",
);
const CLIENT_DISCONNECTED = new LeaseholdError("closed", "the client closed the connection");

interface Usage {
  bytes: number;
  requests: number;
}

class Budget implements Usage {
  bytes = 0;
  requests = 0;
  waits = 0;
  readonly limits: Limits;
  readonly scheduler: CallerScheduler;
  /** The usage of all tenants. Undefined for a budget that is not a tenant's. */
  readonly #total: Usage | undefined;

  constructor(limits: Limits, total?: Usage) {
    this.limits = limits;
    this.scheduler = new CallerScheduler(limits.cpuShare, limits.concurrentCalls);
    this.#total = total;
  }

  /**
   * A budget that is below its byte limit accepts any one reservation, and `exemptBytes` do not count. So every legal
   * request can succeed, however small the budget is.
   */
  checkCapacity(bytes: number, requests: number, exemptBytes = 0): void {
    const { limits } = this;
    if (this.bytes - exemptBytes >= limits.bytes || this.requests + requests > limits.requests) throw CALLER_OVERLOADED;
    const total = this.#total;
    if (total === undefined) return;
    const load = Math.max((total.bytes - exemptBytes) / TENANT_TOTAL.bytes, total.requests / TENANT_TOTAL.requests);
    const isGuaranteed = this.bytes + bytes <= GUARANTEED_BYTES && this.requests + requests <= GUARANTEED_REQUESTS;
    if (load >= (isGuaranteed ? OVERCOMMIT_FACTOR : 1)) throw SERVER_OVERLOADED;
  }

  addUsage(bytes: number, requests: number): void {
    this.bytes += bytes;
    this.requests += requests;
    if (this.#total === undefined) return;
    this.#total.bytes += bytes;
    this.#total.requests += requests;
  }
}

/** One request's part of a budget. It is released when both the response and the request's handler have ended. */
export class Reservation {
  readonly #budget: Budget;
  readonly #onRelease: () => void;
  #bytes = REQUEST_BYTES;
  #inputBytes = 0;
  #referenceCount = 1;
  #hasResponseEnded = false;

  constructor(budget: Budget, onRelease: () => void) {
    budget.checkCapacity(REQUEST_BYTES, 1);
    this.#budget = budget;
    this.#onRelease = onRelease;
    budget.addUsage(REQUEST_BYTES, 1);
  }

  get scheduler(): CallerScheduler {
    return this.#budget.scheduler;
  }

  /** Throws `overloaded` if the budget is used up. */
  reserveBytes(bytes: number): void {
    this.checkCapacity(bytes);
    this.#bytes += bytes;
    this.#budget.addUsage(bytes, 0);
  }

  /** For memory that the body limit bounds. It does not count against this request's own later reservations. */
  reserveInputBytes(bytes: number): void {
    this.reserveBytes(bytes);
    this.#inputBytes += bytes;
  }

  releaseBytes(bytes: number): void {
    if (this.#referenceCount === 0) return;
    this.#bytes -= bytes;
    this.#budget.addUsage(-bytes, 0);
  }

  /** Throws if the budget is used up or the client has disconnected, so that no work starts whose result would be lost. */
  checkCapacity(bytes = 0): void {
    if (this.#hasResponseEnded) throw CLIENT_DISCONNECTED;
    this.#budget.checkCapacity(bytes, 0, this.#inputBytes);
  }

  /** Keeps the reservation until `handler` settles: its calls hold memory even after the client has disconnected. */
  async runHandler<Value>(handler: () => Promise<Value>): Promise<Value> {
    if (this.#hasResponseEnded) throw CLIENT_DISCONNECTED;
    this.#referenceCount += 1;
    try {
      return await handler();
    } finally {
      this.#removeReference();
    }
  }

  /** Runs a long poll or an event stream. Throws `overloaded` if the caller has too many. */
  async runWait<Value>(wait: () => Promise<Value>): Promise<Value> {
    const budget = this.#budget;
    if (budget.waits >= budget.limits.waits) throw TOO_MANY_WAITS;
    budget.waits += 1;
    try {
      return await wait();
    } finally {
      budget.waits -= 1;
    }
  }

  handleResponseEnd(): void {
    this.#hasResponseEnded = true;
    this.#removeReference();
  }

  #removeReference(): void {
    if (--this.#referenceCount > 0) return;
    this.#budget.addUsage(-this.#bytes, -1);
    this.#onRelease();
  }
}

export class AdmissionController {
  readonly #operatorBudget = new Budget(OPERATOR_LIMITS);
  readonly #metricsBudget = new Budget(TENANT_LIMITS);
  readonly #tenantBudgets = new Map<string, Budget>();
  readonly #tenantTotal: Usage = { bytes: 0, requests: 0 };
  readonly #connections: ConnectionLimiter;

  constructor(connections: ConnectionLimiter) {
    this.#connections = connections;
  }

  /** Throws `overloaded` if the caller's budget is used up. */
  admitRequest({ tenantId, scope }: Access, response: ServerResponse): Reservation {
    const reservation =
      tenantId === undefined
        ? new Reservation(scope === "metrics" ? this.#metricsBudget : this.#operatorBudget, () => {})
        : this.#admitTenant(tenantId);
    this.#connections.markAdmitted(response);
    if (scope !== "operator") response.setTimeout(STALL_TIMEOUT_MS);
    onResponseEnd(response, () => reservation.handleResponseEnd());
    return reservation;
  }

  #admitTenant(tenantId: string): Reservation {
    const budget = this.#tenantBudgets.get(tenantId) ?? new Budget(TENANT_LIMITS, this.#tenantTotal);
    const reservation = new Reservation(budget, () => {
      // A throttled budget is kept, or sequential requests would each start with a new scheduler.
      if (budget.requests === 0 && !budget.scheduler.isThrottled) this.#tenantBudgets.delete(tenantId);
    });
    this.#tenantBudgets.set(tenantId, budget);
    return reservation;
  }
}
