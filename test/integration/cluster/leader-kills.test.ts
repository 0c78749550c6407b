import { expect, test } from "vitest";
import { listElectedControllers, startCluster, startLoad, STORES } from "../../support/cluster.ts";

const KILL_COUNT = Number(process.env["LEADER_KILLS"] ?? 4);

test.each(STORES)(
  `${KILL_COUNT} leader kills under load on %s lose nothing and run nothing twice`,
  { timeout: 240_000 },
  async (store) => {
    const cluster = await startCluster(store);
    await cluster.addLeader();
    await cluster.addController();
    const load = await startLoad(cluster, { isPaced: true });

    for (let index = 0; index < KILL_COUNT; index += 1) {
      const leader = await cluster.findLeader();
      await load.waitForProgress();
      await leader.kill();
      await Promise.all([cluster.addController(), load.waitForProgress()]);
    }

    await load.finish();
    expect((await listElectedControllers(cluster.pool)).length).toBeGreaterThan(KILL_COUNT);
  },
);
