import { connect } from "@nats-io/transport-node";
import { onTestFinished } from "vitest";

export const ADMIN_SUBJECT = "leasehold.v1.etl.admin";

/** The plain NATS client, as a program without the SDK uses it. Strings and bytes are sent unchanged. */
export async function connectPlainClient(connection: { servers: string; token: string }, inboxPrefix?: string) {
  const nats = await connect({ ...connection, inboxPrefix });
  onTestFinished(() => nats.close());
  const encodeBody = (body: unknown) =>
    body instanceof Uint8Array ? body : Buffer.from(typeof body === "string" ? body : JSON.stringify(body));
  const request = (body: unknown, subject = ADMIN_SUBJECT) =>
    nats.request(subject, encodeBody(body), { timeout: 30_000 });
  return {
    nats,
    request,
    requestJson: async (body: unknown, subject?: string) => (await request(body, subject)).json<any>(),
    publish: (subject: string, body: unknown) => nats.publish(subject, encodeBody(body)),
  };
}
