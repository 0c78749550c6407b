// Interrupted work does not run again, unless every interrupt of its lease was a requeue. It is then neither failed nor
// cancelled.
import type { EventData, LeaseEndData } from "../../events/catalog.ts";
import type { SnapshotRows } from "./snapshot-rows.ts";
import { fail } from "./violation.ts";

export class InterruptChecker {
  /** By the token of an open execution lease. */
  readonly #requests = new Map<number, "cancel" | "requeue">();

  restore(rows: SnapshotRows): void {
    for (const { token, executionId, isStopping, isRequeuing } of rows.list("leases"))
      if (isStopping && executionId !== null) this.#requests.set(token, isRequeuing ? "requeue" : "cancel");
  }

  onRequested({ token, isRequeue }: EventData<"InterruptRequested">): void {
    if (isRequeue && this.#requests.has(token))
      fail("one-outcome", `lease ${token} is interrupted for a requeue after an earlier interrupt`);
    this.#requests.set(token, isRequeue ? "requeue" : "cancel");
  }

  onLeaseEnded({ token, outcome, status }: LeaseEndData): void {
    const request = this.#requests.get(token);
    if (request === undefined) return;
    this.#requests.delete(token);
    if (request === "cancel" && status !== "completed" && status !== "cancelled")
      fail("one-outcome", `lease ${token} was interrupted, but its execution is ${status}`);
    if (request === "requeue" && (outcome === "failed" || status === "failed" || status === "cancelled"))
      fail("one-outcome", `lease ${token} was to be requeued, but ends as ${outcome} with its execution ${status}`);
  }
}
