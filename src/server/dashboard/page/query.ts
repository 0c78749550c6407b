// The data hook of every panel. One request is in flight at a time, so a slow controller is polled less often.
import { useContext, useEffect, useRef, useState } from "preact/hooks";
import type { Fields, OperationName, Result } from "../../../protocol/operations.ts";
import { getJson } from "./api.ts";
import type { ApiError } from "./api.ts";
import { RefreshContext, useViewContext } from "./view-context.ts";
import type { RefreshState } from "./view-context.ts";

const DEFAULT_INTERVAL_MS = 2_000;
const RETRY_MS = 2_000;
/** Data is marked as stale when its refresh has taken this long. */
const STALE_AFTER_MS = 3_000;
const TIMEOUT_MS = 10_000;
/** A superseded request may finish within this time. Otherwise nothing would update while the slider is dragged. */
const SUPERSEDED_GRACE_MS = 300;

export interface QueryOptions {
  /** The delay between two requests. With null, a request is sent only when the key changes and after an action. */
  readonly intervalMs?: number | null;
  /** The data is of a past position. It is not polled, and its replay has no timeout. */
  readonly isPast?: boolean;
  /** For the frame, which is outside the context that it provides. */
  readonly refresh?: RefreshState;
}

export interface Query<Data> {
  /** The last response. While `isLoading`, it belongs to the previous key. */
  readonly data: Data | undefined;
  /** When `data` arrived, by the browser's clock. */
  readonly receivedAt: number | undefined;
  readonly error: ApiError | undefined;
  readonly isLoading: boolean;
  /** The refresh of `data` has failed or is overdue. */
  readonly isStale: boolean;
  readonly isPast: boolean;
}

interface QueryState<Data> extends Partial<Pick<Query<Data>, "data" | "receivedAt" | "error" | "isStale" | "isPast">> {
  readonly key?: string;
}

/** Calls `load` whenever the JSON of `keyValue` changes, after each action, and at an interval unless updates are paused. */
export function useQuery<Data>(
  keyValue: unknown,
  load: (signal: AbortSignal) => Promise<Data>,
  { intervalMs = DEFAULT_INTERVAL_MS, isPast = false, refresh }: QueryOptions = {},
): Query<Data> {
  const key = JSON.stringify([keyValue]);
  const providedRefresh = useContext(RefreshContext);
  const { isPaused, refreshCount } = refresh ?? providedRefresh;
  const [state, setState] = useState<QueryState<Data>>({});
  const lastPoll = useRef(Promise.resolve());
  const latest = useRef({ load, isPaused });
  latest.current = { load, isPaused };

  useEffect(() => {
    const stop = new AbortController();
    let [isCurrent, hasData] = [true, false];
    let timer: number | undefined;
    const poll = async (): Promise<void> => {
      if (!isCurrent) return;
      const startedAt = performance.now();
      let delayMs = isPast ? null : intervalMs;
      const markStale = (): void => setState((old) => (old.key === key ? { ...old, isStale: true } : old));
      const staleTimer = setTimeout(markStale, STALE_AFTER_MS);
      try {
        const signal = isPast ? stop.signal : AbortSignal.any([stop.signal, AbortSignal.timeout(TIMEOUT_MS)]);
        const data = await latest.current.load(signal);
        if (hasData && latest.current.isPaused) setState((old) => ({ ...old, error: undefined, isStale: false }));
        else setState({ key, data, receivedAt: Date.now(), isPast });
        hasData = true;
      } catch (thrown) {
        const error = thrown as ApiError;
        if (isCurrent) setState((old) => (old.key === key ? { ...old, error, isStale: true } : { key, error, isPast }));
        delayMs = RETRY_MS;
      }
      clearTimeout(staleTimer);
      if (isCurrent && delayMs !== null)
        schedulePoll(Math.max(delayMs, Math.min(RETRY_MS, performance.now() - startedAt)));
    };
    const enqueuePoll = (): void => void (lastPoll.current = lastPoll.current.then(poll));
    const schedulePoll = (delayMs: number): void => {
      const isSuspended = (): boolean => document.hidden || (hasData && latest.current.isPaused);
      timer = window.setTimeout(() => (isSuspended() ? schedulePoll(SUPERSEDED_GRACE_MS) : enqueuePoll()), delayMs);
    };
    enqueuePoll();
    return () => {
      isCurrent = false;
      clearTimeout(timer);
      setTimeout(() => stop.abort(), SUPERSEDED_GRACE_MS);
    };
  }, [key, intervalMs, isPast, refreshCount]);

  const isLoading = state.key !== key;
  return {
    data: state.data,
    receivedAt: state.receivedAt,
    error: isLoading ? undefined : state.error,
    isLoading,
    isStale: state.data !== undefined && state.isStale === true,
    isPast: state.isPast ?? isPast,
  };
}

/** Polls a query operation of the selected pool. It always reads the current state. */
export function useOperation<Name extends OperationName>(
  operation: Name,
  fields: Fields<Name>,
  options?: QueryOptions,
): Query<Result<Name>> {
  const path = `v1/pools/${useViewContext().pool}/${operation}`;
  return useQuery([path, fields], (signal) => getJson(path, fields, signal), options);
}

/** When the data of `query` arrived, by the controller's clock. Its ages are computed from this. */
export function useResponseTime({ receivedAt = Date.now() }: Query<unknown>): number {
  return receivedAt + useViewContext().clockOffsetMs;
}

/**
 * Reads a list that only grows. `loadMore` extends the last result, at once while that `hasMore` and then at the
 * interval. To start again, give the component another `key`.
 */
export function useIncrementalQuery<Data extends { readonly hasMore: boolean }>(
  keyValue: unknown,
  loadMore: (previous: Data | undefined, signal: AbortSignal) => Promise<Data>,
  options: QueryOptions,
): Query<Data> {
  const progress = useRef<{ data?: Data; stepCount: number }>({ stepCount: 0 });
  const load = async (signal: AbortSignal): Promise<Data> => {
    const data = await loadMore(progress.current.data, signal);
    progress.current = { data, stepCount: progress.current.stepCount + Number(data.hasMore) };
    return data;
  };
  return useQuery([keyValue, progress.current.stepCount], load, options);
}
