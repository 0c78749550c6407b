// A member process. `sync` reads five pages and is interrupted after the third; `hold` runs until it is stopped.
import { once } from "node:events";
import { RetryAfter, startMember } from "leasehold/member";

async function readPages(lease) {
  for (let page = Number(await lease.state.get("cursor")); page < 5; page += 1) {
    await lease.state.set("cursor", String(page + 1));
    if (page !== 2 || lease.attempt > 1) continue;
    const { interruption } = lease.input;
    if (interruption === "yield") return lease.yield();
    if (interruption === "RetryAfter") throw new RetryAfter(300);
    if (interruption === "failure") throw new Error("the page failed");
    if (interruption === "crash") process.exit(1);
  }
  await lease.state.set("cursor", null);
}

await startMember({
  pool: "etl",
  work(lease) {
    if (lease.pipeline === "sync") return readPages(lease);
    return lease.pipeline === "hold" && lease.attempt === 1 ? once(lease.signal, "abort") : undefined;
  },
});
console.log("ready");
