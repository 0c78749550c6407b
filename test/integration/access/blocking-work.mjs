// Work that blocks its event loop, so that only the heartbeat thread can keep its lease.
export default {
  work({ input }) {
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, input.blockMs);
    return Object.keys(process.env).filter((name) => name.startsWith("LEASEHOLD_NATS"));
  },
};
