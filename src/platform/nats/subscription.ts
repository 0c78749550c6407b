// A subscription that recovers from a denial. When a configuration reload revokes a permission, the broker removes the
// subscription and nats.js drops it, also for later reconnects. So it is resent until the broker accepts it.
import type { Msg, NatsConnection, Subscription } from "@nats-io/transport-node";
import { getBackoffMs, sleep, systemClock } from "../clock.ts";
import type { Cancel } from "../clock.ts";
import type { TransportStatus } from "../transport.ts";

const FIRST_RETRY_MS = 100;
/** The broker logs each denied attempt. */
const MAX_RETRY_MS = 2_000;

export interface SubscriptionListener {
  readonly onMessage: (message: Msg) => void;
  readonly onStatus: (status: TransportStatus) => void;
  /** Aborts when the connection closes. */
  readonly closeSignal: AbortSignal;
}

export function subscribeWithRetry(
  connection: NatsConnection,
  subject: string,
  listener: SubscriptionListener,
): Cancel {
  const { onMessage, onStatus, closeSignal } = listener;
  let retryController: AbortController | undefined;
  let isDenied = false;
  let subscription = sendSubscription();

  function sendSubscription(): Subscription {
    isDenied = false;
    return connection.subscribe(subject, {
      callback(error, message) {
        if (error === null) return onMessage(message);
        isDenied = true;
        if (retryController !== undefined) return;
        retryController = new AbortController();
        void retryUntilAccepted(AbortSignal.any([closeSignal, retryController.signal]));
        onStatus({ type: "forbidden", operation: "subscription", subject });
      },
    });
  }

  async function retryUntilAccepted(signal: AbortSignal): Promise<void> {
    for (let attempt = 1; ; attempt += 1) {
      await sleep(systemClock, getBackoffMs(attempt, FIRST_RETRY_MS, MAX_RETRY_MS), signal);
      if (signal.aborted || connection.isClosed()) break;
      if (isDenied) subscription = sendSubscription();
      // A denial arrives before the end of the round trip, which fails if the connection is lost.
      const isFlushed = await connection.flush().then(
        () => true,
        () => false,
      );
      if (isFlushed && !isDenied) break;
    }
    retryController = undefined;
    if (!closeSignal.aborted) onStatus({ type: "denial_ended", subject });
  }

  return () => {
    retryController?.abort();
    subscription.unsubscribe();
  };
}
