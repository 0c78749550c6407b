// A supervisor with real child processes, for the pool of `startRig`.
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import type { Pool, PoolConfig, Submission } from "leasehold";
import { startSupervisor } from "leasehold/supervisor";
import type { SupervisorOptions } from "leasehold/supervisor";
import { pino } from "pino";
import { onTestFinished } from "vitest";
import { CLI, startNode } from "./processes.ts";
import { startRig } from "./rig.ts";
import { createTempDir } from "./temp-dir.ts";

/** Selects its behaviour by the execution's `pipeline`. */
export const ADAPTER = fileURLToPath(new URL("./supervised-adapter.mjs", import.meta.url));

export function writeModuleFile(source: string, file = join(createTempDir(), "adapter.mjs")) {
  writeFileSync(file, source);
  return file;
}

/** A zombie counts as exited: a container may have no init process to reap it. */
export function isRunning(pid: number) {
  try {
    return !/\) Z /.test(readFileSync(`/proc/${pid}/stat`, "utf8"));
  } catch {
    return false;
  }
}

export async function submitAndWait(pool: Pool, pipeline: string, fields: Partial<Submission> = {}) {
  const result = await pool.result(await pool.submit({ tenantId: "acme", pipeline, ...fields }));
  return result as typeof result & { output: any };
}

export async function startSupervisedRig(options: SupervisorOptions = {}, config: PoolConfig = {}) {
  const rig = await startRig(config);
  const logs: any[] = [];
  const log = pino({ level: "info" }, { write: (line) => void logs.push(JSON.parse(line)) });
  const supervisor = await startSupervisor({ ...rig.connection, log, pollMs: 50, shutdownDeadlineMs: 100, ...options });
  onTestFinished(() => supervisor.close());
  const listPids = () => supervisor.status().flatMap(({ processes }) => processes.map(({ pid }) => pid!));
  const run = (module = ADAPTER) => supervisor.run({ pool: rig.pool.name, module });
  return { ...rig, supervisor, logs, listPids, run };
}

/** Starts `leasehold run`, and resolves when it is ready. */
export async function startRun(env: Record<string, string>, args: string[] = [], module = ADAPTER) {
  const run = startNode([CLI, "run", module, "--pool", "etl", "--kill-grace", "2s", ...args], { env });
  const { poolKey } = JSON.parse(await run.waitForLine(/"msg":"ready"/));
  const listChildPids = () =>
    run.stderr.filter((line) => line.includes("process is ready")).map((line) => JSON.parse(line).childPid as number);
  return { ...run, poolKey: poolKey as string, listChildPids };
}
