// The Activity section: throughput, failures and waiting time in the last hour or day, as charts or as a table.
import type { JSX } from "preact";
import { useMemo, useState } from "preact/hooks";
import type { ActivityBucket, ActivityInfo } from "../../../protocol/monitoring.ts";
import { Choice } from "./components.tsx";
import { formatCompactCount, formatCount, formatDuration } from "./format.ts";
import { Panel } from "./panel.tsx";
import { useOperation } from "./query.ts";
import { navigate } from "./route.ts";
import { Table } from "./table.tsx";
import type { Column } from "./table.tsx";
import { useViewContext } from "./view-context.ts";
import { BarChart } from "./bar-chart.tsx";
import { formatMinute, formatPeriod, formatWeekdayMinute } from "./format-units.ts";

const INTERVAL_MS = 5_000;
const COUNT_STEPS = Array.from({ length: 10 }, (_, exponent) => [1, 2, 5].map((step) => step * 10 ** exponent)).flat();
const DURATION_STEPS_MS = [
  COUNT_STEPS.filter((step) => step <= 10_000),
  [0.5, 1, 2, 5, 10, 30, 60, 120, 360, 720].map((minutes) => minutes * 60_000),
  COUNT_STEPS.map((days) => days * 86_400_000),
].flat();

interface Series {
  readonly name: string;
  /** A CSS variable. */
  readonly color: string;
  /** The value of one bucket or of several. It is null if they have no sample. */
  readonly getValue: (buckets: readonly ActivityBucket[]) => number | null;
}

interface Chart {
  readonly title: string;
  /** The first is drawn behind the second. */
  readonly series: readonly Series[];
  readonly valueSteps: number[];
  readonly formatValue: (value: number) => string;
  readonly formatTick: (value: number) => string;
}

function createSum(field: Exclude<keyof ActivityBucket, "startUtc">): (buckets: readonly ActivityBucket[]) => number {
  return (buckets) => buckets.reduce((sum, bucket) => sum + bucket[field], 0);
}

const countGrants = createSum("started");
const COUNT_AXIS = { valueSteps: COUNT_STEPS, formatValue: formatCount, formatTick: formatCompactCount };
const CHARTS: readonly Chart[] = [
  {
    title: "Throughput",
    ...COUNT_AXIS,
    series: [
      { name: "Submitted", color: "--chart-muted", getValue: createSum("submitted") },
      { name: "Completed", color: "--good", getValue: createSum("completed") },
    ],
  },
  {
    title: "Failures",
    ...COUNT_AXIS,
    series: [
      { name: "Retried", color: "--chart-warning", getValue: createSum("retried") },
      { name: "Failed", color: "--bad", getValue: createSum("failed") },
    ],
  },
  {
    title: "Wait before a grant",
    valueSteps: DURATION_STEPS_MS,
    formatValue: formatDuration,
    formatTick: (ms) => (ms === 0 ? "0" : formatDuration(ms).replace(".0", "")),
    series: [
      {
        name: "Longest wait",
        color: "--chart-muted",
        getValue: (buckets) => (countGrants(buckets) ? Math.max(...buckets.map((each) => each.maxWaitedMs)) : null),
      },
      {
        name: "Mean wait",
        color: "--accent",
        getValue: (buckets) => (countGrants(buckets) ? createSum("waitedMs")(buckets) / countGrants(buckets) : null),
      },
    ],
  },
];

interface Period {
  readonly startAt: number;
  /** Empty in a gap, and otherwise the period's one bucket. */
  readonly buckets: readonly ActivityBucket[];
  /** Why the counts do not cover the whole period, if they do not. */
  readonly remark: string | undefined;
}

function listPeriods({ sinceUtc, untilUtc, bucketMs, buckets }: ActivityInfo): Period[] {
  const bucketsByStart = Map.groupBy(buckets, ({ startUtc }) => Date.parse(startUtc));
  const periods: Period[] = [];
  for (let startAt = Date.parse(sinceUtc); startAt <= Date.parse(untilUtc); startAt += bucketMs) {
    const found = bucketsByStart.get(startAt) ?? [];
    const coveredMs = found[0]?.coveredMs;
    const partialRemark = coveredMs === undefined ? "no data" : `only ${formatDuration(coveredMs)} of it`;
    periods.push({ startAt, buckets: found, remark: coveredMs === bucketMs ? undefined : partialRemark });
  }
  return periods;
}

