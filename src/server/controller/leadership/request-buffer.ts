import type { RequestBatch } from "../requests/request-batch.ts";
import type { Quota } from "../resources/quota.ts";

/** One pool's requests that arrived while no leader was known. They count against the controller's request quota. */
export class RequestBuffer {
  readonly #requestQuota: Quota;
  #scope: Quota;
  #batches: RequestBatch[] = [];

  constructor(requestQuota: Quota) {
    this.#requestQuota = requestQuota;
    this.#scope = requestQuota.openScope();
  }

  get batches(): readonly RequestBatch[] {
    return this.#batches;
  }

  /** Drops a batch that exceeds the quota. Its sender retries. */
  add(requestBatch: RequestBatch): void {
    if (!this.#scope.admits(requestBatch.sender, requestBatch.caller.kind !== "tenant")) return;
    requestBatch.chargeTo(this.#scope);
    this.#batches.push(requestBatch);
  }

  retain(predicate: (requestBatch: RequestBatch) => boolean): void {
    this.#batches = this.#batches.filter(predicate);
  }

  takeAll(): RequestBatch[] {
    this.#scope.close();
    this.#scope = this.#requestQuota.openScope();
    return this.#batches.splice(0);
  }

  close(): void {
    this.#scope.close();
  }
}
