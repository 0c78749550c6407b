import { nowMs } from "./load.js";

export function percentile(values, fraction) {
  return values.toSorted((a, b) => a - b)[Math.min(values.length - 1, Math.floor(values.length * fraction))];
}

export const median = (values) => percentile(values, 0.5);

export async function measureMs(action) {
  const startedAt = nowMs();
  await action();
  return nowMs() - startedAt;
}

export async function measureMedianMs(sampleCount, action) {
  const samples = [];
  for (let index = 0; index < sampleCount; index += 1) samples.push(await measureMs(() => action(index)));
  return median(samples);
}

/** Measures each subject in turn, round after round. Each figure of a subject is its median over the rounds. */
export async function measureInterleaved(rounds, subjects, measure) {
  const samples = new Map(subjects.map((subject) => [subject, []]));
  for (let round = 0; round < rounds; round += 1) {
    for (const subject of subjects) {
      const figures = await measure(subject);
      console.error(
        `  ${subject}: ${JSON.stringify(figures, (_, value) => (typeof value === "number" ? Number(value.toPrecision(4)) : value))}`,
      );
      samples.get(subject).push(figures);
    }
  }
  const listMedians = (all) => Object.keys(all[0]).map((name) => [name, median(all.map((figures) => figures[name]))]);
  return Object.fromEntries([...samples].map(([subject, all]) => [subject, Object.fromEntries(listMedians(all))]));
}
