// Leasehold with its ledger in PostgreSQL, beside graphile-worker on a server with the same settings.
import { startActors } from "../harness/cycles.js";
import { measureInterleaved } from "../harness/figures.js";
import { withEnvironment } from "../harness/processes.js";
import { servers, startLeasehold } from "../harness/servers.js";

async function measureSystem(environment, system, options) {
  const url = await servers.graphile(environment);
  const address =
    system === "graphile" ? url : (await startLeasehold(environment, { env: { LEASEHOLD_LEDGER: url } })).address;
  return (await startActors(environment, system, address, options)).measureWarmCycle();
}

export async function postgres(rounds) {
  const variants = { graphile: ["graphile"], leasehold: ["leasehold"], pools: ["leasehold", { poolCount: 16 }] };
  const { graphile, leasehold, pools } = await measureInterleaved(rounds, Object.keys(variants), (name) =>
    withEnvironment((environment) => measureSystem(environment, ...variants[name])),
  );
  const row = { unit: "cycles/s", other: graphile.rate, otherName: "graphile-worker" };
  return [
    { ...row, name: "64 slots on PostgreSQL", ours: leasehold.rate, atLeast: 0.8, aim: 1.5 },
    { ...row, name: "16 pools of 4 slots on PostgreSQL", ours: pools.rate },
  ];
}
