// The same cycle under loads that nothing was tuned to, each beside the usual one.
import { startActors } from "../harness/cycles.js";
import { measureInterleaved } from "../harness/figures.js";
import { withEnvironment } from "../harness/processes.js";
import { startLeasehold } from "../harness/servers.js";

const USUAL = "the usual load";
const LOADS = {
  [USUAL]: {},
  "100 KB inputs": { load: { inputBytes: 100_000 } },
  "One tenant": { load: { tenants: 1 } },
  "100,000 tenants": { load: { tenants: 100_000 } },
  "16 pools of 4 slots": { actors: { poolCount: 16 }, bounds: { atLeast: 0.6, aim: 0.9 } },
  "Every tenant capped at 1": { actors: { config: { tenantDefaults: { maxConcurrent: 1 } } } },
  "Every tenant rate-limited": { actors: { config: { tenantDefaults: { rateLimit: { max: 10_000, perMs: 1_000 } } } } },
  "Fair share": { actors: { config: { scheduling: "fair-share" } } },
  "Random execution ids": { actors: { hasRandomIds: true } },
  "Waiting for each result": { actors: { awaitsResults: true } },
  "The relay on": { serve: { args: ["--relay"] }, actors: { isRelayed: true } },
  "20 subscribers": { actors: { subscribers: 20 }, bounds: { atLeast: 0.5, aim: 0.8 } },
  "5 ms appends": { serve: { env: { BENCH_APPEND_DELAY_MS: 5 } } },
  "5 ms appends, 512 in flight": {
    serve: { env: { BENCH_APPEND_DELAY_MS: 5 } },
    load: { window: 512 },
    actors: { slots: 512 },
  },
};

async function measureRate(environment, { serve, actors, load }) {
  const { address, controller } = await startLeasehold(environment, serve);
  const { measureWarmCycle } = await startActors(environment, "leasehold", address, actors);
  await controller.call("takeLongestStallMs");
  return { ...(await measureWarmCycle(load)), stallMs: await controller.call("takeLongestStallMs") };
}

async function compareLoads(rounds, loads) {
  const figures = await measureInterleaved(rounds, Object.keys(loads), (name) =>
    withEnvironment((environment) => measureRate(environment, loads[name])),
  );
  const { [USUAL]: usual, ...others } = figures;
  return Object.entries(others).map(([name, { rate, stallMs }]) => ({
    name,
    unit: "cycles/s",
    ours: rate,
    other: usual.rate,
    otherName: USUAL,
    stallMs,
    ...loads[name].bounds,
  }));
}

export function loads(rounds) {
  const chosen = new RegExp(process.env.BENCH_ONLY ?? "");
  return compareLoads(
    rounds,
    Object.fromEntries(Object.entries(LOADS).filter(([name]) => name === USUAL || chosen.test(name))),
  );
}

/** Only where LEASEHOLD_TEST_ESDB_URL names a server. Each round leaves a stream behind there. */
export function eventstoredb(rounds) {
  const url = process.env.LEASEHOLD_TEST_ESDB_URL;
  if (!url) return [];
  const onServer = (more) => ({
    ...more,
    get serve() {
      return { env: { LEASEHOLD_LEDGER: `${url}${url.includes("?") ? "&" : "?"}streamPrefix=bench.${Date.now()}` } };
    },
  });
  return compareLoads(rounds, {
    [USUAL]: {},
    EventStoreDB: onServer(),
    "EventStoreDB, 512 in flight": onServer({ load: { window: 512 }, actors: { slots: 512 } }),
  });
}
