import { readFileSync } from "node:fs";
import { expect, test } from "vitest";
import { parse } from "yaml";
import { renderChart, RULES_FILE, runRuleTests, runTool } from "./tools.ts";

const RULES = parse(readFileSync(RULES_FILE, "utf8"));
const ALERT_NAMES: string[] = RULES.groups.flatMap(({ rules }: any) => rules.map(({ alert }: any) => alert));

/** Series, without `leasehold_`, and their values in promtool's notation, one for each minute. */
type Inputs = Record<string, string>;

/** For each alert: the minute at which it is checked, inputs that fire it, and similar ones that do not. */
const CASES: Record<string, [minute: number, firing: Inputs, quiet: Inputs]> = {
  TargetDown: [6, { "up{}": "0x9" }, { "up{}": "0 0 0 1x9" }],
  NoController: [
    4,
    { "memory_budget_bytes{}": "9 stale" },
    { 'memory_budget_bytes{pod="a"}': "9 stale", 'memory_budget_bytes{pod="b"}': "9x9" },
  ],
  PoolWithoutLeader: [
    3,
    { 'pool_role{pool="a",role="standby"}': "1x9", 'pool_role{pool="b",role="leader"}': "1x9" },
    { 'pool_role{pool="a",role="standby"}': "1x9", 'pool_role{pool="a",role="leader"}': "1x9" },
  ],
  PoolNotServed: [3, { 'pool_role{role="halted"}': "1x9" }, { 'pool_role{role="standby"}': "1x9" }],
  CriticalFault: [2, { 'fault{severity="critical"}': "1x9" }, { 'fault{severity="error"}': "1x9" }],
  Fault: [6, { 'fault{severity="error"}': "1x9" }, { 'fault{severity="warning"}': "1x9" }],
  MemoryBudgetHigh: [
    11,
    { "memory_budget_used_bytes{}": "45x20", "memory_budget_bytes{}": "100x20" },
    { "memory_budget_used_bytes{}": "35x20", "memory_budget_bytes{}": "100x20" },
  ],
  SlowLedger: [15, createCommitBuckets(95), createCommitBuckets(100)],
  StandbyLagging: [
    11,
    { 'projection_lag_events{store="memory"}': "200000x20" },
    { 'projection_lag_events{store="disk"}': "200000x20" },
  ],
  WorkWaiting: [12, { "oldest_wait_seconds{}": "0+60x20" }, { "oldest_wait_seconds{}": "290x20" }],
  UnroutableWork: [11, { "unroutable_executions{}": "1x20" }, { "unroutable_executions{}": "1x5 0 1x20" }],
  UnassignedContainers: [
    11,
    { 'containers{status="unassigned"}': "1x20" },
    { 'containers{status="assigned"}': "1x20" },
  ],
  ProcessesTimingOut: [15, { "declared_dead_total{}": "0+1x20" }, { "declared_dead_total{}": "50x5 0x5 1x9" }],
  RelayLagging: [11, { "relay_lag_events{}": "200000x20" }, { "relay_lag_events{}": "50x20" }],
  RemovalPending: [361, { "pending_removals{}": "1x400" }, { "pending_removals{}": "1x200 0 1x200" }],
  CrashLoop: [
    3,
    { 'supervisor_fleets{state="quarantined"}': "0 1 1 0" },
    { 'supervisor_fleets{state="backing_off"}': "1x9" },
  ],
  ProcessesCrashing: [
    15,
    { "supervisor_crashes_total{}": "0x5 3x20", "supervisor_kills_total{}": "0x5 3x20" },
    { "supervisor_crashes_total{}": "0x5 3x20", "supervisor_kills_total{}": "70x20" },
  ],
  SupervisorBelowTarget: [11, createProcessCounts(0), createProcessCounts(2)],
  SupervisorDisconnected: [
    4,
    { "supervisor_poll_age_seconds{}": "0+60x9" },
    { "supervisor_poll_age_seconds{}": "0.5x9" },
  ],
};

function createCommitBuckets(fastPercent: number) {
  const counts = Object.entries({ "0.25": fastPercent, "1": 100, "+Inf": 100 });
  return Object.fromEntries(
    counts.map(([le, count]) => [`commit_duration_seconds_bucket{le="${le}"}`, `0+${count}x20`]),
  );
}

function createProcessCounts(startingCount: number) {
  return {
    "supervisor_target_processes{}": "3x20",
    'supervisor_processes{state="ready"}': "1x20",
    'supervisor_processes{state="starting"}': `${startingCount}x20`,
  };
}

function createRuleTest(name: string, inputs: Inputs, expr: string, minute: number, value: number, job = "leasehold") {
  return {
    name,
    interval: "1m",
    input_series: Object.entries(inputs).map(([series, values]) => ({
      series: series.replace(/^(?!up\{)/, "leasehold_").replace("{", `{job="${job}",`),
      values,
    })),
    promql_expr_test: [{ expr, eval_time: `${minute}m`, exp_samples: [{ labels: "{}", value }] }],
  };
}

test("each alert fires for its condition, and not for a similar one", (context) => {
  expect(runTool(context, "promtool", ["check", "rules", RULES_FILE])).toContain(`${ALERT_NAMES.length} rules found`);
  expect(Object.keys(CASES).map((name) => `Leasehold${name}`)).toEqual(ALERT_NAMES);
  const tests = Object.entries(CASES).flatMap(([name, [minute, firing, quiet]]) => {
    const expr = `count(ALERTS{alertname="Leasehold${name}",alertstate="firing"}) or vector(0)`;
    return [createRuleTest(name, firing, expr, minute, 1), createRuleTest(`no ${name}`, quiet, expr, minute, 0)];
  });
  expect(runRuleTests(context, tests)).toContain("SUCCESS");
});

test("the chart ships those rules, and its KEDA query counts one key's work once", (context) => {
  const autoscaling = { enabled: true, prometheusUrl: "http://prometheus:9090" };
  const { findObject } = renderChart(context, {
    metrics: { enabled: true, alerts: true },
    pools: { etl: { module: "a", poolKey: 'e"u', autoscaling } },
  });
  expect(findObject("PrometheusRule").spec).toEqual(RULES);

  const { query } = findObject("ScaledObject").spec.triggers[0].metadata;
  const job = "leasehold/jobs/prod/controller";
  const idle = { 'pool_role{pool="etl",role="leader"}': "1", 'runnable_executions{pool="etl",pool_key="us"}': "50" };
  const busy = {
    ...idle,
    'runnable_executions{pool="etl",pool_key="e\\"u",pod="old-leader"}': "6",
    'runnable_executions{pool="etl",pool_key="e\\"u",pod="leader"}': "7",
    'busy_members{pool="etl",pool_key="e\\"u"}': "2",
  };
  const tests = [
    createRuleTest("busy", busy, query, 0, 9, job),
    createRuleTest("idle", idle, query, 0, 0, job),
    createRuleTest("no leader", {}, `absent(${query})`, 0, 1, job),
    createRuleTest("another release", busy, `absent(${query})`, 0, 1, "leasehold/jobs/staging/controller"),
  ];
  expect(runRuleTests(context, tests)).toContain("SUCCESS");
});
