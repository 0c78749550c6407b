import { expect, test } from "vitest";
import { startRig } from "../../support/rig.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";

test("once a reply is full, the message's further pages are not built, and each can be requested alone", async () => {
  const { broker, pool } = await startRig();
  await Promise.all(Array.from({ length: 2_000 }, () => pool.submit({ tenantId: "a", pipeline: "p".repeat(250) })));
  const { requestJson } = await connectPlainClient(broker.connection);
  const subject = `leasehold.v1.${pool.name}.admin`;
  const large = Array.from({ length: 16 }, (_, index) => ({ correlationId: `c${index}`, op: "queue", limit: 2_000 }));
  const small = { correlationId: "small", op: "queue", limit: 1 };

  const replies = await requestJson([...large, small, { correlationId: "info", op: "demand" }], subject);
  expect(replies.slice(-2)).toMatchObject([{ error: { code: "reply_too_large" } }, { ok: true }]);
  expect(replies.some(({ result }: any) => result?.entries?.length > 1_000)).toBe(true);
  expect((await requestJson(small, subject)).result.entries).toHaveLength(1);
});
