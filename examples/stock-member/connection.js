// One process's requests and pushes: "Subjects" and "Requests and replies" in docs/reference/protocol.md.
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { connect } from "@nats-io/transport-node";

const ATTEMPT_TIMEOUT_MS = 1_000;
const RETRY_DELAY_MS = 100;

function encodeSubjectToken(value) {
  const escapeByte = (byte) => `%${byte.toString(16).toUpperCase().padStart(2, "0")}`;
  return value.replace(/[^A-Za-z0-9_-]/gu, (character) => [...Buffer.from(character)].map(escapeByte).join(""));
}

export async function openConnection({ servers, token, pool, memberId }, { onPush, onReconnect }) {
  const incarnation = randomUUID();
  const encodedId = encodeSubjectToken(memberId);
  const inboxPrefix = `leasehold.inbox.member.${pool}.${encodedId}`;
  const nats = await connect({
    servers,
    token,
    inboxPrefix,
    maxReconnectAttempts: -1,
    reconnectTimeWait: RETRY_DELAY_MS,
  });
  nats.subscribe(`leasehold.v1.${pool}.push.${encodedId}`, {
    callback(error, message) {
      if (error) throw error;
      for (const push of message.json()) if (push.incarnation === incarnation) onPush(push);
    },
  });
  void (async () => {
    for await (const { type } of nats.status()) if (type === "reconnect") onReconnect();
  })();

  /** Makes one attempt. A timeout is returned as `unavailable`, because the caller handles both alike. */
  async function sendRequest(op, fields, timeout = ATTEMPT_TIMEOUT_MS, correlationId = randomUUID()) {
    const request = JSON.stringify({ correlationId, op, incarnation, ...fields });
    try {
      return (await nats.request(`leasehold.v1.${pool}.member.${encodedId}`, request, { timeout })).json();
    } catch (error) {
      const code = error.code === "MAX_PAYLOAD_EXCEEDED" ? "too_large" : "unavailable";
      return { ok: false, error: { code, message: error.message } };
    }
  }

  /** Retries with the same `correlationId` until the request succeeds or fails with a non-transient code. */
  async function sendWithRetry(op, fields) {
    const correlationId = randomUUID();
    for (;;) {
      const reply = await sendRequest(op, fields, ATTEMPT_TIMEOUT_MS, correlationId);
      if (reply.ok || !["unavailable", "overloaded", "ledger_damaged"].includes(reply.error.code)) return reply;
      await sleep(RETRY_DELAY_MS);
    }
  }

  return { sendRequest, sendWithRetry, close: () => nats.close() };
}
