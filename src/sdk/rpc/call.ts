// A call from its creation until it is settled, and the links that keep the submits of one tick in order.
export interface CallOptions {
  readonly timeoutMs?: number | undefined;
  /** Sends the call immediately, unbatched and outside the window. */
  readonly isUrgent?: boolean | undefined;
  /** Disables retries, for a request that the caller sends periodically. */
  readonly isSingleAttempt?: boolean | undefined;
  /** The duration of a long poll. Implies `isUrgent`, because the call would delay the replies of its batch. */
  readonly waitMs?: number | undefined;
  /** A serialized object whose fields are added to the request unchanged. */
  readonly payload?: string | undefined;
  readonly signal?: AbortSignal | undefined;
}

export interface Call {
  readonly id: string;
  /** The number of calls that its client made before it. */
  readonly index: number;
  readonly op: string;
  readonly json: string;
  readonly bytes: number;
  readonly options: CallOptions;
  readonly calledAt: number;
  readonly resolve: (result: never) => void;
  readonly reject: (error: unknown) => void;
  deadline: number;
  attemptCount: number;
  isUnbatched: boolean;
  isInWindow: boolean;
  batch: PendingBatch | undefined;
  lastErrorMessage: string | undefined;
  /** For a submit: its nearest unsettled neighbors among the submits of its tick. */
  previous: Call | undefined;
  next: Call | undefined;
}

/** Calls that wait until `dueAt`, either for the reply to their message or, if `isBackoff`, for their next attempt. */
export interface PendingBatch {
  readonly id: string;
  readonly calls: Call[];
  readonly dueAt: number;
  readonly isBackoff: boolean;
  pendingCount: number;
}

export function isInSequence({ previous, next }: Call): boolean {
  return previous !== undefined || next !== undefined;
}

export function removeFromSequence(call: Call): void {
  const { previous, next } = call;
  if (previous !== undefined) previous.next = next;
  if (next !== undefined) next.previous = previous;
  call.previous = call.next = undefined;
}

/**
 * Adds the submits that must be retried with `calls`: the earlier ones that are in a backoff, and all later ones that
 * have been sent, which the controller rejects if it lacks their predecessor. The result is in call order.
 */
export function addSequenceNeighbors(calls: readonly Call[]): Call[] {
  const expanded = new Set<Call>();
  for (let call of calls) {
    if (expanded.has(call)) continue;
    while (call.previous?.batch?.isBackoff) call = call.previous;
    expanded.add(call);
    while (call.next?.isInWindow) expanded.add((call = call.next));
  }
  return [...expanded].sort((a, b) => a.index - b.index);
}
