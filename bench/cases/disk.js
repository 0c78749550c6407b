// What the ledger and the projections take on disk, and what it costs to remove some of it.
import { globSync, statSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { startActors } from "../harness/cycles.js";
import { measureInterleaved, measureMs } from "../harness/figures.js";
import { withEnvironment } from "../harness/processes.js";
import { servers, startLeasehold } from "../harness/servers.js";

/** Each is 20 bytes as JSON. */
const [INPUT, OUTPUT] = [{ day: "2027-01-01" }, { rowCount: 1234567 }];
const LOADS = {
  "64 slots": { slots: 64, window: 64, count: 200_000 },
  "one at a time": { slots: 1, window: 1, count: 10_000, awaitsResults: true },
};
const RETENTION_MS = 5_000;
const SAMPLE_MS = 2_000;
/** The first third lets the history reach its retention. */
const SAMPLE_COUNT = 30;
const REMOVAL_EXECUTION_COUNT = 300_000;

function measureBytes(directory, pattern = "**") {
  const files = globSync(pattern, { cwd: directory }).map((name) =>
    statSync(join(directory, name), { throwIfNoEntry: false }),
  );
  return files.reduce((sum, stats) => sum + (stats?.isFile() ? stats.size : 0), 0);
}

async function measureBytesPerExecution(environment, { slots, awaitsResults, ...load }) {
  const { address, controller } = await startLeasehold(environment);
  const actors = await startActors(environment, "leasehold", address, { slots, awaitsResults, output: OUTPUT });
  await actors.measureRate({ ...load, tenants: 100, input: INPUT });
  await controller.stop();
  const [ledger, projections] = ["ledger.db*", "projections/**"].map(
    (pattern) => measureBytes(controller.dataDir, pattern) / load.count,
  );
  return { ledger, projections };
}

export async function disk() {
  const sizes = await measureInterleaved(1, Object.keys(LOADS), (name) =>
    withEnvironment((environment) => measureBytesPerExecution(environment, LOADS[name])),
  );
  const { ledger, projections } = sizes["64 slots"];
  const serial = sizes["one at a time"];
  return [
    { name: "Disk for one execution", unit: "B", ours: ledger + projections, atMost: 500, aim: 250 },
    { name: "The same, the ledger alone", unit: "B", ours: ledger },
    { name: "The same, submitted and run one at a time", unit: "B", ours: serial.ledger + serial.projections },
  ];
}

async function measureSteadyLoad(environment, config) {
  const { address, controller } = await startLeasehold(environment);
  const actors = await startActors(environment, "leasehold", address, { config });
  await actors.measureRate({ forMs: SAMPLE_MS });
  await controller.call("takeLongestStallMs");
  const [sizes, rates] = [[], []];
  while (sizes.length < SAMPLE_COUNT) {
    rates.push(await actors.measureRate({ forMs: SAMPLE_MS }));
    sizes.push(measureBytes(controller.dataDir) / 1e6);
  }
  const third = SAMPLE_COUNT / 3;
  return {
    middleMb: Math.max(...sizes.slice(third, -third)),
    lastMb: Math.max(...sizes.slice(-third)),
    rate: rates.reduce((sum, rate) => sum + rate) / SAMPLE_COUNT,
    stallMs: await controller.call("takeLongestStallMs"),
  };
}

export async function retention() {
  const configs = { on: { retentionMs: RETENTION_MS }, off: {} };
  const { on, off } = await measureInterleaved(1, Object.keys(configs), (name) =>
    withEnvironment((environment) => measureSteadyLoad(environment, configs[name])),
  );
  const createGrowthRow = (name, { lastMb, middleMb, stallMs }) => ({
    name,
    unit: "MB",
    ours: lastMb,
    other: middleMb,
    otherName: "20 s earlier",
    stallMs,
  });
  return [
    createGrowthRow("Disk after 60 s of load, with a retention of 5 s", on),
    createGrowthRow("The same, without retention", off),
    { name: "Load with retention", unit: "cycles/s", ours: on.rate, other: off.rate, otherName: "without" },
  ];
}

const REMOVALS = {
  "Erasing one tenant of 50": (pool) => pool.eraseTenant({ tenantId: "tenant-7" }),
  "Expiring all content": (pool) => pool.configure({ contentRetentionMs: 1_000 }).then(() => pool.compact()),
  "Trimming all history": (pool) => pool.configure({ retentionMs: 1_000 }).then(() => pool.compact()),
  "Deleting the pool": (pool) => pool.delete(),
};

/** The longest submit to `pool`, one every 10 ms, until `removal` ends. */
async function measureLongestSubmitMs(pool, removal) {
  const ended = removal.then(() => true);
  let longestMs = 0;
  do longestMs = Math.max(longestMs, await measureMs(() => pool.submit({ tenantId: "probe", pipeline: "noop" })));
  while (!(await Promise.race([ended, sleep(10, false)])));
  return longestMs;
}

/** The stall is the longer of the event loop's and of a submit to another pool, which waits for the same store. */
async function measureRemovals(store, startStore) {
  const results = await measureInterleaved(1, Object.keys(REMOVALS), (name) =>
    withEnvironment(async (environment) => {
      const { address, controller, client, pool } = await startLeasehold(environment, await startStore(environment));
      const actors = await startActors(environment, "leasehold", address);
      await actors.measureRate({ count: REMOVAL_EXECUTION_COUNT });
      await Promise.all([actors.producer, ...actors.consumers].map((actor) => actor.stop()));
      await client.pool("other").configure();
      await controller.call("takeLongestStallMs");
      const removal = measureMs(() => REMOVALS[name](pool));
      const submitMs = await measureLongestSubmitMs(client.pool("other"), removal);
      return { ms: await removal, submitMs, loopMs: await controller.call("takeLongestStallMs") };
    }),
  );
  return Object.entries(results).map(([name, { ms, submitMs, loopMs }]) => ({
    name: `${name}, ${store}`,
    unit: "ms",
    ours: ms,
    stallMs: Math.max(submitMs, loopMs),
  }));
}

export const removals = () => measureRemovals("SQLite", () => ({}));

export const postgresRemovals = () =>
  measureRemovals("PostgreSQL", async (environment) => ({
    env: { LEASEHOLD_LEDGER: await servers.graphile(environment) },
  }));
