// Controller processes that share one ledger, and a workload for them.
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { connect } from "leasehold";
import type { Pool, PoolConfig } from "leasehold";
import { startMember } from "leasehold/member";
import type { MemberOptions } from "leasehold/member";
import { expect, onTestFinished } from "vitest";
import { startTestBroker } from "./broker.ts";
import { startServe } from "./processes.ts";
import { readAllEvents } from "./rig.ts";
import { createStoreUrl, SERVER_STORES } from "./server-stores.ts";
import { createTempDir } from "./temp-dir.ts";

export const STORES = ["SQLite", ...SERVER_STORES.map(([name]) => name)];
type ControllerProcess = Awaited<ReturnType<typeof startServe>>;

export async function listElectedControllers(pool: Pool) {
  return (await readAllEvents(pool, { types: ["ControllerElected"] })).map(({ data }) => data.controllerId);
}

/** Lists the events that record a lost lease or process. */
export function listLossEvents(pool: Pool) {
  return readAllEvents(pool, { types: ["LeaseLost", "LeaseExpired", "MemberDeclaredDead"] });
}

/** All controllers share one data directory. */
export async function startCluster(store: string, config: PoolConfig = {}, broker?: { url: string; token: string }) {
  const { url, token } = broker ?? (await startTestBroker());
  const connection = { servers: url, token };
  const dataDir = createTempDir();
  const ledger = store === "SQLite" ? join(dataDir, "ledger.db") : await createStoreUrl(store);
  const controllers: ControllerProcess[] = [];
  const addController = async (servers = url) => {
    const env = { LEASEHOLD_NATS_URL: servers, LEASEHOLD_NATS_TOKEN: token, LEASEHOLD_LEDGER: ledger };
    const controller = await startServe(env, dataDir);
    controllers.push(controller);
    return controller;
  };
  const client = await connect(connection);
  onTestFinished(() => client.close());
  const pool = client.pool("etl");
  let election: any;

  return {
    connection,
    dataDir,
    ledger,
    client,
    pool,
    addController,
    /** Starts the first controller, which becomes the pool's leader. */
    async addLeader(servers?: string) {
      const leader = await addController(servers);
      await pool.configure(config);
      return leader;
    },
    async findLeader() {
      // Reads only new events: a full read gets slower each time, while the ledger keeps growing under load.
      election =
        (await readAllEvents(pool, { types: ["ControllerElected"], after: election?.cursor })).at(-1) ?? election;
      return controllers.find(({ controllerId }) => controllerId === election.data.controllerId)!;
    },
    async startMember(options: Omit<MemberOptions<any>, "pool">) {
      const member = await startMember({ ...connection, pool: pool.name, closeGraceMs: 200, ...options });
      onTestFinished(() => member.close());
      return member;
    },
  };
}
export type Cluster = Awaited<ReturnType<typeof startCluster>>;

const [BURST_EXECUTION_COUNT, ROUND_INTERVAL_MS] = [100, 200];

/**
 * Keeps every member busy with work that increments a counter in instance state. `finish` stops it and checks the
 * results. With `isPaced`, it runs at full speed only during and just after `waitForProgress`, which leaves the CPU to
 * processes that are starting.
 */
export async function startLoad(
  { pool, startMember }: Pick<Cluster, "pool" | "startMember">,
  { isPaced = false } = {},
) {
  const startedIds: string[] = [];
  const submittedIds: string[] = [];
  const tenants = ["a", "b", "c", "d"];
  let [isStopped, burstEndCount] = [false, 0];
  for (const _ of [1, 2]) {
    await startMember({
      slots: 2,
      async work({ executionId, state }) {
        startedIds.push(executionId);
        const count = Number(await state.get("count")) + 1;
        await state.set("count", String(count));
        return count;
      },
    });
  }
  const submitting = Promise.all(
    tenants.map(async (tenantId) => {
      for (let count = 0; !isStopped; count += 2) {
        const refs = await Promise.all([1, 2].map(() => pool.submit({ tenantId, pipeline: "count", instance: "i" })));
        submittedIds.push(...refs.map(({ executionId }) => executionId));
        const results = await Promise.all(refs.map((ref) => pool.result(ref)));
        expect(results.map(({ output }) => output)).toEqual(expect.arrayContaining([count + 1, count + 2]));
        if (isPaced && startedIds.length >= burstEndCount) await sleep(ROUND_INTERVAL_MS);
      }
    }),
  );
  submitting.catch(() => {});

  return {
    /** Resolves once more work has run. */
    async waitForProgress() {
      const initialCount = startedIds.length;
      burstEndCount = initialCount + BURST_EXECUTION_COUNT;
      await Promise.race([submitting, expect.poll(() => startedIds.length).toBeGreaterThan(initialCount + 8)]);
    },
    async finish() {
      isStopped = true;
      await submitting;
      expect(startedIds.toSorted()).toEqual(submittedIds.toSorted());
      const released = await readAllEvents(pool, { types: ["LeaseReleased"] });
      expect(released.map(({ data }) => data.executionId!).toSorted()).toEqual(submittedIds.toSorted());
      expect(await listLossEvents(pool)).toEqual([]);
      return startedIds.length;
    },
  };
}
