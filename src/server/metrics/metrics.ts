// A controller's Prometheus metrics. No label takes a value that a tenant chooses: it can name only the pool keys that
// an operator has allowed it.
import { collectDefaultMetrics } from "@prometheus-io/client";
import type { Metric, Registry } from "@prometheus-io/client";
import type { PoolState } from "../../../projections/pool-state.ts";
import type { EventType } from "../../events/catalog.ts";
import { MetricRegistry } from "../../platform/prometheus.ts";
import type { MetricValue } from "../../platform/prometheus.ts";
import type { Controller } from "../controller/controller.ts";
import { FAULT_KINDS } from "../controller/resources/faults.ts";
import type { PoolStatus } from "../controller/leadership/pool-host.ts";
import { countContainersByStatus, countMembersByStatus } from "./gauges.ts";
import {
  countBusyMembers,
  countRunnableExecutions,
  countUnroutableExecutions,
  getRunnableWaitSeconds,
  getUnroutableWaitSeconds,
} from "./pool-key-gauges.ts";
import { COMMIT_BUCKETS_MS } from "../controller/resources/pool-counters.ts";
import type { PoolCounters } from "../controller/resources/pool-counters.ts";

type MetricSource = Pick<PoolStatus, "pool" | "counters"> & Partial<PoolStatus>;
type Reader = (source: MetricSource) => MetricValue;
type StateReader = (state: PoolState, now: number) => MetricValue;

/** The sampling interval of the event loop delay. Sampling also wakes an idle controller. */
const EVENT_LOOP_SAMPLE_MS = 50;

/** Counters remain after a handover, so that their last increase is not lost. */
function hasLed({ leading, counters }: MetricSource): boolean {
  return leading !== undefined || counters.eventCounts.size > 0;
}

function countExecutionsByStatus({ executions }: PoolState): MetricValue {
  const { scheduled, held, queued, leased, waiting } = executions.counts;
  return { scheduled, held, queued, leased, waiting };
}

function getRelayLag({ leading, progress, counters: { relayedPosition } }: MetricSource): MetricValue {
  if (leading === undefined || progress === undefined || relayedPosition === undefined) return undefined;
  // The relay reads the ledger itself, and may see a commit before the loop has resumed from its append.
  return Math.max(0, progress.ledger - relayedPosition);
}

/** The library's `Histogram` accepts only single observations. A registry calls only `get` and `reset` on a metric. */
function createCommitHistogram(listSources: () => MetricSource[]): Metric {
  const name = "leasehold_commit_duration_seconds";
  const listSamples = ({ pool, counters }: MetricSource): object[] => {
    let count = 0;
    const buckets = COMMIT_BUCKETS_MS.map((boundMs, index) => ({
      metricName: `${name}_bucket`,
      labels: { pool, le: boundMs === Infinity ? "+Inf" : boundMs / 1000 },
      value: (count += counters.commits[index]!),
    }));
    const sum = { metricName: `${name}_sum`, labels: { pool }, value: counters.commitMs / 1000 };
    return [...buckets, sum, { metricName: `${name}_count`, labels: { pool }, value: count }];
  };
  const help = "Time for one append to the ledger to become durable.";
  const get = async (): Promise<object> => {
    return { name, help, type: "histogram", values: listSources().filter(hasLed).flatMap(listSamples) };
  };
  return { name, get, reset: () => {} } as unknown as Metric;
}

