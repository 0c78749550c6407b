// A Python program under `--exec`, beside a Node.js module under the same supervisor. Each has one process.
import { startSupervisor } from "../../dist/src/sdk/supervisor/index.js";
import { startCpuMeter } from "../harness/cpu.js";
import { measureInterleaved, measureMs } from "../harness/figures.js";
import { CONTENT_SHAPES, createInput, runConcurrently } from "../harness/load.js";
import { getProfileFlags, resolveBenchPath, withEnvironment } from "../harness/processes.js";
import { startLeasehold } from "../harness/servers.js";

const WARM_UP_MS = 300;
const MEASURED_MS = 1_000;
const TENANT_COUNT = 4;
const CODE = {
  program: { exec: `python3 '${resolveBenchPath("systems/count.py")}'` },
  module: { module: resolveBenchPath("systems/count.mjs") },
};
const LOADS = {
  "100 B inputs": { input: createInput(100), window: 64 },
  "100 B inputs, batches of 16": { input: createInput(100), window: 256, maxBatchSize: 16 },
  "100 KB strings": { input: createInput(100_000), window: 8 },
  "100 KB of records": { input: CONTENT_SHAPES.records(100_000), window: 8 },
};

function measureLoads(subject) {
  return withEnvironment(async (environment) => {
    const { address } = await startLeasehold(environment);
    const supervisor = await startSupervisor({ ...address, execArgv: getProfileFlags(subject) });
    environment.defer(() => supervisor.close());
    const figures = {};
    for (const [name, { input, window, maxBatchSize = 1 }] of Object.entries(LOADS)) {
      const poolName = `bench${maxBatchSize}`;
      const pool = await supervisor.run({ pool: poolName, ...CODE[subject] }, { maxBatchSize });
      const runCycle = async (index) => {
        const ref = await pool.submit({ tenantId: `tenant-${index % TENANT_COUNT}`, pipeline: "count", input });
        const { output, error } = await pool.result(ref);
        if (output !== Object.keys(input).length) throw new Error(`${name}: ${error?.message ?? "wrong output"}`);
      };
      await runConcurrently({ window, forMs: WARM_UP_MS }, runCycle);
      const [{ pid }] = supervisor.status().find((each) => each.pool === poolName).processes;
      const readCpuUs = startCpuMeter([["member", pid]]);
      let cycleCount;
      const elapsedMs = await measureMs(
        async () => (cycleCount = await runConcurrently({ window, forMs: MEASURED_MS }, runCycle)),
      );
      figures[name] = (1_000 * cycleCount) / elapsedMs;
      figures[`${name}: CPU µs per cycle`] = readCpuUs().member / cycleCount;
    }
    return figures;
  });
}

export async function exec(rounds) {
  const { program, module } = await measureInterleaved(rounds, Object.keys(CODE), measureLoads);
  return Object.keys(LOADS).map((name) => ({
    name: `Python under \`--exec\`, ${name}`,
    unit: "cycles/s",
    ours: program[name],
    other: module[name],
    otherName: "a Node.js module",
  }));
}
