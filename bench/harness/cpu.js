// CPU time from Linux's /proc, which is steadier than a rate on a shared machine. Elsewhere there are no such figures.
import { readFileSync } from "node:fs";

const MICROSECONDS_PER_TICK = 10_000;

/** Includes its threads and its descendants. */
function readProcessCpuUs(pid) {
  try {
    const stat = readFileSync(`/proc/${pid}/stat`, "utf8");
    const ticks = stat.split(") ").at(-1).split(" ").slice(11, 15);
    const children = readFileSync(`/proc/${pid}/task/${pid}/children`, "utf8").match(/\d+/g) ?? [];
    const ownUs = ticks.reduce((sum, each) => sum + each * MICROSECONDS_PER_TICK, 0);
    return children.reduce((sum, child) => sum + readProcessCpuUs(child), ownUs);
  } catch {
    // It has exited, and its time is now included in its parent's.
    return 0;
  }
}

/** `processes` has pairs of a role and a pid. The returned function gives the time since, summed by role. */
export function startCpuMeter(processes) {
  const startUs = processes.map(([, pid]) => readProcessCpuUs(pid));
  return () => {
    const usByRole = {};
    for (const [index, [role, pid]] of processes.entries())
      usByRole[role] = (usByRole[role] ?? 0) + readProcessCpuUs(pid) - startUs[index];
    return usByRole;
  };
}
