import { spawn } from "node:child_process";
import { appendFileSync, existsSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { runOutsideLease } from "leasehold/member";

const retainedBuffers = [];
const blockEventLoop = () => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0);

export default (values) => {
  const pipelines = {
    pid: () => process.pid,
    values: () => ({ pid: process.pid, keys: Object.keys(values), passwordLength: values.password?.length }),
    variable: ({ input }) => process.env[input] ?? null,
    async advance({ state }) {
      const cursor = Number(await state.get("cursor")) + 1;
      await state.set("cursor", String(cursor));
      return { pid: process.pid, cursor };
    },
    /** Waits until the file `input.gate` exists. */
    async wait({ input, signal }) {
      while (!existsSync(input.gate)) await sleep(20, undefined, { signal });
      return process.pid;
    },
    block: ({ attempt }) => (attempt === 1 ? blockEventLoop() : process.pid),
    ignore: ({ attempt }) => (attempt === 1 ? new Promise(() => {}) : process.pid),
    subprocess: () => runOutsideLease(() => spawn("sleep", ["60"], { stdio: "ignore", detached: true }).pid),
    hoard: () => retainedBuffers.push(Buffer.alloc(200 * 2 ** 20, 1)) && process.pid,
    exit: () => process.exit(0),
    quote() {
      throw new Error(`login failed for postgres://app:${encodeURIComponent(values.password)}@db`);
    },
    uncaught() {
      setImmediate(() => {
        throw Object.assign(new Error(`lost ${values.password}`), { config: values });
      });
    },
  };
  return {
    participants: [
      {
        name: "db",
        enter({ tenantId, input }) {
          if (input?.journal) appendFileSync(input.journal, `${process.pid} ${tenantId}\n`);
        },
        leave({ input }) {
          if (input?.failLeave) throw new Error(`cannot log out with ${values.password}`);
        },
      },
    ],
    work(lease) {
      if (lease.input?.announce) console.log(`began ${lease.pipeline}`);
      return pipelines[lease.pipeline](lease);
    },
  };
};
