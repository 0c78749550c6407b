// A worker whose containers each increment a counter in their state, and log when they start and stop.
import { setTimeout as sleep } from "node:timers/promises";
import { startWorker } from "leasehold/member";

await startWorker({
  pool: "etl",
  workerId: process.argv[2],
  async run(container) {
    const { containerId, signal, state } = container;
    console.log(`start ${containerId}`);
    signal.addEventListener("abort", () => console.log(`stop ${containerId}`));
    await state.set("name", containerId);
    for (let count = 1; !signal.aborted; count += 1) {
      const stored = Number(await state.get("count"));
      if (stored !== count - 1) console.log(`${containerId} read ${stored} after writing ${count - 1}`);
      await state.set("count", String(count));
      await sleep(50);
    }
  },
});
console.log("ready");
