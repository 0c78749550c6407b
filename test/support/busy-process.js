// A member or worker whose code blocks the event loop for `blockMs`, or indefinitely.
import { writeSync } from "node:fs";
import { startMember, startWorker } from "leasehold/member";

const [role, id] = process.argv.slice(2);
const writeLine = (line) => writeSync(1, `${line}\n`);

function blockEventLoop(ms = Infinity) {
  writeLine("blocking");
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);
}

async function work(lease) {
  if (lease.input.extendMs) await lease.extend(lease.input.extendMs);
  blockEventLoop(lease.input.blockMs);
  const { isFenced } = handle;
  const write = await lease.state.set("writer", id).catch((error) => error.code);
  writeLine(`write ${write ?? "ok"}`);
  return { isFenced, write: write ?? "ok" };
}

process.on("worker", () => writeLine("thread"));
let handle = {};
if (role === "member") handle = await startMember({ pool: "etl", memberId: id, work });
else handle = await startWorker({ pool: "etl", workerId: id, run: () => blockEventLoop() });
writeLine("ready");
await handle.closed();
