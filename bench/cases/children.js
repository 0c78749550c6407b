// Fan-in, at one size and at ten times that. Equal rates mean that the time is linear in the number of children.
import { waitUntil } from "../harness/cycles.js";
import { measureMs } from "../harness/figures.js";
import { runConcurrently } from "../harness/load.js";
import { compareSizes } from "../harness/two-sizes.js";

const CHILDREN_PER_COMMIT = 250;
/** The levels of a chain run one after the other, each with three appends. */
const CHILDREN_PER_LEVEL = 50;
const tenantId = "acme";

function submitChildren(lease, count, fields) {
  const submit = Array(CHILDREN_PER_COMMIT).fill({ pipeline: "page", ...fields });
  return runConcurrently({ window: 4, count: count / submit.length }, () => lease.commit({ submit }));
}

const PIPELINES = {
  page: () => 1,
  "no-wait": (lease) => submitChildren(lease, lease.input.count),
  async wait(lease) {
    if (lease.waitCount === 0) {
      await submitChildren(lease, lease.input.count, { poolKey: lease.input.poolKey });
      return lease.waitForChildren();
    }
    const startedAt = performance.now();
    let sum = 0;
    for await (const { output } of lease.listChildren()) sum += output;
    if (sum !== lease.input.count) throw new Error(`listed ${sum} of ${lease.input.count} children`);
    return performance.now() - startedAt;
  },
  async chain({ input, waitCount, submit, waitForChildren }) {
    if (waitCount > 0 || input === 0) return undefined;
    await submit({ pipeline: "chain", instance: "shop", input: input - 1 });
    return waitForChildren();
  },
};

export const children = compareSizes(
  [2_000, 20_000],
  "children/s",
  (name) => `${name}, 20,000 children`,
  async ({ pool, size, runCli, addMember, getJson, recordFigure }) => {
    await addMember((lease) => PIPELINES[lease.pipeline](lease));
    const recordRate = (name, action, count = size) =>
      recordFigure(name, async () => (1_000 * count) / (await action()));
    const waitUntilIdle = () =>
      waitUntil(async () => {
        const { queued, leased, waiting, held } = (await pool.info()).counts;
        return queued + leased + waiting + held === 0;
      });
    async function run(work) {
      const { status, output, error } = await pool.result(await pool.submit({ tenantId, ...work }));
      if (status !== "completed") throw new Error(error.message);
      return output;
    }

    const input = { count: size };
    await recordRate("Fan-out without a wait", () =>
      measureMs(() => run({ pipeline: "no-wait", input }).then(waitUntilIdle)),
    );
    let listMs;
    await recordRate(
      "Fan-out and fan-in",
      async () => (await measureMs(async () => (listMs = await run({ pipeline: "wait", input })))) - listMs,
    );
    await recordRate("`listChildren`", () => listMs);
    const depth = size / CHILDREN_PER_LEVEL;
    await recordRate(
      "A chain, with one level for every 50",
      () => measureMs(() => run({ pipeline: "chain", instance: "shop", input: depth })),
      depth,
    );

    const cancellations = {
      "`cancel` of a waiting parent": (ref) => pool.cancel(ref),
      "The same with `leasehold cancel`": (ref) => runCli("cancel", ref.executionId, "--tenant", tenantId),
    };
    for (const [name, cancel] of Object.entries(cancellations)) {
      const { executionId } = await pool.submit({ tenantId, pipeline: "wait", input: { ...input, poolKey: "idle" } });
      const ref = { tenantId, executionId };
      await waitUntil(async () => (await getJson("execution", ref)).status === "waiting");
      await recordRate(name, () => measureMs(() => cancel(ref).then(waitUntilIdle)));
    }
  },
);
