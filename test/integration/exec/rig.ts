// A supervised pool that runs program.py.
import { fileURLToPath } from "node:url";
import type { Pool, PoolConfig } from "leasehold";
import type { SupervisorOptions } from "leasehold/supervisor";
import { expect } from "vitest";
import { CLI, startNode } from "../../support/processes.ts";
import { readAllEvents } from "../../support/rig.ts";
import { STRICT_CONFIG } from "../../support/supervised-isolation.ts";
import { startSupervisedRig } from "../../support/supervised.ts";

const PROGRAM = fileURLToPath(new URL("./program.py", import.meta.url));

export const createCommand = (ready = {}) => `python3 '${PROGRAM}' '${JSON.stringify(ready)}'`;

export async function startProgramRig(ready = {}, options: SupervisorOptions = {}, config: PoolConfig = {}) {
  const rig = await startSupervisedRig(options, { ...STRICT_CONFIG, ...config });
  await rig.supervisor.run({ pool: rig.pool.name, exec: createCommand(ready) });
  return rig;
}

export async function startRunExec(env: Record<string, string>, ...flags: string[]) {
  const run = startNode([CLI, "run", "--exec", createCommand(), "--pool", "etl", ...flags], { env });
  await run.waitForLine(/"msg":"ready"/);
  return run;
}

/** Resolves once the program has reported its pids as progress. */
export async function startWork(pool: Pool, pipeline: string, fields = {}) {
  const ref = await pool.submit({ tenantId: "acme", pipeline, ...fields });
  await expect.poll(async () => (await pool.execution(ref)).progress).toBeTruthy();
  return { ref, pids: [((await pool.execution(ref)).progress as any).pid].flat() as number[] };
}

export async function listLeaseEnds(pool: Pool) {
  const events = await readAllEvents(pool, { types: ["LeaseReleased", "LeaseLost", "LeaseExpired"] });
  return events.map(({ type, data }) => ({ type, ...data }));
}
