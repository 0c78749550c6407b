import { poolKey } from "leasehold/supervisor";
import type { Supervisor } from "leasehold/supervisor";
import { expect, test } from "vitest";
import { parseMetrics } from "../../support/metrics.ts";
import { startRig } from "../../support/rig.ts";
import { ADAPTER, startRun, startSupervisedRig, submitAndWait, writeModuleFile } from "../../support/supervised.ts";

const PREFIX = "leasehold_supervisor_";

/** Shortens `leasehold_supervisor_processes{pool="etl",state="ready"}` to `processes.ready`. */
function parseSupervisorMetrics(text: string) {
  return parseMetrics(text.replaceAll(/\{pool="etl"(?:,\w+="(\w+)")?\}/g, ".$1").replaceAll(". ", " "), PREFIX);
}

const pollMetrics = (supervisor: Supervisor) =>
  expect.poll(async () => parseSupervisorMetrics(await supervisor.metrics()));

test("each exit is counted under its cause", async () => {
  const options = { maxLeases: 2, maxMemoryMb: 250, killGraceMs: 3_000 };
  const { supervisor, pool, run, listPids } = await startSupervisedRig(options);
  await run();
  const waitForReplacement = (startCount: number, expected: object) =>
    pollMetrics(supervisor).toMatchObject({ starts_total: startCount, "processes.ready": 1, ...expected });

  await submitAndWait(pool, "pid");
  await submitAndWait(pool, "pid");
  await waitForReplacement(2, { "drains_total.max_leases": 1 });
  await submitAndWait(pool, "hoard");
  await waitForReplacement(3, { "drains_total.max_memory": 1 });
  await submitAndWait(pool, "pid", { input: { failLeave: true } });
  await waitForReplacement(4, { "drains_total.isolation": 1, crashes_total: 0 });
  process.kill(listPids()[0]!, "SIGKILL");
  await waitForReplacement(5, { crashes_total: 1, kills_total: 0 });

  process.kill(listPids()[0]!, "SIGSTOP");
  await pool.drain(supervisor.status()[0]!.processes[0]!.memberId, "kernel update");
  await pollMetrics(supervisor).toMatchObject({ "processes.draining": 1, "processes.ready": 0, target_processes: 1 });
  await supervisor.close();
  expect(parseSupervisorMetrics(await supervisor.metrics())).toMatchObject({
    "drains_total.other": 1,
    "drains_total.shutdown": 0,
    "processes.draining": 0,
    crashes_total: 1,
    kills_total: 1,
    target_processes: 0,
  });
});

test("the target follows the waiting work, even in a crash loop, and the poll's age grows in an outage", async () => {
  const options = { min: 0, max: 3, restartBackoffMs: 1, quarantineAfter: 1, requestTimeoutMs: 3_000 };
  const { supervisor, pool, run, stopController } = await startSupervisedRig(options);
  const module = writeModuleFile("export default { work() {} };");
  await run(module);
  await pollMetrics(supervisor).toMatchObject({ "drains_total.idle": 1, target_processes: 0, max_processes: 3 });

  writeModuleFile("throw new Error('a bad release');", module);
  await pool.submit({ tenantId: "acme", pipeline: "p" });
  await pollMetrics(supervisor).toMatchObject({
    "fleets.quarantined": 1,
    "fleets.running": 0,
    "processes.ready": 0,
    crashes_total: 1,
    target_processes: 1,
  });

  const pollAge = expect.poll(async () => parseSupervisorMetrics(await supervisor.metrics())["poll_age_seconds"]);
  await pollAge.toBeLessThan(0.3);
  await stopController();
  await pollAge.toBeGreaterThan(0.5);
});

test("the specs of a pool are summed, and neither their keys nor their values appear", async () => {
  const { supervisor } = await startSupervisedRig();
  const specs = ["first-secret", "second-secret"].map((password) => {
    return { adapterId: "etl", module: ADAPTER, startupValues: { password } };
  });
  await Promise.all(specs.map((spec) => supervisor.rent(spec)));
  const text = await supervisor.metrics();
  expect(parseSupervisorMetrics(text)).toMatchObject({ "fleets.running": 2, "processes.ready": 2, max_processes: 2 });
  expect(Object.keys(parseMetrics(text))).toHaveLength(18);
  for (const spec of specs) expect(text).not.toContain(await poolKey(spec));
  expect(text).not.toContain("-secret");

  await supervisor.release(specs[0]!);
  await pollMetrics(supervisor).toMatchObject({ "drains_total.shutdown": 1, "fleets.running": 1, starts_total: 2 });
});

test("`leasehold run` serves /metrics, and its processes do not load the Prometheus client", async () => {
  const { broker, pool } = await startRig();
  const module = writeModuleFile(
    `import { Session } from "node:inspector";
     export default { work() {
       const [session, urls] = [new Session(), []];
       session.connect();
       session.on("Debugger.scriptParsed", ({ params }) => urls.push(params.url)).post("Debugger.enable");
       return urls;
     } };`,
  );
  const run = await startRun(broker.env, ["--health-port", "0"], module);
  const response = await fetch(`${JSON.parse(await run.waitForLine(/serving health checks/)).url}/metrics`);
  expect(response.headers.get("content-type")).toBe("text/plain; version=0.0.4; charset=utf-8");
  expect(parseSupervisorMetrics(await response.text())).toMatchObject({ "processes.ready": 1, starts_total: 1 });

  const modulePaths = (await submitAndWait(pool, "p")).output.join("\n");
  expect(modulePaths).toContain("@nats-io");
  expect(modulePaths).not.toContain("prometheus");
});
