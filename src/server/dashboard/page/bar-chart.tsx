// A uPlot chart of two series in time buckets: a wide bar, and a narrow one in front of it. A period that the counts do
// not cover is hatched, so that it differs from one whose counts are 0.
import type { JSX } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import uPlot from "uplot";
import { formatMinute } from "./format-units.ts";

const HEIGHT = 170;
const FONT = "11.5px Inter, system-ui, sans-serif";
const HATCH_SPACING = 7;
const TIME_STEPS_MS = [5, 10, 15, 30, 60, 120, 180, 360, 720].map((minutes) => minutes * 60_000);

export interface ChartData {
  readonly sinceAt: number;
  readonly bucketMs: number;
  /** For each bucket, whether its counts cover all of it. */
  readonly isComplete: readonly boolean[];
  /** A value for each bucket, or null where there is none. */
  readonly series: readonly (readonly (number | null)[])[];
}

export interface BarChartProps {
  readonly data: ChartData;
  /** The text alternative. */
  readonly label: string;
  /** The CSS color variable of each series. */
  readonly colors: readonly string[];
  /** The possible distances between two ticks of the value axis, ascending. */
  readonly valueSteps: number[];
  readonly formatValue: (value: number) => string;
  /** Receives the index of the bucket under the pointer. */
  readonly onPoint: (index: number | undefined) => void;
}

function drawHatching({ ctx, bbox }: uPlot, isComplete: readonly boolean[], color: string): void {
  const { left, top, width, height } = bbox;
  const bucketWidth = width / isComplete.length;
  ctx.save();
  ctx.beginPath();
  for (const [index, each] of isComplete.entries())
    if (!each) ctx.rect(left + index * bucketWidth, top, bucketWidth, height);
  ctx.clip();
  ctx.beginPath();
  for (let x = left - height; x < left + width; x += HATCH_SPACING * uPlot.pxRatio) {
    ctx.moveTo(x, top + height);
    ctx.lineTo(x + height, top);
  }
  ctx.lineWidth = uPlot.pxRatio;
  ctx.strokeStyle = color;
  ctx.stroke();
  ctx.restore();
}

function createOptions(container: HTMLElement, getProps: () => BarChartProps): uPlot.Options {
  const { colors, valueSteps, formatValue } = getProps();
  // A canvas cannot resolve a variable or `light-dark()`, so each drawing reads the computed color.
  const resolveColor = (variable: string): string => {
    container.style.color = `var(${variable})`;
    return getComputedStyle(container).color;
  };
  const axis: uPlot.Axis = { font: FONT, stroke: () => resolveColor("--soft"), ticks: { show: false } };
  return {
    width: container.clientWidth,
    height: HEIGHT,
    ms: 1,
    padding: [10, 24, 0, 0],
    legend: { show: false },
    cursor: { y: false, points: { show: false }, drag: { x: false }, sync: { key: "activity" } },
    scales: {
      x: {
        range() {
          const { sinceAt, bucketMs, isComplete } = getProps().data;
          return [sinceAt, sinceAt + isComplete.length * bucketMs];
        },
      },
      y: { range: (_, __, max) => [0, Math.max(1.05 * (max ?? 0), 4 * valueSteps[0]!)] },
    },
    axes: [
      {
        ...axis,
        size: 28,
        space: 64,
        incrs: TIME_STEPS_MS,
        grid: { show: false },
        values: (_, times) => times.map(formatMinute),
      },
      {
        ...axis,
        size: 68,
        space: 28,
        incrs: valueSteps,
        grid: { width: 1, stroke: () => resolveColor("--rule") },
        values: (_, values) => values.map(formatValue),
      },
    ],
    series: [
      {},
      ...colors.map((color, index) => ({
        width: 0,
        fill: () => resolveColor(color),
        points: { show: false },
        paths: uPlot.paths.bars!({ size: [index === 0 ? 0.86 : 0.5] }),
      })),
    ],
    hooks: {
      drawClear: [(plot) => drawHatching(plot, getProps().data.isComplete, resolveColor("--chart-hatch"))],
      setCursor: [({ cursor }) => getProps().onPoint(cursor.idx ?? undefined)],
    },
  };
}

export function BarChart(props: BarChartProps): JSX.Element {
  const container = useRef<HTMLDivElement>(null);
  const plot = useRef<uPlot | undefined>(undefined);
  const latestProps = useRef(props);
  latestProps.current = props;

  useLayoutEffect(() => {
    const element = container.current!;
    const chart = (plot.current = new uPlot(
      createOptions(element, () => latestProps.current),
      undefined,
      element,
    ));
    // The paths of the bars cache their color, so they are rebuilt.
    const redraw = (): void => chart.redraw(true);
    const resizeObserver = new ResizeObserver(() => chart.setSize({ width: element.clientWidth, height: HEIGHT }));
    const themeObserver = new MutationObserver(redraw);
    const systemTheme = matchMedia("(prefers-color-scheme: dark)");
    resizeObserver.observe(element);
    themeObserver.observe(document.documentElement, { attributes: true });
    systemTheme.addEventListener("change", redraw);
    return () => {
      resizeObserver.disconnect();
      themeObserver.disconnect();
      systemTheme.removeEventListener("change", redraw);
      chart.destroy();
    };
  }, []);

  const { sinceAt, bucketMs, isComplete, series } = props.data;
  useLayoutEffect(() => {
    const midpoints = isComplete.map((_, index) => sinceAt + (index + 0.5) * bucketMs);
    plot.current!.setData([midpoints, ...(series as (number | null)[][])]);
  }, [props.data]);

  return <div ref={container} class="chart" role="img" aria-label={props.label} />;
}
