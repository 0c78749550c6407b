// Logs, and the filters of `executions()`, each at one size and at ten times that.
import { measureMedianMs, measureMs } from "../harness/figures.js";
import { runConcurrently } from "../harness/load.js";
import { compareSizes } from "../harness/two-sizes.js";

const LOG_COUNT = 10;
const CHILDREN_PER_COMMIT = 250;

export const logs = compareSizes(
  [1_000, 10_000],
  "lines/s",
  (name) => `${name}, ${LOG_COUNT} logs of 10,000 lines`,
  async ({ pool, size, runCli, addMember, getJson, recordFigure }) => {
    await addMember(({ log }) => {
      for (let page = 0; page < size; page += 1) log("loaded a page of orders", { page, rowCount: 500 });
    });
    const measureRate = (name, action, window = 1) =>
      recordFigure(name, async () => {
        const runOne = (index) => action({ tenantId: `tenant-${index}`, executionId: "sync" });
        return (
          (1_000 * LOG_COUNT * size) / (await measureMs(() => runConcurrently({ window, count: LOG_COUNT }, runOne)))
        );
      });
    await measureRate(
      "`lease.log`",
      async (ref) => pool.result(await pool.submit({ ...ref, pipeline: "p" })),
      LOG_COUNT,
    );
    await measureRate("`pool.logs()`", (ref) => Array.fromAsync(pool.logs(ref)));
    await measureRate("HTTP `logs`", async (ref) => {
      for (let after = "0.0"; after !== null;) after = (await getJson("logs", { ...ref, limit: 10_000, after })).next;
    });
    await measureRate("`leasehold logs`", (ref) => runCli("logs", ref.executionId, "--tenant", ref.tenantId));
  },
);

export const filters = compareSizes(
  [10_000, 100_000],
  "ms",
  (name) => `${name}, 100,000 executions`,
  async ({ pool, size, runCli, addMember, getJson, recordFigure }) => {
    const tenantId = "acme";
    const submit = Array(CHILDREN_PER_COMMIT).fill({ pipeline: "page", poolKey: "idle" });
    await addMember(({ pipeline, commit }) =>
      runConcurrently({ window: 4, count: pipeline === "fan-out" ? size / submit.length : 0 }, () =>
        commit({ submit }),
      ),
    );
    for (let run = 0; run < 10; run += 1)
      await pool.result(await pool.submit({ tenantId, pipeline: "sync", instance: "crm" }));
    await pool.result(await pool.submit({ tenantId, executionId: "parent", pipeline: "fan-out" }));
    const measureCall = (name, action, count = 21) => recordFigure(name, () => measureMedianMs(count, action));
    const lastRuns = { tenantId, instance: "crm", order: "newest", limit: 10 };
    const children = { tenantId, parentExecutionId: "parent", order: "newest" };
    await pool.executions(lastRuns);
    await measureCall("An instance's last ten runs", () => pool.executions(lastRuns));
    await measureCall("The same over HTTP", () => getJson("executions", lastRuns));
    const flags = ["--tenant", tenantId, "--instance", "crm", "--order", "newest", "--limit", "10"];
    await measureCall("The same with `execution list`", () => runCli("execution", "list", ...flags), 3);
    await measureCall("A page of a parent's children", () => pool.executions(children));
    await measureCall("A scan without a match", () => pool.executions({ ...children, pipeline: "none" }), 3);
  },
);