function formatSeriesValue(chart: Chart, { getValue }: Series, buckets: readonly ActivityBucket[]): string {
  const value = buckets.length === 0 ? null : getValue(buckets);
  return value === null ? "–" : chart.formatValue(value);
}

const formatInterval = (startAt: number, durationMs: number): string =>
  `${formatMinute(startAt)}–${formatMinute(startAt + durationMs)}`;

function ChartFigure({ chart, activity }: { chart: Chart; activity: ActivityInfo }): JSX.Element {
  const { sinceUtc, bucketMs, buckets } = activity;
  const periods = useMemo(() => listPeriods(activity), [activity]);
  const data = useMemo(
    () => ({
      sinceAt: Date.parse(sinceUtc),
      bucketMs,
      isComplete: periods.map(({ remark }) => remark === undefined),
      series: chart.series.map(({ getValue }) =>
        periods.map((period) => (period.buckets.length === 0 ? null : getValue(period.buckets))),
      ),
    }),
    [periods],
  );
  const [pointedIndex, setPointedIndex] = useState<number>();
  const period = pointedIndex === undefined ? undefined : periods[pointedIndex];
  const totals = chart.series.map((series) => `${series.name}: ${formatSeriesValue(chart, series, buckets)}`);
  return (
    <figure class="chart-figure">
      <figcaption>
        <h3>{chart.title}</h3>
        <span class="note">
          {period === undefined
            ? buckets.length > 0 && `since ${formatWeekdayMinute(buckets[0]!.startUtc)}`
            : [formatInterval(period.startAt, bucketMs), period.remark ?? []].flat().join(", ")}
        </span>
        <dl>
          {chart.series.map((series) => (
            <div>
              <dt>
                <span class="swatch" style={{ background: `var(${series.color})` }} />
                {series.name}
              </dt>
              <dd>{formatSeriesValue(chart, series, period?.buckets ?? buckets)}</dd>
            </div>
          ))}
        </dl>
      </figcaption>
      <BarChart
        data={data}
        label={`${chart.title}, per ${formatPeriod(bucketMs)}. ${totals.join(". ")}. The table view has each value.`}
        colors={chart.series.map(({ color }) => color)}
        valueSteps={chart.valueSteps}
        formatValue={chart.formatTick}
        onPoint={setPointedIndex}
      />
    </figure>
  );
}

function ActivityTable({ activity }: { activity: ActivityInfo }): JSX.Element {
  const columns: Column<Period>[] = [
    {
      title: "Period",
      render: ({ startAt, remark }) => (
        <span>
          {formatInterval(startAt, activity.bucketMs)} <span class="note">{remark}</span>
        </span>
      ),
    },
    ...CHARTS.flatMap((chart) =>
      chart.series.map((series) => ({
        title: series.name,
        kind: "number",
        render: ({ buckets }: Period) => (buckets.length === 0 ? null : formatSeriesValue(chart, series, buckets)),
      })),
    ),
  ];
  const periods = listPeriods(activity).reverse();
  const rows = periods.slice(0, periods.findLastIndex(({ buckets }) => buckets.length > 0) + 1);
  return <Table rows={rows} columns={columns} getKey={({ startAt }) => String(startAt)} empty="There is no data." />;
}

export function ActivitySection(): JSX.Element {
  const { route } = useViewContext();
  const range = route.range === "day" ? "day" : "hour";
  const view = route.view === "table" ? "table" : undefined;
  const query = useOperation("activity", { range }, { intervalMs: INTERVAL_MS });
  return (
    <Panel
      title="Activity"
      note={query.data && `of all tenants, in periods of ${formatPeriod(query.data.bucketMs)}`}
      query={query}
      tools={
        <>
          <Choice
            label="Range"
            options={{ "Last hour": "hour", "Last day": "day" }}
            value={range}
            onChoose={(each) => navigate({ range: each })}
          />
          <Choice
            label="View"
            options={{ Charts: undefined, Table: "table" }}
            value={view}
            onChoose={(each) => navigate({ view: each })}
          />
        </>
      }
      partial={
        view === undefined
          ? "A hatched period is incomplete or has no data: it is in progress, before the pool’s records begin, or was lost in a restore or an import."
          : "There is no data from before the pool’s records begin, or from a period that a restore or an import has lost."
      }
    >
      {(activity) =>
        view === "table" ? (
          <ActivityTable activity={activity} />
        ) : (
          CHARTS.map((chart) => <ChartFigure key={chart.title} chart={chart} activity={activity} />)
        )
      }
    </Panel>
  );
}
