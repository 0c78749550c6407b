import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { connectNats } from "../../../src/platform/nats/nats.ts";
import { startTestBroker } from "../../support/broker.ts";
import { startCluster, startLoad } from "../../support/cluster.ts";
import { createTempDir } from "../../support/temp-dir.ts";

const TOKEN = crypto.randomUUID();

async function startClusteredBroker(seed = "") {
  const dir = createTempDir();
  const broker = await startTestBroker(`authorization { token: "${TOKEN}" }
ports_file_dir: "${dir}"
cluster { name: test, listen: "127.0.0.1:-1", routes: [${seed}] }`);
  const readPorts = () => JSON.parse(readFileSync(join(dir, readdirSync(dir)[0]!), "utf8"));
  await expect.poll(readPorts).toHaveProperty("cluster");
  return { ...broker, token: TOKEN, route: `"${readPorts().cluster[0]}"` };
}

/** Resolves once each broker routes messages to the others. */
async function startThreeBrokers() {
  const seed = await startClusteredBroker();
  const brokers = [seed, await startClusteredBroker(seed.route), await startClusteredBroker(seed.route)] as const;
  const clients = await Promise.all(brokers.map(({ url }) => connectNats({ servers: url, token: TOKEN })));
  clients.forEach((client, index) => {
    onTestFinished(() => client.close());
    client.subscribe(`node.${index}`, { callback: (_, message) => void message.respond() });
  });
  const requestAllPairs = () =>
    Promise.all(clients.flatMap((client) => [0, 1, 2].map((targetIndex) => client.request(`node.${targetIndex}`))));
  await expect.poll(requestAllPairs).toHaveLength(9);
  return brokers;
}

test("on three brokers, nothing is lost when a leader, its broker or the members' broker is killed", async () => {
  const [memberBroker, leaderBroker, thirdBroker] = await startThreeBrokers();
  const cluster = await startCluster("SQLite", {}, memberBroker);
  const first = await cluster.addLeader(thirdBroker.url);
  const second = await cluster.addController(leaderBroker.url);
  const load = await startLoad(cluster);
  await load.waitForProgress();

  await first.kill();
  expect(await cluster.findLeader()).toBe(second);
  await cluster.addController(thirdBroker.url);
  await leaderBroker.kill();
  // It was configured with one broker, and discovered the others from it.
  await second.waitForLine(/connected to the broker again/);
  await load.waitForProgress();
  await memberBroker.kill();
  await load.waitForProgress();

  await load.finish();
});
