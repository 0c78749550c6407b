// The time from a leader's SIGKILL until the client has the result of each submit that was open or made just after it.
// BENCH_LEDGER selects the ledger: any value of `--ledger`. The default is a SQLite file.
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { connect } from "../../dist/src/sdk/client/index.js";
import { startMember } from "../../dist/src/sdk/member-entry.js";
import { measureMs, median } from "../harness/figures.js";
import { runConcurrently } from "../harness/load.js";
import { withEnvironment } from "../harness/processes.js";
import { startController, startNats } from "../harness/servers.js";

const KILLS_PER_ROUND = 2;
/** The kills are spread over one interval of the leader's heartbeats. */
const KILL_SPREAD_MS = 500;
const SCENARIOS = {
  idle: {},
  "under load": { window: 64 },
  "idle, 100,000 queued": { queuedCount: 100_000 },
  "under load, 100,000 queued": { window: 64, queuedCount: 100_000 },
  "idle, the slowest of 100 pools": { poolCount: 100 },
  "idle, the slowest of 1,000 pools": { poolCount: 1_000 },
};

async function measureFailovers(environment, killCount, { window = 0, queuedCount = 0, poolCount = 1 }) {
  const address = await startNats(environment);
  const ledger = process.env.BENCH_LEDGER;
  const addController = () => startController(environment, address, { args: ledger ? ["--ledger", ledger] : [] });
  let leader = await addController();
  const client = await connect(address);
  environment.defer(() => client.close());
  const prefix = `failover-${randomUUID().slice(0, 8)}`;
  const pools = Array.from({ length: poolCount }, (_, index) => client.pool(`${prefix}-${index}`));
  await Promise.all(pools.map((pool) => pool.configure()));
  const submit = (pool, index, poolKey) => pool.submit({ tenantId: `tenant-${index % 100}`, pipeline: "p", poolKey });
  await runConcurrently({ window: 512, count: queuedCount }, (index) => submit(pools[0], index, "no-member"));
  const member = await startMember({ ...address, pool: pools[0].name, slots: 16, work() {} });
  environment.defer(() => member.close());

  let isStopped = false;
  const openSubmits = [];
  const load = Array.from({ length: window }, async (_, index) => {
    while (!isStopped) await (openSubmits[index] = submit(pools[0], index));
  });
  const samples = [];
  for (let index = 0; index < killCount; index += 1) {
    const standby = await addController();
    await sleep(KILL_SPREAD_MS * (1 + index / killCount));
    samples.push(
      await measureMs(async () => {
        await leader.stop("SIGKILL");
        await Promise.all([...openSubmits, ...pools.map((pool) => submit(pool, 0))]);
      }),
    );
    leader = standby;
  }
  isStopped = true;
  await Promise.all(load);
  // A later scenario's controllers would load them.
  if (ledger) await Promise.all(pools.map((pool) => pool.delete()));
  return samples;
}

export async function failover(rounds) {
  const rows = [];
  for (const [name, scenario] of Object.entries(SCENARIOS)) {
    const samples = await withEnvironment((environment) =>
      measureFailovers(environment, KILLS_PER_ROUND * rounds, scenario),
    );
    console.error(`  ${name}: ${samples.map(Math.round).join(", ")}`);
    rows.push(
      { name: `Failover, ${name}, p50`, unit: "ms", ours: median(samples) },
      { name: `Failover, ${name}, worst of ${samples.length}`, unit: "ms", ours: Math.max(...samples), atMost: 1_000 },
    );
  }
  return rows;
}
