import { cpSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { LeaseholdError, NonRetryable } from "leasehold/member";
import { expect, test } from "vitest";
import { readAllEvents } from "../../support/rig.ts";
import { writeModuleFile, submitAndWait, startSupervisedRig } from "../../support/supervised.ts";
import { createTempDir } from "../../support/temp-dir.ts";

const ROOT = fileURLToPath(new URL("../../..", import.meta.url));

test("a module that imports a second installed copy of the package behaves as with one copy", async () => {
  const directory = createTempDir();
  const copy = join(directory, "node_modules", "leasehold");
  for (const name of ["dist", "package.json"]) cpSync(join(ROOT, name), join(copy, name), { recursive: true });
  symlinkSync(join(ROOT, "node_modules"), join(copy, "node_modules"));
  const source = `
    import { currentLease, definePipelines, LeaseholdError, NonRetryable, RetryAfter, runOutsideLease } from "leasehold/member";
    class InvalidAccountError extends NonRetryable {}
    export default definePipelines({ reject: {}, delay: {}, inspect: {} }).implement({
      reject() { throw new InvalidAccountError("no such account"); },
      delay({ attempt }) { if (attempt === 1) throw new RetryAfter(1); },
      async inspect(lease) {
        runOutsideLease(() => setInterval(() => {}, 600_000));
        const error = await lease.state.get("cursor").catch((thrown) => thrown);
        return [currentLease() === lease, error instanceof LeaseholdError];
      },
    });`;
  const { pool, run } = await startSupervisedRig({}, { retryBackoffMs: 1 });
  await run(writeModuleFile(source, join(directory, "adapter.mjs")));
  expect(await submitAndWait(pool, "reject", { retries: 3 })).toMatchObject({ status: "failed", attempts: 1 });
  expect(await submitAndWait(pool, "delay", { retries: 0 })).toMatchObject({ status: "completed", attempts: 2 });
  expect((await submitAndWait(pool, "inspect")).output).toEqual([true, true]);
  expect(await readAllEvents(pool, { types: ["MemberDrainRequested"] })).toEqual([]);
});

test("a subclass of a shared error class matches only its own instances", () => {
  class InvalidAccountError extends NonRetryable {}
  const values: unknown[] = [new InvalidAccountError(), new NonRetryable(), new Error(), null];
  expect(values.map((value) => value instanceof InvalidAccountError)).toEqual([true, false, false, false]);
  expect(values.map((value) => value instanceof NonRetryable)).toEqual([true, true, false, false]);
  expect(values.some((value) => value instanceof LeaseholdError)).toBe(false);
});
