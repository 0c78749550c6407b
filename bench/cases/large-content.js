// Inputs and outputs of 100 KB, beside BullMQ with the same content.
import { startActors } from "../harness/cycles.js";
import { measureInterleaved } from "../harness/figures.js";
import { CONTENT_SHAPES } from "../harness/load.js";
import { withEnvironment } from "../harness/processes.js";
import { servers } from "../harness/servers.js";

const CONTENT_BYTES = 100_000;

async function compareWithBullmq(rounds, row, { actors, load }) {
  const { leasehold, bullmq } = await measureInterleaved(rounds, ["leasehold", "bullmq"], (system) =>
    withEnvironment(async (environment) => {
      const address = await servers[system](environment);
      return (await startActors(environment, system, address, actors)).measureWarmCycle(load);
    }),
  );
  return [{ ...row, unit: "cycles/s", ours: leasehold.rate, other: bullmq.rate, otherName: "BullMQ" }];
}

function compareInputs(rounds, shape, row) {
  return compareWithBullmq(rounds, row, { load: { shape, inputBytes: CONTENT_BYTES } });
}

export function largeInputs(rounds) {
  return compareInputs(rounds, "string", { name: "100 KB inputs", atLeast: 1, aim: 2 });
}

export function largeRecords(rounds) {
  return compareInputs(rounds, "records", { name: "100 KB inputs of nested records" });
}

export function largeUnicode(rounds) {
  return compareInputs(rounds, "unicode", { name: "100 KB inputs of non-ASCII text" });
}

export function largeOutputs(rounds) {
  const output = CONTENT_SHAPES.records(CONTENT_BYTES);
  // The submits are small, so a few seconds of them would queue minutes of work.
  const load = { count: 1_500 };
  return compareWithBullmq(rounds, { name: "100 KB outputs of nested records" }, { actors: { output }, load });
}
