// A supervisor's Prometheus metrics. They are served without a token, and a derived pool key is a digest of
// credentials, so the specs of a pool are summed and no label names one.
import { MetricRegistry } from "../../platform/prometheus.ts";
import type { MetricValue } from "../../platform/prometheus.ts";
import type { Fleet } from "./fleet.ts";
import type { PoolMonitor } from "./pool-monitor.ts";

function countByState<State extends string>(
  states: State[],
  entries: { readonly state: NoInfer<State> }[],
): MetricValue {
  return Object.fromEntries(states.map((state) => [state, entries.filter((entry) => entry.state === state).length]));
}

export function formatMetrics(monitors: readonly PoolMonitor[]): Promise<string> {
  const registry = new MetricRegistry();
  const sources = monitors.map((monitor) => {
    const fleets = monitor.listFleets();
    return { pool: monitor.poolName, monitor, fleets, statuses: fleets.map((fleet) => fleet.getStatus()) };
  });
  type Reader = (source: (typeof sources)[number]) => MetricValue;
  const addMetric = (name: string, help: string, read: Reader, label?: string): void =>
    registry.addPoolMetric(() => sources, `supervisor_${name}`, help, read, label);
  const addFleetSum = (name: string, help: string, read: (fleet: Fleet) => number): void =>
    addMetric(name, help, ({ fleets }) => fleets.reduce((sum, fleet) => sum + read(fleet), 0));

  const countProcesses: Reader = ({ statuses }) =>
    countByState(
      ["starting", "ready", "draining"],
      statuses.flatMap(({ processes }) => processes),
    );
  addMetric("processes", "Live processes.", countProcesses, "state");
  addFleetSum("target_processes", "Processes that should be starting or ready.", (fleet) => fleet.targetSize);
  addFleetSum("max_processes", "The limit on live processes.", (fleet) => fleet.maxSize);
  const countFleets: Reader = ({ statuses }) => countByState(["running", "backing_off", "quarantined"], statuses);
  addMetric("fleets", "Groups of processes, one for each spec and role.", countFleets, "state");
  addMetric("poll_age_seconds", "Time since a controller last answered a poll.", ({ monitor, fleets }) =>
    fleets.length === 0 ? undefined : monitor.pollAgeMs / 1000,
  );
  addMetric("starts_total", "Processes started, including replacements.", ({ monitor }) => monitor.counters.startCount);
  addMetric(
    "crashes_total",
    "Processes that crashed or failed to start.",
    ({ monitor }) => monitor.counters.crashCount,
  );
  addMetric("kills_total", "Processes that the supervisor killed.", ({ monitor }) => monitor.counters.killCount);
  addMetric(
    "drains_total",
    "Processes that exited after a drain.",
    ({ monitor }) => monitor.counters.drainCounts,
    "cause",
  );
  return registry.metrics();
}
