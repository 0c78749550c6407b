// A member with one slot: "Writing a member" in docs/reference/protocol.md, section by section.
import { EventEmitter, once } from "node:events";
import { openConnection } from "./connection.js";

const MAX_OUTPUT_BYTES = 512 * 1024;
const MAX_MESSAGE_CHARS = 8_192;
const MAX_TIMER_MS = 2 ** 31 - 1;
const REREGISTER_CODES = ["controller_changed", "not_registered", "declared_dead", "pool_not_found"];
const TRANSIENT_CODES = ["unavailable", "overloaded", "ledger_damaged"];

const createError = ({ code, message }) => Object.assign(new Error(message), { code });
const getPosition = ({ cursor = ":0" }) => Number(cursor.split(":")[1]);
const setTimer = (ms, callback) => setTimeout(() => callback(), Math.min(ms, MAX_TIMER_MS)).unref();

/** Resolves when the member has drained and left. Aborting `shutdown` drains it. */
export async function runMember({ work, shutdown, ...options }) {
  const emitter = new EventEmitter();
  const pendingReleases = new Set();
  let activeLease;
  let highestToken = 0;
  let drainReason = null;
  let needsRegistration = true;
  let isHeartbeatDue = false;
  let fencingDeadline = 0;
  let lastResponse = { heartbeatMs: 250, memberTimeoutMs: 0 };

  const isFenced = () => needsRegistration || performance.now() >= fencingDeadline;
  const abortLease = (token, reason) => activeLease?.token === token && activeLease.controller.abort(reason);

  function requestHeartbeat() {
    isHeartbeatDue = true;
    emitter.emit("heartbeatDue");
  }

  function requestRegistration() {
    needsRegistration = true;
    requestHeartbeat();
  }

  function markLeaseLost(token) {
    if (activeLease?.token === token) activeLease.isLost = true;
    abortLease(token, "lost");
  }

  function startDrain(reason, deadlineMs) {
    if (typeof deadlineMs === "number") setTimer(deadlineMs, () => activeLease?.controller.abort("deadline"));
    if (drainReason === null) requestHeartbeat();
    drainReason ??= reason;
  }

  function handlePush(push) {
    const isCurrent = push.epoch === lastResponse.epoch && getPosition(push) >= getPosition(lastResponse);
    if (push.op === "lease" && isCurrent) acceptGrant(push.lease);
    if (push.op === "interrupt") abortLease(push.token, "interrupted");
    if (push.op === "drain") startDrain(push.reason, push.deadlineMs);
    if (push.op === "check") requestHeartbeat();
  }

  function acceptGrant(grant) {
    const { token } = grant;
    if (isFenced() || activeLease?.token === token || pendingReleases.has(token)) return;
    const isStale = token <= highestToken;
    highestToken = Math.max(highestToken, token);
    if (isStale || drainReason !== null) void releaseLease(token, { outcome: "returned" });
    else if (activeLease !== undefined) void releaseLease(token, { outcome: "refused" });
    else void runLease(grant);
  }

  async function sendLeaseRequest(lease, op, fields) {
    for (;;) {
      if (lease.isLost) throw createError({ code: "lease_lost", message: "the lease has ended" });
      if (isFenced()) {
        await once(emitter, "heartbeatResponse");
        continue;
      }
      const reply = await connection.sendWithRetry(op, { token: lease.token, epoch: lastResponse.epoch, ...fields });
      if (reply.ok) return reply.result;
      if (reply.error.code === "lease_lost") markLeaseLost(lease.token);
      else if (REREGISTER_CODES.includes(reply.error.code)) requestRegistration();
      else throw createError(reply.error);
    }
  }

  async function runLease(grant) {
    const lease = (activeLease = { token: grant.token, controller: new AbortController(), isLost: false });
    const { signal } = lease.controller;
    const ttlTimer = setTimer(grant.ttlMs, () => {
      startDrain("a lease ran past its TTL");
      abortLease(lease.token, "expired");
    });
    let sequence = 0;
    // The work awaits each call before it makes the next.
    const getState = async (name) => (await sendLeaseRequest(lease, "getState", { name })).value;
    const commit = (changes) => sendLeaseRequest(lease, "commit", { ...changes, sequence: ++sequence });

    const startedAt = performance.now();
    let leaseEnd;
    try {
      const output = await work({ ...grant, signal, getState, commit });
      if (Buffer.byteLength(JSON.stringify(output ?? null)) > MAX_OUTPUT_BYTES)
        throw new Error(`output exceeds ${MAX_OUTPUT_BYTES} bytes`);
      leaseEnd = { outcome: "completed", output };
    } catch (error) {
      const message = String(error?.message ?? error).slice(0, MAX_MESSAGE_CHARS);
      leaseEnd = { outcome: "failed", error: { code: "work_failed", message } };
    }
    if (signal.aborted && signal.reason !== "interrupted") {
      leaseEnd = { outcome: signal.reason === "expired" ? "expired" : "returned" };
    }
    clearTimeout(ttlTimer);
    activeLease = undefined;
    await releaseLease(lease.token, { ...leaseEnd, workMs: Math.round(performance.now() - startedAt) });
  }

  async function releaseLease(token, leaseEnd) {
    pendingReleases.add(token);
    const reply = await connection.sendWithRetry("release", { token, drainReason, ...leaseEnd });
    pendingReleases.delete(token);
    if (reply.result?.next) acceptGrant(reply.result.next);
    if (!reply.ok || drainReason !== null) requestHeartbeat();
  }

  /** Registers, resumes or sends a heartbeat. Only one is in flight, so responses cannot be reordered. */
  async function sendHeartbeat() {
    const liveTokens = activeLease === undefined || activeLease.isLost ? [] : [activeLease.token];
    const busy = activeLease === undefined ? [] : [options.memberId];
    const fields = {
      leases: [...liveTokens, ...pendingReleases],
      busy,
      drainReason,
      timeoutMs: lastResponse.memberTimeoutMs,
    };
    const isRegistering = needsRegistration;
    // The next heartbeat waits for this one, so the timeout must be well below `memberTimeoutMs`.
    const heartbeatTimeoutMs = Math.min(Math.max(lastResponse.heartbeatMs, 1_000), lastResponse.memberTimeoutMs / 3);
    const sentAt = performance.now();
    const reply = isRegistering
      ? await connection.sendRequest(liveTokens.length > 0 ? "resume" : "register", { ...fields, highestToken })
      : await connection.sendRequest("heartbeat", { ...fields, epoch: lastResponse.epoch }, heartbeatTimeoutMs);
    if (!reply.ok) {
      const { code } = reply.error;
      if (!isRegistering && REREGISTER_CODES.includes(code)) requestRegistration();
      else if (code === "superseded" || code === "closed" || (isRegistering && !TRANSIENT_CODES.includes(code)))
        throw createError(reply.error);
      return;
    }
    reply.result.lost.forEach(markLeaseLost);
    lastResponse = reply.result;
    fencingDeadline = sentAt + Math.min(lastResponse.memberTimeoutMs, fields.timeoutMs || Infinity);
    if (isRegistering) {
      needsRegistration = false;
      // Grants pushed during registration were ignored. The next heartbeat response includes them.
      requestHeartbeat();
    }
    if (lastResponse.drainReason !== null) startDrain(lastResponse.drainReason, lastResponse.drainDeadlineMs);
    lastResponse.grants.forEach(acceptGrant);
    for (const token of lastResponse.stop) abortLease(token, "interrupted");
    emitter.emit("heartbeatResponse");
  }

  const connection = await openConnection(options, { onPush: handlePush, onReconnect: requestRegistration });
  shutdown.addEventListener("abort", () => startDrain("shutting down"));
  const isDrained = () => drainReason !== null && activeLease === undefined && pendingReleases.size === 0;
  try {
    while (!isDrained()) {
      isHeartbeatDue = false;
      const timer = setTimer(lastResponse.heartbeatMs, requestHeartbeat);
      await sendHeartbeat();
      if (!isHeartbeatDue) await once(emitter, "heartbeatDue");
      clearTimeout(timer);
    }
    await connection.sendRequest("leave", {});
  } finally {
    markLeaseLost(activeLease?.token ?? 0);
    await connection.close();
  }
}
