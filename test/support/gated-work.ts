import type { ExecutionLease } from "leasehold/member";
import { expect, onTestFinished } from "vitest";

interface Run {
  readonly lease: ExecutionLease<any>;
  finish(output?: unknown): void;
  fail(thrown: unknown): void;
}

/** Work that runs until the test ends it, and ignores its abort signal. */
export function createGatedWork() {
  const runs: Run[] = [];
  return {
    runs,
    work: (lease: ExecutionLease<any>) => {
      const { promise, resolve, reject } = Promise.withResolvers<unknown>();
      runs.push({ lease, finish: resolve, fail: reject });
      return promise;
    },
    /** Waits until run number `runNumber` (from 1) has started, and returns it. */
    async waitForStart(runNumber = 1) {
      await expect.poll(() => runs.length).toBeGreaterThanOrEqual(runNumber);
      onTestFinished(() => runs[runNumber - 1]!.finish());
      return runs[runNumber - 1]!;
    },
  };
}

export const createSubmission = (executionId: string, tenantId = "acme") => ({
  tenantId,
  executionId,
  pipeline: "sync",
});
