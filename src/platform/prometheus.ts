// Metrics that are recomputed on every scrape, so that a series ends with its source.
import { Counter, Gauge, Registry } from "@prometheus-io/client";

export type MetricValue = number | Readonly<Record<string, number>> | undefined;
type Series = [labels: Record<string, string>, value: number];

export class MetricRegistry extends Registry {
  /** By Prometheus's convention, exactly the names that end in `_total` are counters. */
  addMetric(name: string, help: string, labelNames: string[], listSeries: () => Series[]): void {
    function collect(this: Counter<string> | Gauge<string>): void {
      this.reset();
      for (const [labels, value] of listSeries()) this.inc(labels, value);
    }
    const options = { name: `leasehold_${name}`, help, labelNames, registers: [], collect };
    this.registerMetric(name.endsWith("_total") ? new Counter(options) : new Gauge(options));
  }

  /** Adds a metric with a `pool` label. `read` returns one number, one per value of `label`, or no series. */
  addPoolMetric<Source extends { readonly pool: string }>(
    listSources: () => Source[],
    name: string,
    help: string,
    read: (source: Source) => MetricValue,
    label?: string,
  ): void {
    const listSeries = (source: Source): Series[] => {
      const [{ pool }, value = {}] = [source, read(source)];
      if (typeof value === "number") return [[{ pool }, value]];
      // To Prometheus, an empty label is the same as none.
      return Object.entries(value).map(([key, amount]) => [key === "" ? { pool } : { pool, [label!]: key }, amount]);
    };
    this.addMetric(name, help, label === undefined ? ["pool"] : ["pool", label], () =>
      listSources().flatMap(listSeries),
    );
  }
}
