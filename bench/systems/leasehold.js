import { randomUUID } from "node:crypto";

let pool;

const listPoolNames = (count = 1) => Array.from({ length: count }, (_, index) => `bench${index || ""}`);

export async function createProducer(address, { config, fields, hasRandomIds, awaitsResults, poolCount }) {
  const { connect } = await import("../../dist/src/sdk/client/index.js");
  const client = await connect(address);
  const pools = listPoolNames(poolCount).map((name) => client.pool(name));
  for (const each of pools) await each.configure(config);
  [pool] = pools;
  let count = 0;
  const submit = (tenantId, input) =>
    pools[count++ % pools.length].submit({
      tenantId,
      pipeline: "noop",
      input,
      executionId: hasRandomIds ? randomUUID() : undefined,
      ...fields,
    });
  return { submit: awaitsResults ? async (...job) => pool.result(await submit(...job)) : submit };
}

export async function createConsumer(address, { slots, poolCount = 1, maxBatchSize }, work) {
  const { startMember } = await import("../../dist/src/sdk/member-entry.js");
  const members = await Promise.all(
    listPoolNames(poolCount).map((name) =>
      startMember({
        ...address,
        pool: name,
        slots: slots / poolCount,
        maxBatchSize,
        work: (lease) => work(lease.input),
      }),
    ),
  );
  return { isAcknowledged: () => members.every((member) => member.pendingReleaseCount === 0) };
}

export const getHeadPosition = async () => (await pool.info()).position;

let manager;

/** How many events the relay's stream has taken. */
export async function getRelayedPosition(address) {
  const [{ connect }, { jetstreamManager }] = [
    await import("@nats-io/transport-node"),
    await import("@nats-io/jetstream"),
  ];
  manager ??= await jetstreamManager(await connect(address));
  return (await manager.streams.info("LEASEHOLD_EVENTS_bench")).state.last_seq;
}

const releasesSeen = [];

export async function subscribe(address, count) {
  const { connect } = await import("../../dist/src/sdk/client/index.js");
  const follow = async (client, index) => {
    releasesSeen[index] = 0;
    for await (const { type } of client.pool("bench").events({ follow: true })) {
      if (type === "LeaseReleased") releasesSeen[index] += 1;
    }
  };
  for (let index = 0; index < count; index += 1) void follow(await connect(address), index);
}

/** By the subscriber that is furthest behind. */
export const getReceivedCount = () => Math.min(...releasesSeen);
