import { MAX_REASON_CHARS } from "../../protocol/limits.ts";
import type { Fields } from "../../protocol/operations.ts";
import type { Session } from "./session.ts";

/** Whether a process is draining, and the error reports that must complete before it leaves the pool. */
export class Drain {
  /** Null until the drain begins. */
  reason: string | null = null;
  /** The reason that the controller gets. It differs from `reason` by naming the lease whose code supplied that. */
  reportedReason: string | null = null;
  /** When running work is requeued, on the monotonic clock. */
  deadline = Infinity;
  /** A lease's uncaught error caused the drain, so the other leases that are requeued are not billed. */
  isAfterCrash = false;
  pendingReportCount = 0;
  readonly #session: Session;

  constructor(session: Session) {
    this.#session = session;
  }

  /** A later call keeps the first `reason`, and can only shorten the deadline. */
  begin(reason: string, deadlineMs = Infinity, reportedReason = reason): void {
    const session = this.#session;
    this.deadline = Math.min(this.deadline, session.runtime.clock.monotonicMs() + deadlineMs);
    if (this.reason === null) {
      this.reason = reason.slice(0, MAX_REASON_CHARS);
      this.reportedReason = reportedReason.slice(0, MAX_REASON_CHARS);
      session.status.emit({ type: "draining", reason: this.reason });
      session.scheduleHeartbeat();
    }
    session.role.onChange();
  }

  beginAfterCrash(reason: string): void {
    this.isAfterCrash = true;
    this.begin(reason);
  }

  reportLateError(fields: Omit<Fields<"reportLateError">, "incarnation">): void {
    const { rpcClient, incarnation, status, role } = this.#session;
    this.pendingReportCount += 1;
    void rpcClient
      .call("reportLateError", { ...fields, incarnation })
      .catch((error: unknown) => status.emit({ type: "error", error }))
      .finally(() => {
        this.pendingReportCount -= 1;
        role.onChange();
      });
  }
}