export function createMetrics(controller: Controller): Registry {
  const { memory, faults, unknownPoolCounters } = controller;
  const registry = new MetricRegistry();
  const listSources = (): MetricSource[] => [
    ...controller.listPoolStatuses(),
    { pool: "", counters: unknownPoolCounters },
  ];

  const addPoolMetric = (name: string, help: string, read: Reader, label?: string): void =>
    registry.addPoolMetric(listSources, name, help, read, label);
  /** Reported by the leader only, so that a sum over all controllers counts each pool once. */
  const addGauge = (name: string, help: string, read: StateReader, label?: string): void =>
    addPoolMetric(name, help, ({ leading }) => leading && read(leading.state, leading.now), label);
  const addCounter = (
    name: string,
    help: string,
    read: (counters: PoolCounters) => MetricValue,
    label?: string,
  ): void => addPoolMetric(name, help, (source) => (hasLed(source) ? read(source.counters) : undefined), label);
  const addEventCounter = (name: string, help: string, type: EventType): void =>
    addCounter(name, help, ({ eventCounts }) => eventCounts.get(type) ?? 0);

  addGauge("executions", "Unfinished executions.", countExecutionsByStatus, "status");
  const addKeyGauge = (name: string, help: string, read: StateReader): void => addGauge(name, help, read, "pool_key");
  addKeyGauge("runnable_executions", "Queued executions that further members could take.", countRunnableExecutions);
  addKeyGauge("oldest_wait_seconds", "How long the oldest runnable execution has been queued.", getRunnableWaitSeconds);
  addKeyGauge("unroutable_executions", "Queued executions that no registered member takes.", countUnroutableExecutions);
  addKeyGauge(
    "oldest_unroutable_wait_seconds",
    "How long the oldest unroutable execution has been queued.",
    getUnroutableWaitSeconds,
  );
  addKeyGauge("busy_members", "Members that run work, including draining ones.", countBusyMembers);
  addGauge(
    "members",
    "Registered members, one for each slot.",
    (state) => countMembersByStatus(state, "member"),
    "status",
  );
  addGauge("workers", "Registered workers.", (state) => countMembersByStatus(state, "worker"), "status");
  addGauge("containers", "Containers.", countContainersByStatus, "status");
  addGauge("pool_paused", "1 while the whole pool is paused.", ({ throttling }) => Number(throttling.isPaused(null)));
  // Any pool name in a request is briefly `loading`, even if no such pool exists.
  const readRole: Reader = ({ role }) => (role === undefined || role === "loading" ? undefined : { [role]: 1 });
  addPoolMetric("pool_role", "1 for this controller's role in the pool.", readRole, "role");
  const readLag: Reader = ({ progress: at }) => at && { memory: at.ledger - at.memory, disk: at.ledger - at.disk };
  addPoolMetric(
    "projection_lag_events",
    "Events in the ledger that this controller's projections lack.",
    readLag,
    "store",
  );
  addPoolMetric("relay_lag_events", "Events in the ledger that the pool's JetStream stream lacks.", getRelayLag);
  addGauge(
    "retained_events",
    "Events in the pool's history that retention has not deleted.",
    ({ progress, retention }) => progress.position - retention.startPosition,
  );
  addGauge(
    "snapshot_bytes",
    "Uncompressed size of the newest snapshot.",
    ({ retention }) => retention.current.lastSnapshot?.bytes ?? 0,
  );
  addGauge(
    "pending_removals",
    "Trims, content expiries and erasures that are recorded but not complete.",
    ({ retention }) => retention.pendingRemovals.size,
  );
  const readProgress: Reader = ({ counters: { maintenanceProgress: progress } }) =>
    progress && { [progress.phase]: progress.fraction };
  addPoolMetric("maintenance_progress_ratio", "Completed part of the current maintenance step.", readProgress, "phase");

  addEventCounter("submitted_total", "Executions accepted.", "ExecutionQueued");
  addEventCounter("grants_total", "Leases granted on executions.", "LeaseGranted");
  addCounter(
    "releases_total",
    "Leases on executions that have ended.",
    ({ leaseOutcomes }) => leaseOutcomes,
    "outcome",
  );
  addCounter("waited_seconds_total", "Time queued, for leases that have ended.", ({ waitedMs }) => waitedMs / 1000);
  addCounter("held_seconds_total", "Time from grant to the end of the lease.", ({ heldMs }) => heldMs / 1000);
  addCounter("work_seconds_total", "The part of the held time spent in the work.", ({ workMs }) => workMs / 1000);
  addEventCounter("container_assignments_total", "Containers assigned to a worker.", "ContainerAssigned");
  addEventCounter(
    "declared_dead_total",
    "Processes that sent no heartbeat within the member timeout.",
    "MemberDeclaredDead",
  );
  addEventCounter("trims_total", "Retention passes that deleted history.", "HistoryTrimmed");
  addEventCounter("content_expiries_total", "Retention passes that removed content.", "ContentExpired");
  addCounter(
    "maintenance_seconds_total",
    "Duration of snapshots and removals.",
    ({ maintenanceMs }) => maintenanceMs / 1000,
  );
  addCounter("events_total", "Events appended.", ({ eventCounts }) => eventCounts.values().reduce((a, b) => a + b, 0));
  const readRejections: Reader = ({ role, counters }) =>
    role === "loading" ? undefined : Object.fromEntries(counters.rejections);
  addPoolMetric("refusals_total", "Requests rejected.", readRejections, "code");
  registry.registerMetric(createCommitHistogram(listSources));

  const budgetHelp = "Heap that all pools' waiting work, schedules and containers may take.";
  registry.addMetric("memory_budget_bytes", budgetHelp, [], () => [[{}, memory.limitBytes]]);
  registry.addMetric("memory_budget_used_bytes", "How much of that budget is in use.", [], () => [
    [{}, memory.usedBytes],
  ]);
  registry.addMetric("fault", "1 for each active fault.", ["pool", "kind", "severity"], () =>
    faults.listFaults().map(({ pool, kind, severity }) => [{ pool: pool ?? "", kind, severity }, 1]),
  );
  registry.addMetric("faults_total", "Faults that have become active.", ["kind"], () =>
    FAULT_KINDS.map((kind) => [{ kind }, faults.countActivations(kind)]),
  );
  collectDefaultMetrics({ register: registry, eventLoopMonitoringPrecision: EVENT_LOOP_SAMPLE_MS });
  return registry;
}
