// Seeded sequences of faults under pollers that never pause. The seed fixes the faults, not their exact timing.
import { setTimeout as sleep } from "node:timers/promises";
import * as fc from "fast-check";
import type { ContainerLease } from "leasehold/member";
import { expect, test } from "vitest";
import {
  createContainerRef,
  startIdleWorker,
  createContainerIds,
  readInstanceState,
} from "../../support/containers.ts";
import { startNatsProxy } from "../../support/nats-proxy.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";

const IDS = createContainerIds(6);
const SEEDS = process.env.CHURN ? Array.from({ length: 12 }, (_, n) => Number(process.env.CHURN) + n) : [1];

async function pollRows(container: ContainerLease) {
  let cursor = Number(await container.state.get("cursor"));
  while (!container.signal.aborted) {
    const submit = [{ pipeline: container.containerId, input: ++cursor }];
    await container.commit({ submit, state: { cursor: String(cursor) } });
    await sleep(20);
  }
}

test.each(SEEDS)("pollers neither skip nor duplicate a row, and end with one owner each (seed %i)", async (seed) => {
  const rig = await startRig({ heartbeatMs: 100, memberTimeoutMs: 700 });
  const { pool } = rig;
  let workerCount = 0;
  async function addWorker() {
    const proxy = await startNatsProxy(rig.broker);
    return {
      proxy,
      ...(await startIdleWorker(rig, `w${workerCount++}`, {
        ...proxy.connection,
        requestTimeoutMs: 900,
        run: pollRows,
      })),
    };
  }
  const workers = [await addWorker(), await addWorker(), await addWorker()];
  await Promise.all(IDS.map((id) => pool.ensureContainer(createContainerRef(id))));

  const delayFrames = async (
    interceptor: ReturnType<(typeof workers)[0]["proxy"]["interceptSent"]>,
    durationMs: number,
  ) => {
    await sleep(durationMs);
    interceptor.stop();
    await sleep(60);
    for (const frame of interceptor.kept.reverse()) frame.deliver();
  };
  const faults: ((index: number, durationMs: number) => Promise<unknown>)[] = [
    async (index, durationMs) => {
      const { proxy } = workers[index]!;
      proxy.disconnect();
      await sleep(durationMs);
      proxy.reconnect();
    },
    (index, durationMs) => delayFrames(workers[index]!.proxy.interceptSent(Boolean), durationMs),
    (index, durationMs) =>
      delayFrames(
        workers[index]!.proxy.interceptSent(({ op }) => op !== "heartbeat"),
        durationMs,
      ),
    (index, durationMs) => delayFrames(workers[index]!.proxy.interceptReceived(Boolean), durationMs),
    async (index) => {
      await workers[index]!.worker.drain();
      workers[index] = await addWorker();
    },
    async (_, durationMs) => {
      await rig.stopController();
      await sleep(durationMs);
      await rig.startController();
    },
    (index, durationMs) => pool.ensureContainer({ ...createContainerRef(IDS[index]!), metadata: durationMs }),
    (index) =>
      pool
        .removeContainer(createContainerRef(IDS[index]!))
        .then(() => pool.ensureContainer(createContainerRef(IDS[index]!))),
  ];
  const arbitraryStep = fc.noBias(fc.tuple(fc.nat(faults.length - 1), fc.nat(2), fc.nat(1_300)));
  for (const [faultIndex, index, durationMs] of await fc.sample(arbitraryStep, { seed, numRuns: 14 }))
    await faults[faultIndex]!(index, durationMs);

  const listRunningTokens = () =>
    workers.flatMap((entry) => entry.listRunning().map(({ token }) => token)).sort((a, b) => a - b);
  const hasConverged = async () => {
    const tokens = (await pool.containers()).map(({ token }) => token!).sort((a, b) => a - b);
    return String(tokens) === String(listRunningTokens()) && tokens.length === IDS.length;
  };
  await expect.poll(hasConverged).toBe(true);
  await Promise.all(workers.map(({ worker }) => worker.drain()));
  const queued = await readAllEvents(pool, { types: ["ExecutionQueued"], payloads: true });
  for (const id of IDS) {
    const rows = queued.filter(({ data }) => data.pipeline === id).map(({ payload }) => payload!.input);
    expect(rows).toEqual(rows.map((_, index) => index + 1));
    expect(await readInstanceState(rig, id)).toEqual({ cursor: String(rows.length) });
  }
});
