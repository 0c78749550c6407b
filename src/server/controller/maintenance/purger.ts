// Purges the ledger's store on behalf of all pools of one controller. Each purge covers the whole store.
import type { Clock } from "../../../platform/clock.ts";
import { Semaphore } from "../../../platform/semaphore.ts";
import type { Ledger, StoreTask } from "../../../storage/ledger/ledger.ts";
import { toRejection } from "../resources/faults.ts";
import type { FaultRegistry } from "../resources/faults.ts";

const RETRY_MS = 5_000;

export interface PurgeContext {
  readonly ledger: Ledger;
  readonly faults: FaultRegistry;
  readonly signal: AbortSignal;
}

export class Purger {
  readonly #clock: Clock;
  readonly #lock = new Semaphore(1);
  #removalCount = 0;
  /** The `removalCount` at the start of the last successful purge. */
  #purgedCount = 0;
  /** That of the last complete purge. */
  #manualStep: string | undefined;
  /** A monotonic time. */
  #backgroundPurgeAt = -Infinity;
  #backgroundPurge: AbortController | undefined;
  #foregroundCount = 0;

  constructor(clock: Clock) {
    this.#clock = clock;
  }

  /** Call it after a removal's store calls. */
  recordRemoval(): void {
    this.#removalCount += 1;
  }

  /** Resolves once a purge has covered every earlier removal, with what an operator still has to do. */
  async purge(context: PurgeContext, task: StoreTask): Promise<string | undefined> {
    // It may last hours, and have started before the caller's removal.
    this.#backgroundPurge?.abort();
    // No earlier purge counts: an operator may have done its manual step since, or it was a partial one.
    this.recordRemoval();
    this.#foregroundCount += 1;
    try {
      return await this.#purgeIfNeeded(context, (signal) => this.#purgeCompletely(context, { ...task, signal }));
    } finally {
      this.#foregroundCount -= 1;
    }
  }

  /** Starts a purge that nothing waits for, if one is needed and the store's minimum interval has passed. */
  poll(context: PurgeContext): void {
    if (this.#purgedCount === this.#removalCount || this.#backgroundPurge !== undefined) return;
    if (this.#foregroundCount === 0 && this.#clock.monotonicMs() >= this.#backgroundPurgeAt)
      void this.#purgeInBackground(context);
  }

  async #purgeInBackground(context: PurgeContext): Promise<void> {
    const controller = (this.#backgroundPurge = new AbortController());
    const abort = (): void => controller.abort();
    context.signal.addEventListener("abort", abort);
    try {
      await this.#purgeIfNeeded({ ...context, signal: controller.signal }, async (signal) => {
        const { ledger } = context;
        if (ledger.purgeInBackground === undefined) return this.#purgeCompletely(context, { signal });
        return (await ledger.purgeInBackground({ signal })) ?? this.#manualStep;
      });
    } catch (error) {
      if (controller.signal.aborted) return;
      this.#backgroundPurgeAt = this.#clock.monotonicMs() + RETRY_MS;
      const message = `removed data is still in the ledger's files: ${toRejection(error).message}`;
      context.faults.reportFault("purge_incomplete", message, { error });
    } finally {
      context.signal.removeEventListener("abort", abort);
      this.#backgroundPurge = undefined;
    }
  }

  async #purgeCompletely({ ledger }: PurgeContext, task: StoreTask): Promise<string | undefined> {
    return (this.#manualStep = await ledger.purge(task));
  }

  #purgeIfNeeded(
    { ledger, faults, signal }: PurgeContext,
    purge: (signal: AbortSignal) => Promise<string | undefined>,
  ): Promise<string | undefined> {
    const requiredCount = this.#removalCount;
    return this.#lock.run(signal, async () => {
      if (this.#purgedCount >= requiredCount) return this.#manualStep;
      const removalCount = this.#removalCount;
      const manualStep = await purge(signal);
      this.#purgedCount = removalCount;
      this.#backgroundPurgeAt = this.#clock.monotonicMs() + (ledger.backgroundPurgeIntervalMs ?? 0);
      if (manualStep === undefined) faults.clearFault("purge_incomplete");
      else faults.reportFault("purge_incomplete", `removed data is still in the ledger's files: ${manualStep}`);
      return manualStep;
    });
  }
}
