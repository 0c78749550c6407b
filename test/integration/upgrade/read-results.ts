// The queries whose results the fixtures' `answers.json` files record.
import type { Pool } from "leasehold";

const TENANT_IDS = ["acme", "zeta"];

export const projectionOptions = {
  types: ["ExecutionQueued"] as const,
  initial: () => new Map<string, number>(),
  evolve(counts: Map<string, number>, { data }: { data: { tenantId: string } }) {
    counts.set(data.tenantId, (counts.get(data.tenantId) ?? 0) + 1);
  },
};

export async function readResults(pool: Pool, cursor: string, headPosition: number) {
  const { entries: executions } = await pool.executions();
  const readEvents = async (after?: string) =>
    (await Array.fromAsync(pool.events({ after, payloads: true }))).filter(({ position }) => position <= headPosition);
  const states = TENANT_IDS.flatMap((tenantId) => ["shop", "poller"].map((instance) => ({ tenantId, instance })));
  return {
    info: await pool.info(),
    tenants: await pool.tenants(),
    executions,
    executionsById: await Promise.all(
      executions.map(({ tenantId, executionId }) => pool.execution({ tenantId, executionId })),
    ),
    queue: (await pool.queue()).entries,
    members: await pool.members(),
    containers: await pool.containers(),
    schedules: await pool.schedules(),
    state: await Promise.all(states.map((query) => pool.state(query))),
    usage: await pool.usage(),
    usageByDay: await pool.usage({ period: "day" }),
    events: await readEvents(),
    positionsAfterCursor: (await readEvents(cursor)).map(({ position }) => position),
  };
}
