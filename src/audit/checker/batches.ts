// Checks that a batch is one tenant's consecutive grants to one member, within the limits of the member and of each
// execution, and that only the leases of a batch end in the ways that are reserved for one.
import { getBatchMarginMs, isUnstarted } from "../../events/batch-rules.ts";
import type { EventData, LeaseEndData } from "../../events/catalog.ts";
import type { OpenLease } from "./leases.ts";
import type { SnapshotRows } from "./snapshot-rows.ts";
import { quoteId, fail } from "./violation.ts";

type Grant = EventData<"LeaseGranted">;
type ExecutionKey = Pick<LeaseEndData, "tenantId" | "executionId">;

export interface Batch {
  readonly token: number;
  /** The open ones, in the order of their grants. */
  readonly leases: OpenLease[];
  billedMs: number;
}

const toKey = ({ tenantId, executionId }: ExecutionKey): string => `${tenantId}\n${executionId}`;

export class BatchChecker {
  /** For the executions that a batch has lost or returned: the size of the largest batch that they may be in. */
  readonly #limits = new Map<string, number>();
  /** The last grant that was not a batch's further one, and the batch that it has grown to. */
  #first: Grant | undefined;
  #lastPosition = 0;
  #size = 0;
  #maxSize = 0;

  restore(rows: SnapshotRows): void {
    for (const row of rows.list("executions"))
      if (row.batchLimit !== undefined) this.#limits.set(toKey(row), row.batchLimit);
  }

  onGranted(data: Grant, { maxBatchSize = 1, maxBatchMs }: OpenLease["holder"], position: number): void {
    const { token, batchToken, tenantId, memberId } = data;
    const first = this.#first;
    if (batchToken === undefined) {
      [this.#first, this.#size, this.#maxSize] = [data, 0, maxBatchSize];
    } else if (first?.token !== batchToken || position !== this.#lastPosition + 1) {
      fail("one-lease", `lease ${token} does not directly follow the other grants of batch ${batchToken}`);
    } else if (first.tenantId !== tenantId || first.memberId !== memberId) {
      fail("one-lease", `lease ${token} has another tenant or member than batch ${batchToken}`);
    } else if (data.ttlMs !== first.ttlMs + getBatchMarginMs({ maxBatchMs })) {
      fail("one-lease", `lease ${token} has a TTL of ${data.ttlMs} ms, but its batch began with ${first.ttlMs} ms`);
    }
    this.#lastPosition = position;
    if (this.#limits.size > 0) this.#maxSize = Math.min(this.#maxSize, this.#limits.get(toKey(data)) ?? Infinity);
    if (++this.#size > this.#maxSize)
      fail("one-lease", `a batch of ${quoteId(memberId)} has ${this.#size} executions, but may have ${this.#maxSize}`);
  }

  /** Call while `lease` is still in its batch. */
  onEnded(lease: OpenLease, data: LeaseEndData): void {
    const { token, outcome, reason, status, isBatchLoss } = data;
    const { batch } = lease;
    const isLost = outcome === "expired" || (outcome === "lost" && reason !== "left");
    if (isBatchLoss && (batch === undefined || !isLost || status === "failed"))
      fail("one-ending", `lease ${token} is not one that was lost with its batch, at no cost to its execution`);
    if (isUnstarted(data)) {
      const hasMadeCalls = lease.lastWrite.sequence > 0 || lease.lastReport > 0;
      if (batch === undefined || batch.token === token || hasMadeCalls || !["returned", "cancelled"].includes(outcome))
        fail("one-ending", `lease ${token} is not one that its batch has returned before it started`);
      this.#lowerLimit(data, Math.max(1, batch.leases.indexOf(lease)));
    } else if (batch !== undefined && (isLost || reason === "bystander")) {
      this.#lowerLimit(data, 1);
    }
    if (status === "completed" || status === "failed" || status === "cancelled") this.onFinished(data);
  }

  onFinished(execution: ExecutionKey): void {
    if (this.#limits.size > 0) this.#limits.delete(toKey(execution));
  }

  #lowerLimit(execution: ExecutionKey, limit: number): void {
    this.#limits.set(toKey(execution), Math.min(limit, this.#limits.get(toKey(execution)) ?? Infinity));
  }
}
