// A member or worker for the chaos run. It appends each action and acknowledgement to a journal synchronously, so the
// journal survives `kill -9`.
import { appendFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { startMember, startWorker } from "leasehold/member";

const [role, id, journal] = process.argv.slice(2);
const POLL_MS = 400;

/** Monotonic microseconds, comparable across the processes of one machine. */
const getTimeUs = () => Number(process.hrtime.bigint() / 1_000n);

function appendEntry(action, { token, tenantId, executionId, containerId }, fields) {
  const line = {
    action,
    at: getTimeUs(),
    pid: process.pid,
    id,
    token,
    tenantId,
    name: executionId ?? containerId,
    ...fields,
  };
  appendFileSync(journal, `${JSON.stringify(line)}\n`);
}

/** The time is read first: the process may be stopped between any two statements. */
function recordIfUnfenced(lease) {
  const at = getTimeUs();
  if (handle?.isFenced === false && !lease.signal.aborted) appendEntry("own", lease, { at });
}

/** Increments a counter, which has no gap or duplicate only if two holders never interleave their writes. */
async function incrementCounter(lease, submit) {
  const value = String(Number(await lease.state.get("count")) + 1);
  await lease.commit({ state: { count: value }, submit: submit?.(value) });
  appendEntry("write", lease, { value });
  recordIfUnfenced(lease);
}

const tenancy = {
  name: "tenancy",
  enter: (lease) => appendEntry("enter", lease),
  async leave(lease) {
    // Long enough for the next tenant to enter, if the release did not wait for `leave`.
    await sleep(10);
    appendEntry("leave", lease);
  },
};

async function work(lease) {
  const { workMs = 0, failsOnce } = lease.input;
  await sleep(workMs);
  recordIfUnfenced(lease);
  if (lease.instance !== null) await incrementCounter(lease);
  if (failsOnce && lease.attempt === 1) throw new Error("the first attempt fails");
  return lease.token;
}

async function run(container) {
  while (!container.signal.aborted) {
    recordIfUnfenced(container);
    await incrementCounter(container, (row) => [{ pipeline: "row", input: { source: container.containerId, row } }]);
    await sleep(POLL_MS);
  }
}

const commonOptions = { pool: "etl", participants: [tenancy], requestTimeoutMs: 3_000 };
let handle;
handle = await (role === "member"
  ? startMember({ ...commonOptions, memberId: id, work })
  : startWorker({ ...commonOptions, workerId: id, run }));
console.log("ready");
console.error(`closed: ${await handle.closed()}`);
