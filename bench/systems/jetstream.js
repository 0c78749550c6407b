// A work queue on a stream in files. The server acknowledges before it syncs, so this one can lose work in a power cut.
import { AckPolicy, jetstream, jetstreamManager, RetentionPolicy } from "@nats-io/jetstream";
import { connect } from "@nats-io/transport-node";

export async function createProducer(address) {
  const connection = await connect({ ...address, noAsyncTraces: true });
  const manager = await jetstreamManager(connection);
  await manager.streams.add({ name: "bench", subjects: ["jobs.*"], retention: RetentionPolicy.Workqueue });
  await manager.consumers.add("bench", { durable_name: "workers", ack_policy: AckPolicy.Explicit });
  const stream = jetstream(connection);
  return { submit: (tenant, input) => stream.publish(`jobs.${tenant}`, Buffer.from(JSON.stringify(input))) };
}

export async function createConsumer(address, { slots }, work) {
  const connection = await connect({ ...address, noAsyncTraces: true });
  const workers = await jetstream(connection).consumers.get("bench", "workers");
  const prefetched = [];
  let free = slots;
  let acknowledged = 0;
  async function fillSlot() {
    free -= 1;
    for (let message; (message = prefetched.shift()) !== undefined; acknowledged += 1) {
      work(message.json());
      await message.ackAck();
    }
    free += 1;
  }
  await workers.consume({
    max_messages: 1_000,
    callback(message) {
      prefetched.push(message);
      if (free > 0) void fillSlot();
    },
  });
  return { isAcknowledged: (count) => acknowledged >= count };
}
