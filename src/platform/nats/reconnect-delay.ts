// nats.js dials a server only when `Date.now()` is past its last dial plus the reconnect delay, so after the wall clock
// steps back it does not dial until the clock has caught up. These options apply the delay on the monotonic clock.
import type { ConnectionOptions } from "@nats-io/transport-node";
import { systemClock } from "../clock.ts";

type ReconnectOptions = Pick<ConnectionOptions, "reconnectDelayHandler" | "reconnectToServer">;

/** For one connection. A caller's own `reconnectToServer` keeps the client's timing. */
export function createReconnectOptions(options: ConnectionOptions): ReconnectOptions {
  if (options.reconnectToServer !== undefined) return {};
  const { reconnectTimeWait = 0, reconnectDelayHandler } = options;
  const jitterMs = (options.tls ? options.reconnectJitterTLS : options.reconnectJitter) ?? 0;
  const getDelayMs = reconnectDelayHandler ?? ((): number => reconnectTimeWait + Math.random() * jitterMs);
  const lastDialAtMs = new Map<string, number>();
  return {
    // Makes the client's own comparison always pass.
    reconnectDelayHandler: () => -Infinity,
    reconnectToServer([server]) {
      const nowMs = systemClock.monotonicMs();
      const dialAtMs = Math.max(nowMs, (lastDialAtMs.get(server!.listen) ?? -Infinity) + getDelayMs());
      lastDialAtMs.set(server!.listen, dialAtMs);
      return { server: server!, delay: dialAtMs - nowMs };
    },
  };
}
