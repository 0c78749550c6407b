// A plain NATS client that keeps far more requests pending than the controller admits, until it is killed. It prints
// the first occurrence of each reply code for each flood.
import { connect, createInbox } from "@nats-io/transport-node";

const { LEASEHOLD_NATS_URL: servers, LEASEHOLD_NATS_TOKEN: token } = process.env;
const MAX_PENDING_REQUESTS = 60_000;
const REFILL_INTERVAL_MS = 1_000;

const nats = await connect({ servers, token });

for (const { name, subject, inboxPrefix, request, requestsPerMessage } of JSON.parse(process.argv[2])) {
  const inbox = createInbox(inboxPrefix);
  const body = JSON.stringify(Array(requestsPerMessage).fill({ correlationId: name, ...request }));
  const seenCodes = new Set();
  let [sentCount, replyCount] = [0, 0];
  nats.subscribe(`${inbox}.*`, {
    callback(_, message) {
      replyCount += 1;
      for (const { error } of message.json()) {
        const code = error?.code ?? "accepted";
        if (!seenCodes.has(code)) console.log(`${name}: ${code}`);
        seenCodes.add(code);
      }
    },
  });
  // The interval leaves CPU time for other tests.
  (function refillRequests() {
    while ((sentCount - replyCount) * requestsPerMessage < MAX_PENDING_REQUESTS)
      nats.publish(subject, body, { reply: `${inbox}.${sentCount++}` });
    setTimeout(refillRequests, REFILL_INTERVAL_MS);
  })();
}
