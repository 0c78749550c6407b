// The payload of a submit has its `input` and then its `tracestate`, each of which may be absent. The input is not
// parsed to add or remove the other, because it may be large.
const TRACESTATE_KEY = '"tracestate":"';

export function addTracestate(input: string | undefined, tracestate: string | undefined): string | undefined {
  if (tracestate === undefined) return input;
  return `${input === undefined ? "{" : `${input.slice(0, -1)},`}"tracestate":${JSON.stringify(tracestate)}}`;
}

export function removeTracestate(payload: string | undefined): string | undefined {
  // The last value is then a string, in which every quotation mark is escaped.
  const index = payload?.endsWith('"}') ? payload.lastIndexOf(TRACESTATE_KEY) : -1;
  if (index < 0) return payload;
  return index === 1 ? undefined : `${payload!.slice(0, index - 1)}}`;
}
