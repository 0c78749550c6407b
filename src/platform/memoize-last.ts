// Consecutive events mostly share their timestamp, ids and actor. Together with the cache of request origins, this gains
// over a tenth in throughput: see the mechanisms in `docs/reference/performance.md`.

/** Caches the last result of a pure function. */
export function memoizeLast<Argument, Result>(compute: (argument: Argument) => Result): (argument: Argument) => Result {
  let last: { readonly argument: Argument; readonly result: Result } | undefined;
  return (argument) => {
    if (last === undefined || last.argument !== argument) last = { argument, result: compute(argument) };
    return last.result;
  };
}
