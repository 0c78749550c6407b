// The heartbeat thread. It loads NATS, connects and sends heartbeats only once the main thread's heartbeats are late.
import { parentPort, workerData } from "node:worker_threads";
import type { RpcClient } from "../rpc/rpc-client.ts";
import { sleep, systemClock } from "../../platform/clock.ts";
import { createAuthenticatorProxy } from "../../platform/nats/authenticator-proxy.ts";
import { FENCE_DEADLINE, HEARTBEAT_MS, LEASE_DEADLINE, TICKED_AT, TIMEOUT_MS } from "./heartbeat-thread.ts";
import type { HeartbeatThreadData } from "./heartbeat-thread.ts";

/** The main thread counts as blocked when its heartbeat is this many intervals old. */
const LATE_AFTER_INTERVALS = 1.25;
/** Bounds each sleep, because `heartbeatMs` may be reduced at any time. */
const MAX_SLEEP_MS = 250;

const { times, connection, authenticatorChannel, pool, processId, incarnation } = workerData as HeartbeatThreadData;
let connecting: Promise<RpcClient> | undefined;

async function connect(): Promise<RpcClient> {
  const [{ RpcClient }, { startWithConnection }] = await Promise.all([
    import("../rpc/rpc-client.ts"),
    import("../../platform/nats/nats.ts"),
  ]);
  const options = {
    ...connection,
    authenticator: authenticatorChannel && createAuthenticatorProxy(authenticatorChannel),
  };
  return startWithConnection(options, (runtime) => RpcClient.createForProcess(runtime, pool, processId));
}

async function ensureConnected(): Promise<RpcClient | undefined> {
  try {
    return await (connecting ??= connect());
  } catch (cause) {
    connecting = undefined;
    parentPort!.postMessage(new Error(`the heartbeat thread cannot connect: ${(cause as Error).message}`));
    return undefined;
  }
}

/** Omits `leases`, so the response has no lease statuses: only the main thread could apply them. */
async function sendHeartbeat(): Promise<void> {
  const rpcClient = await ensureConnected();
  if (rpcClient === undefined) return;
  const timeoutMs = times[TIMEOUT_MS];
  const sentAt = systemClock.monotonicMs();
  const options = { isUrgent: true, isSingleAttempt: true, timeoutMs };
  const response = await rpcClient.call("heartbeat", { incarnation, timeoutMs }, options).catch(() => undefined);
  if (response === undefined) return;
  times[FENCE_DEADLINE] = Math.max(times[FENCE_DEADLINE], sentAt + Math.min(timeoutMs, response.memberTimeoutMs));
}

if (authenticatorChannel !== undefined && (await ensureConnected())) parentPort!.postMessage(null);

for (let nextHeartbeatAt = 0; ; await sleep(systemClock, Math.min(MAX_SLEEP_MS, times[HEARTBEAT_MS] / 4 || Infinity))) {
  const now = systemClock.monotonicMs();
  const isLate = now - times[TICKED_AT] > times[HEARTBEAT_MS] * LATE_AFTER_INTERVALS;
  if (!isLate || now >= times[LEASE_DEADLINE] || now < nextHeartbeatAt) continue;
  nextHeartbeatAt = now + times[HEARTBEAT_MS];
  void sendHeartbeat();
}
