/** INPUT_SEED and INPUT_RUNS override the seed and the run count of the input fuzz tests. */
export const FUZZ_OPTIONS = { seed: Number(process.env.INPUT_SEED ?? 1), runs: Number(process.env.INPUT_RUNS ?? 40) };
