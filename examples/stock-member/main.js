// Adds `input.add` to a total in the instance's state, and then waits for `input.waitMs`.
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { runMember } from "./member.js";

const [pool = "counting", memberId = `stock-${randomUUID()}`] = process.argv.slice(2);
const shutdown = new AbortController();
for (const signal of ["SIGINT", "SIGTERM"]) process.once(signal, () => shutdown.abort());

async function work({ executionId, input, signal, getState, commit }) {
  const { add = 1, waitMs = 0 } = input ?? {};
  if (typeof add !== "number") throw new Error("add must be a number");
  // Work runs at least once, so a second attempt must not add again.
  if ((await getState("last")) !== executionId) {
    await commit({ state: { total: String(Number(await getState("total")) + add), last: executionId } });
  }
  console.log(`added for ${executionId}`);
  await sleep(waitMs, undefined, { signal });
  return { total: Number(await getState("total")) };
}

const { LEASEHOLD_NATS_URL: servers, LEASEHOLD_NATS_TOKEN: token } = process.env;
try {
  await runMember({ servers, token, pool, memberId, work, shutdown: shutdown.signal });
} catch (error) {
  console.error(`${error.code}: ${error.message}`);
  process.exit(1);
}
