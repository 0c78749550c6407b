// The last phase of some seeds: the pool is deleted while its controllers crash and its store fails.
import { SNAPSHOT_PREFIX } from "../../src/storage/ledger/ledger.ts";
import type { Deployment } from "./deployment.ts";
import { APPEND_FAULTS } from "./environment/store.ts";
import type { Fleet } from "./fleet.ts";

export async function checkPoolDeletion(deployment: Deployment, fleet: Fleet): Promise<void> {
  const { simulator, store } = deployment;
  const { random } = simulator;
  const { history } = store;
  const { ledgerId } = history.state.settings;
  const snapshots = new Set(history.stored.listOtherStreams().filter((name) => name.startsWith(SNAPSHOT_PREFIX)));
  simulator.trace?.("DELETION", "the pool is deleted");
  store.pickAppendFault = () => random.pickOptional(0.2, random.pick(APPEND_FAULTS));
  simulator.scheduleAfter(random.nextDuration(1, 600), () => fleet.controllers[0]!.kill(100));
  const { pool } = deployment.createClient("deleter", { requestTimeoutMs: 60_000 });
  const deletion = await simulator.run(pool.delete({ ledgerId }));

  simulator.count("check: a pool was deleted");
  const { position, hash } = history.events.at(-1)!;
  if (deletion.head?.position !== position || deletion.head.hash !== hash)
    simulator.fail(
      "erased",
      `the deletion records the head ${JSON.stringify(deletion.head)}, not position ${position}`,
    );
  if (store.history === history || store.history.stored.listOtherStreams().some((name) => snapshots.has(name)))
    simulator.fail("erased", "the store still has the deleted pool or one of its snapshots");
  await simulator.runFor(3_000);
}
