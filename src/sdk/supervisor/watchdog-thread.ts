// Kills a child whose supervisor has exited. It is a thread because the child's event loop may be blocked permanently.
import { workerData } from "node:worker_threads";
import { killProcessTree } from "../member/process-table.ts";
import { sleep, systemClock } from "../../platform/clock.ts";

export interface WatchdogData {
  readonly supervisorPid: number;
  readonly graceMs: number;
  readonly processId: string;
}

const CHECK_INTERVAL_MS = 250;

const { supervisorPid, graceMs, processId } = workerData as WatchdogData;
// An orphan is reparented immediately, whereas the supervisor's pid may remain as a zombie or be reused.
while (process.ppid === supervisorPid) await sleep(systemClock, CHECK_INTERVAL_MS);
await sleep(systemClock, graceMs);
killProcessTree(process.pid, processId);
