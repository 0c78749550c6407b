import { defineConfig } from "vitest/config";
import { BaseSequencer } from "vitest/node";
import type { TestSpecification } from "vitest/node";

const LONG = /\/(cluster|limits|simulation)\//;

/** A fresh clone has no timings, so Vitest would begin with the largest files and end on a short one that runs longest. */
class LongFirst extends BaseSequencer {
  override async sort(files: TestSpecification[]) {
    return (await super.sort(files)).sort((a, b) => Number(LONG.test(b.moduleId)) - Number(LONG.test(a.moduleId)));
  }
}

export default defineConfig({
  test: {
    include: ["test/**/*.test.ts"],
    // Tests wait for signals from real processes. These bounds only end a test that would otherwise hang.
    testTimeout: 180_000,
    hookTimeout: 60_000,
    expect: { poll: { timeout: 60_000, interval: 20 } },
    // Three workers keep two cores busy while some tests wait on other processes. More only starve each other.
    maxWorkers: 3,
    sequence: { sequencer: LongFirst },
    // A worker imports the source natively, and once for all of its files, which saves loading and compiling it again.
    isolate: false,
    experimental: { viteModuleRunner: false },
    restoreMocks: true,
    unstubEnvs: true,
    setupFiles: ["test/support/setup.ts"],
  },
});
