// A projection of your own: how many runs of each tenant's pipelines ended, and how many of those failed.
import { connect } from "leasehold";

const [poolName = "demo", checkpoint = ".leasehold/failures.checkpoint"] = process.argv.slice(2);
const abortController = new AbortController();
for (const signal of ["SIGINT", "SIGTERM"]) process.once(signal, () => abortController.abort());

const client = await connect();
const updates = client.pool(poolName).project({
  types: ["LeaseReleased", "LeaseExpired", "LeaseLost"],
  initial: () => new Map(),
  evolve(counts, { data: { tenantId, pipeline, status } }) {
    // Any other status means that the execution is retried or was cancelled, or that the lease was a container's.
    if (status !== "completed" && status !== "failed") return;
    const key = JSON.stringify([tenantId, pipeline]);
    if (!counts.has(key)) counts.set(key, { tenantId, pipeline, completed: 0, failed: 0 });
    counts.get(key)[status] += 1;
  },
  checkpoint,
  version: 1,
  follow: true,
  signal: abortController.signal,
});

try {
  for await (const { state, position, isCaughtUp } of updates) {
    if (isCaughtUp) console.log(JSON.stringify({ position, pipelines: [...state.values()] }));
  }
} finally {
  await client.close();
}
