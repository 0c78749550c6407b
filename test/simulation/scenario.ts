// A simulated controller and operator, for tests that choose which message is delayed.
import type { PoolConfig } from "../../src/sdk/client/pool.ts";
import { Deployment } from "./deployment.ts";
import { NO_DELAY } from "./environment/network.ts";

export const TIMEOUT_MS = 1_000;
export const CONTAINER_REF = { tenantId: "a", containerId: "k1" };

export async function startScenario(config: PoolConfig = { memberTimeoutMs: TIMEOUT_MS }) {
  const deployment = new Deployment(1, process.env.LEASEHOLD_TEST_LOG ? console.log : undefined);
  const { simulator, network, store } = deployment;
  let controller = deployment.startController("c");
  const { pool } = deployment.createClient("operator");
  await simulator.run(pool.configure(config));
  return {
    deployment,
    simulator,
    pool,
    controller,
    getState: () => store.history.state,
    /** Delivers the next message that matches `pattern` once for each entry of `delaysMs`. */
    delayNextMessage(pattern: RegExp, delaysMs: number[]) {
      network.deliveryPolicy = ({ text }) => {
        if (!pattern.test(text)) return NO_DELAY;
        network.deliveryPolicy = () => NO_DELAY;
        return delaysMs;
      };
    },
    async replaceLedger(keptCommits = 0) {
      deployment.crash(controller);
      store.replace(keptCommits);
      controller = deployment.startController("c");
      await simulator.run(pool.configure(config));
    },
  };
}
