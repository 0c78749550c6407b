// The partitioned worker runs in a separate process.
import { expect, test } from "vitest";
import { CHILD_SUBMISSION_WINDOW } from "../../../src/protocol/limits.ts";
import { createContainerRef, startIdleWorker, SHORT_TIMEOUT, readInstanceState } from "../../support/containers.ts";
import { startNatsProxy } from "../../support/nats-proxy.ts";
import { startNode } from "../../support/processes.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";

const WORKER_SOURCE = `
  import { once } from "node:events";
  import { startWorker } from "leasehold/member";
  const worker = await startWorker({
    pool: "etl",
    async run({ state, submit, signal }) {
      for (let row = 0; row < 40; row += 1) submit({ pipeline: "load" }).catch(() => {});
      await state.set("cursor", "with a full window");
      console.log("written");
      await once(process.stdin, "data");
      const { isFenced } = worker;
      console.log(JSON.stringify({ isFenced, write: await state.set("cursor", "late").catch(({ code }) => code) }));
      await once(signal, "abort");
      console.log("stopped");
    },
  });`;

test("a worker process writes state while its submission window is full, and is fenced once partitioned", async () => {
  const rig = await startRig(SHORT_TIMEOUT);
  const proxy = await startNatsProxy(rig.broker);
  const { kept } = proxy.interceptSent((request) => request.submit?.length > 0);
  await rig.pool.ensureContainer(createContainerRef("c"));
  const env = { ...rig.broker.env, LEASEHOLD_NATS_URL: proxy.connection.servers };
  const first = startNode(["--input-type=module", "-e", WORKER_SOURCE], { env });
  await first.waitForLine(/^written/);
  const countPendingSubmissions = () =>
    new Set(kept.flatMap(({ items }) => items.map(({ correlationId }) => correlationId))).size;
  await expect.poll(countPendingSubmissions).toBe(CHILD_SUBMISSION_WINDOW);

  await startIdleWorker(rig, "second", { run: () => void first.child.stdin.write("the container runs elsewhere") });
  proxy.disconnect();
  expect(JSON.parse(await first.waitForLine(/isFenced/))).toEqual({ isFenced: true, write: "fenced" });
  proxy.reconnect();
  await first.waitForLine(/^stopped/);
  expect(await readInstanceState(rig, "c")).toEqual({ cursor: "with a full window" });
  expect(await readAllEvents(rig.pool, { types: ["StateWritten"] })).toHaveLength(1);
});
