import { expect, test } from "vitest";
import { startCluster } from "../../support/cluster.ts";
import { startNode } from "../../support/processes.ts";
import { readAllEvents } from "../../support/rig.ts";

function startMemberProcess({ servers, token }: { servers: string; token: string }, slots: number) {
  const script = `
    import { RetryAfter, startMember } from "leasehold/member";
    await startMember({ pool: "etl", slots: ${slots}, work({ tenantId }) { if (tenantId === "limited") throw new RetryAfter(0); } });`;
  return startNode(["--input-type=module", "-e", script], {
    env: { LEASEHOLD_NATS_URL: servers, LEASEHOLD_NATS_TOKEN: token },
  });
}

test("2,000 tenants on a five-second schedule run through a controller kill with no duplicate tick", async () => {
  const cluster = await startCluster("SQLite");
  const { pool } = cluster;
  const leader = await cluster.addLeader();
  startMemberProcess(cluster.connection, 16);
  const tenants = Array.from({ length: 2_000 }, (_, n) => `tenant-${n}`);
  const schedule = { scheduleId: "sync", everyMs: 5_000, jitterMs: 1_000, submit: { pipeline: "sync" } };
  await Promise.all(tenants.map((tenantId) => pool.ensureSchedule({ ...schedule, tenantId })));

  const tickTimes = new Map(tenants.map((tenantId) => [tenantId, [] as number[]]));
  const executionIds = new Set<string>();
  let [tickCount, tickedTwiceCount] = [0, 0];
  for await (const { data } of pool.events({ types: ["ScheduleTicked"], follow: true })) {
    if (data.executionId !== null) executionIds.add(data.executionId);
    if (tickTimes.get(data.tenantId)!.push(data.tickAt) === 2) tickedTwiceCount += 1;
    if (++tickCount === 200) await leader.kill().then(() => cluster.addController());
    if (tickedTwiceCount === tenants.length) break;
  }

  for (const times of tickTimes.values()) expect(new Set(times).size).toBe(times.length);
  const history = await readAllEvents(pool, { types: ["ScheduleTicked", "ExecutionQueued"] });
  const tickedIds = history.flatMap(({ type, data }) => (type === "ScheduleTicked" ? (data.executionId ?? []) : []));
  expect(history.filter(({ type }) => type === "ExecutionQueued").map(({ data }) => data.executionId)).toEqual(
    tickedIds,
  );
  expect(executionIds.size).toBeGreaterThanOrEqual(tenants.length);
});

test("a tenant that always throws RetryAfter gets no more than its round-robin share", async () => {
  const cluster = await startCluster("SQLite");
  const { pool } = cluster;
  await cluster.addLeader();
  const submitMany = (tenantId: string, length: number) =>
    Promise.all(Array.from({ length }, () => pool.submit({ tenantId, pipeline: "sync" })));
  await submitMany("limited", 500);
  const refs = await submitMany("healthy", 50);
  startMemberProcess(cluster.connection, 1);
  const results = await Promise.all(refs.map((ref) => pool.result(ref)));
  await pool.pause();

  expect(results.every(({ status }) => status === "completed")).toBe(true);
  const grantedTenantIds = (await readAllEvents(pool, { types: ["LeaseGranted"] })).map(({ data }) => data.tenantId);
  expect(grantedTenantIds.lastIndexOf("healthy")).toBe(2 * 50 - 1);
  expect((await pool.executions({ status: "failed" })).entries).toEqual([]);
});
