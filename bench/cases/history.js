// A long history beside a short one, and its readers beside the live rate of events.
import { rmSync } from "node:fs";
import { join } from "node:path";
import { startActors } from "../harness/cycles.js";
import { measureInterleaved, measureMs } from "../harness/figures.js";
import { withEnvironment } from "../harness/processes.js";
import { startController, startLeasehold } from "../harness/servers.js";

const EVENTS_PER_CYCLE = 3;
const EVENT_COUNTS = { long: 10_000_000, short: 100_000 };
/** The cost of `--at` depends on the distance from the nearest snapshot, so it is the mean at these fractions. */
const PAST_FRACTIONS = [0.6, 0.7, 0.8, 0.9, 1].map((fraction) => fraction - 0.003);

/** Fills a ledger, and kills its controller, so that a restart has a tail to replay. */
async function createHistory(environment, eventCount) {
  const data = `history-${eventCount}`;
  const { address, controller, pool, runCli } = await startLeasehold(environment, { data });
  const actors = await startActors(environment, "leasehold", address);
  // The queue empties after each step. Otherwise it would grow with the history, and a load's cost follows its depth.
  for (let count = 0; count < eventCount; count += EVENT_COUNTS.short)
    await actors.measureRate({ count: Math.ceil(EVENT_COUNTS.short / EVENTS_PER_CYCLE) });
  await controller.stop("SIGKILL");
  await Promise.all([actors.producer, ...actors.consumers].map((actor) => actor.stop()));

  async function measureStarts() {
    const started = [];
    const restartMs = await measureMs(async () => {
      started.push(await startController(environment, address, { data }));
      await pool.info();
    });
    const standbyOptions = { data: "standby", args: ["--ledger", join(controller.dataDir, "ledger.db")] };
    const standbyMs = await measureMs(async () => {
      started.unshift(await startController(environment, address, standbyOptions));
    });
    for (const each of started) await each.stop("SIGKILL");
    rmSync(started[0].dataDir, { recursive: true });
    const pastMs = await measureMs(async () => {
      for (const fraction of PAST_FRACTIONS) await runCli("queue", "--at", String(Math.floor(fraction * eventCount)));
    });
    return { restartMs, standbyMs, pastMs: pastMs / PAST_FRACTIONS.length };
  }
  const measureCommandRate = async (...args) => (1_000 * eventCount) / (await measureMs(() => runCli(...args)));
  return { measureStarts, measureCommandRate };
}

async function measureLiveRate(environment) {
  const actors = await startActors(environment, "leasehold", (await startLeasehold(environment)).address);
  return EVENTS_PER_CYCLE * (await actors.measureWarmRate());
}

export function history(rounds) {
  return withEnvironment(async (environment) => {
    const ledgers = {};
    for (const [name, count] of Object.entries(EVENT_COUNTS)) ledgers[name] = await createHistory(environment, count);
    const { long, short } = await measureInterleaved(rounds, Object.keys(ledgers), (name) =>
      ledgers[name].measureStarts(),
    );
    const rates = {
      rebuild: () => ledgers.long.measureCommandRate("projections", "rebuild"),
      live: () => withEnvironment(measureLiveRate),
      verify: () => ledgers.long.measureCommandRate("audit", "verify"),
    };
    const { rebuild, verify, live } = await measureInterleaved(rounds, Object.keys(rates), async (name) => ({
      rate: await rates[name](),
    }));
    const againstLive = { unit: "events/s", other: live.rate, otherName: "live", atLeast: 4 };
    const createLengthRow = (name, figure, bounds) => ({
      name: `${name}, 10,000,000 events`,
      unit: "ms",
      ours: long[figure],
      other: short[figure],
      otherName: "100,000 events",
      ...bounds,
    });
    return [
      { ...againstLive, name: "Rebuilding all projections", ours: rebuild.rate, aim: 8 },
      { ...againstLive, name: "`audit verify`", ours: verify.rate, aim: 10 },
      createLengthRow("Restart", "restartMs", { atMost: 2, aim: 1 }),
      createLengthRow("A standby's first load", "standbyMs", { atMost: 3, aim: 1.5 }),
      createLengthRow("`queue --at`", "pastMs", { atMost: 3, aim: 1.5 }),
    ];
  });
}
