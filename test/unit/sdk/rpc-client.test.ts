import { expect, onTestFinished, test } from "vitest";
import { HISTORY_MISSING, TransientRejection } from "../../../src/domain/history.ts";
import { systemClock } from "../../../src/platform/clock.ts";
import { systemRandom } from "../../../src/platform/random.ts";
import type { Message, Transport } from "../../../src/platform/transport.ts";
import { DEFAULT_REQUEST_TIMEOUT_MS, RpcClient } from "../../../src/sdk/rpc/rpc-client.ts";

const REJECTION_COUNT = 10;

/** Each reply takes a third of the default timeout. Only the one after `REJECTION_COUNT` rejections is a success. */
function createClient(error: TransientRejection, timeoutMs?: number) {
  let [now, replyCount] = [0, 0];
  let onMessage: (message: Message) => void;
  const transport: Transport = {
    maxPayloadBytes: 1024 * 1024,
    publish(_subject, text, subject = "") {
      now += DEFAULT_REQUEST_TIMEOUT_MS / 3;
      const outcome = ++replyCount > REJECTION_COUNT ? { ok: true, result: "done" } : { ok: false, error };
      const data = Buffer.from(JSON.stringify({ correlationId: JSON.parse(text).correlationId, ...outcome }));
      queueMicrotask(() => onMessage({ subject, reply: "", data, isNoResponders: false }));
    },
    subscribe(_subject, listener) {
      onMessage = listener;
      return () => {};
    },
    onStatus: () => () => {},
    flush: async () => {},
    close: async () => {},
  };
  const setTimer = (delayMs: number, callback: () => void) =>
    systemClock.setTimer(0, () => {
      now += delayMs;
      callback();
    });
  const clock = { ...systemClock, monotonicMs: () => now, setTimer };
  const client = new RpcClient(
    { transport, clock, random: systemRandom },
    { subject: "s", inboxPrefix: "i", timeoutMs },
  );
  onTestFinished(() => client.close());
  return client;
}

test("with the default timeout, a call waits for as long as the controller is indexing", async () => {
  expect(await createClient(HISTORY_MISSING).callUntyped("submit", {})).toBe("done");
});

test.for([
  ["another transient rejection", new TransientRejection("no ledger"), undefined, undefined],
  ["indexing and the client's own timeout", HISTORY_MISSING, DEFAULT_REQUEST_TIMEOUT_MS, undefined],
  ["indexing and its own timeout", HISTORY_MISSING, undefined, DEFAULT_REQUEST_TIMEOUT_MS],
] as const)("with %s, a call times out", async ([, error, clientTimeoutMs, timeoutMs]) => {
  await expect(createClient(error, clientTimeoutMs).callUntyped("submit", {}, { timeoutMs })).rejects.toMatchObject({
    code: "unavailable",
    message: `submit timed out after ${DEFAULT_REQUEST_TIMEOUT_MS} ms: ${error.message}`,
  });
});
