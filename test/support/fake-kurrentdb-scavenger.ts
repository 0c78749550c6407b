// One fake node's scavenges, with the real server's rules for scavenge points and for the last record of a stream.
import { randomUUID } from "node:crypto";
import type { FakeKurrentLog, ScavengePoint } from "./fake-kurrentdb-log.ts";

export class FakeScavenger {
  /** Each scavenge consumes the first result. One that is not "Success" leaves its point to the next scavenge. */
  readonly results: string[] = [];
  /** A scavenge ends when this resolves. */
  completion: Promise<unknown> | undefined;
  runCount = 0;
  #runningId: string | undefined;
  #completedPoint: ScavengePoint | undefined;
  #interruptedPoint: ScavengePoint | undefined;

  /** Returns the id of the running scavenge, and whether this call has started it. */
  start(log: FakeKurrentLog) {
    if (this.#runningId !== undefined) return { id: this.#runningId, isStarted: false };
    const id = (this.#runningId = randomUUID());
    this.runCount += 1;
    const latest = log.scavengePoints.at(-1);
    const point = this.#interruptedPoint ?? (latest === this.#completedPoint ? log.addScavengePoint() : latest);
    log.appendJson(`$scavenges-${id}`, "$scavengeStarted", {});
    void Promise.resolve(this.completion).then(() => {
      const result = this.results.shift() ?? "Success";
      this.#interruptedPoint = result === "Success" ? undefined : point;
      if (result === "Success") this.#completedPoint = point;
      this.#runningId = undefined;
      log.appendJson(`$scavenges-${id}`, "$scavengeCompleted", { result, error: null });
    });
    return { id, isStarted: true };
  }

  /** The data of every record that is still in this node's files. */
  readFiles(log: FakeKurrentLog) {
    const records = log
      .listStreams()
      .flatMap((stream) => log.listRecords(stream).slice(this.#completedPoint?.get(stream) ?? 0));
    return Buffer.concat(records.map(({ data }) => data)).toString();
  }
}
