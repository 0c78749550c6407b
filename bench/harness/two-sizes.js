// Measures the steps of a case at one size and at ten times that.
import { startMember } from "../../dist/src/sdk/member-entry.js";
import { measureInterleaved, measureMs } from "./figures.js";
import { withEnvironment } from "./processes.js";
import { startLeasehold } from "./servers.js";

/** The operator's HTTP token. */
export const TOKEN = crypto.randomUUID();

/** `steps` calls `recordFigure(name, measure)` for each step, where `measure` resolves with a figure in `unit`. */
export function compareSizes(sizes, unit, formatName, steps) {
  const measure = (size) =>
    withEnvironment(async (environment) => {
      const rig = await startLeasehold(environment, { env: { LEASEHOLD_HTTP_TOKEN: TOKEN } });
      await rig.pool.configure();
      const figures = {};
      const closeAtEnd = async (handle) => (environment.defer(async () => (await handle).close()), handle);
      await steps({
        ...rig,
        rig,
        environment,
        size,
        closeAtEnd,
        addMember: (work) => closeAtEnd(startMember({ ...rig.address, pool: "bench", slots: 10, work })),
        async getJson(operation, fields) {
          const url = `${rig.controller.httpUrl}/v1/pools/bench/${operation}?${new URLSearchParams(fields)}`;
          const response = await fetch(url, { headers: { authorization: `Bearer ${TOKEN}` } });
          if (!response.ok) throw new Error(await response.text());
          return response.json();
        },
        async recordFigure(name, measureFigure) {
          await rig.controller.call("takeLongestStallMs");
          figures[name] = await measureFigure();
          figures[`${name}: stall`] = await rig.controller.call("takeLongestStallMs");
        },
      });
      return figures;
    });
  return async (rounds) => {
    const [small, large] = Object.values(await measureInterleaved(rounds, sizes, measure));
    const names = Object.keys(large).filter((name) => !name.endsWith(": stall"));
    return names.map((name) => ({
      name: formatName(name),
      unit,
      ours: large[name],
      other: small[name],
      otherName: "a tenth",
      stallMs: large[`${name}: stall`],
    }));
  };
}

/** For rates. `steps` calls `measureStep(name, action)` for each step that does `count` operations. */
export function measureAtTwoSizes(size, unitName, steps) {
  const formatName = (name) => `${name}, ${(10 * size).toLocaleString("en")} ${unitName}`;
  return compareSizes([size, 10 * size], `${unitName}/s`, formatName, ({ size: count, recordFigure, ...context }) => {
    const measureStep = (name, action) => recordFigure(name, async () => (1_000 * count) / (await measureMs(action)));
    return steps({ ...context, count, measureStep });
  });
}
