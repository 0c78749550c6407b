/** Maps each `name{labels}` of Prometheus's text format that starts with `prefix` to its value, without that prefix. */
export function parseMetrics(text: string, prefix = "leasehold_"): Record<string, number> {
  const lines = text.matchAll(new RegExp(String.raw`^${prefix}(\S+) (\S+)$`, "gm"));
  return Object.fromEntries([...lines].map(([, series, value]) => [series, Number(value)]));
}
