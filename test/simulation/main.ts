// `npm run sim`: runs a range of seeds, or replays one seed and prints its trace.
import { Command, InvalidArgumentError } from "commander";
import { simulate } from "./simulate.ts";

function parseInteger(value: string): number {
  if (!/^\d{1,9}$/.test(value)) throw new InvalidArgumentError("It must be a non-negative integer, such as 200.");
  return Number(value);
}

const { seeds, from, replay, tally } = new Command("npm run sim --")
  .description("Runs a pool on a simulated clock, network and store, under the faults that each seed picks.")
  .option("--seeds <count>", "number of seeds to run", parseInteger, 1_000)
  .option("--from <seed>", "the first seed", parseInteger, 1)
  .option("--replay <seed>", "run one seed, and print each message, event and fault", parseInteger)
  .option("--tally", "print how often each fault, event and response occurred")
  .parse()
  .opts<{ seeds: number; from: number; replay?: number; tally?: true }>();

// A trace is long, and is often read through `head` or `less`.
process.stdout.on("error", () => process.exit(1));

const [firstSeed, seedCount] = replay === undefined ? [from, seeds] : [replay, 1];
const totals = new Map<string, number>();
let [failedCount, steps, simulatedMs] = [0, 0, 0];
for (let seed = firstSeed; seed < firstSeed + seedCount; seed += 1) {
  const report = await simulate(seed, replay === undefined ? undefined : console.log);
  steps += report.steps;
  simulatedMs += report.simulatedMs;
  for (const [name, occurrences] of report.counters) totals.set(name, (totals.get(name) ?? 0) + occurrences);
  if (report.problem === undefined) continue;
  failedCount += 1;
  console.log(`seed ${seed}: ${report.problem}`);
}

if (tally)
  for (const name of [...totals.keys()].sort()) console.log(`${String(totals.get(name)).padStart(9)}  ${name}`);
const faultCount = [...totals].reduce(
  (sum, [name, occurrences]) => sum + (name.startsWith("fault:") ? occurrences : 0),
  0,
);
const { user, system } = process.cpuUsage();
console.log(
  `${failedCount} of ${seedCount} seeds violated a guarantee: ${steps} steps, ${faultCount} faults, ` +
    `${Math.round(simulatedMs / 1000)} s simulated in ${Math.round((user + system) / 1e6)} s of CPU`,
);
if (failedCount > 0 && replay === undefined) console.log("Replay one with: npm run sim -- --replay <seed>");
process.exitCode = failedCount > 0 ? 1 : 0;
