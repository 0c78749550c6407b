// History and content are removed only up to a recorded snapshot, and only when they are older than the configured period.
import type { EventData } from "../../events/catalog.ts";
import type { SnapshotRows } from "./snapshot-rows.ts";
import { fail, quoteId } from "./violation.ts";

type Periods = Pick<EventData<"PoolConfigured">["settings"], "retentionMs" | "contentRetentionMs">;

const MAX_TIME_SAMPLES = 65_536;

export class RetentionChecker {
  /** The position of the snapshot that the check began at, or 0. */
  basePosition = 0;
  /** The last trimmed position. */
  startPosition = 0;
  #periods: Periods = {};
  /** The heads of the recorded snapshots that are not trimmed, by id. */
  readonly #snapshots = new Map<string, EventData<"SnapshotTaken">["head"]>();
  /** Events that are at least `#sampleIntervalMs` apart, so that memory is bounded. */
  #samples: { readonly position: number; readonly at: number }[] = [];
  #sampleIntervalMs = 1;
  #nextSampleAt = 0;

  restore(rows: SnapshotRows): void {
    const { position, at } = rows.get("progress");
    this.basePosition = position;
    this.startPosition = rows.get("retention").lastTrim?.start.position ?? 0;
    this.#periods = rows.get("pool").given;
    this.recordTime(position, at);
  }

  recordTime(position: number, at: number): void {
    if (at < this.#nextSampleAt) return;
    if (this.#samples.push({ position, at }) > MAX_TIME_SAMPLES) {
      this.#samples = this.#samples.filter((_, index) => index % 2 === 0);
      this.#sampleIntervalMs = (at - this.#samples[0]!.at) / this.#samples.length;
    }
    this.#nextSampleAt = at + this.#sampleIntervalMs;
  }

  onConfigured({ settings }: EventData<"PoolConfigured">): void {
    this.#periods = { ...this.#periods, ...settings };
  }

  onSnapshotTaken({ snapshotId, head }: EventData<"SnapshotTaken">, position: number): void {
    if (head.position >= position) fail("snapshot", `snapshot ${quoteId(snapshotId)} is of a later position`);
    this.#snapshots.set(snapshotId, head);
  }

  onTrimmed({ snapshotId, start }: EventData<"HistoryTrimmed">, at: number): void {
    if (start.position <= this.startPosition) fail("retention", `the history already starts at ${this.startPosition}`);
    this.#checkRemoval("retentionMs", snapshotId, start, at);
    this.startPosition = start.position;
    for (const [id, head] of this.#snapshots) if (head.position < start.position) this.#snapshots.delete(id);
  }

  onExpired({ snapshotId, throughPosition }: EventData<"ContentExpired">, at: number): void {
    this.#checkRemoval("contentRetentionMs", snapshotId, { position: throughPosition }, at);
  }

  #checkRemoval(name: keyof Periods, snapshotId: string, last: { position: number; hash?: string }, at: number): void {
    const periodMs = this.#periods[name] ?? fail("retention", `the pool has no ${name}`);
    // Neither the time nor the snapshot of an earlier position is known.
    if (last.position < this.basePosition) return;
    const head = this.#snapshots.get(snapshotId);
    if (head?.position !== last.position || head.hash !== (last.hash ?? head.hash))
      fail("retention", `no snapshot ${quoteId(snapshotId)} is recorded for position ${last.position}`);
    const ageMs = at - (this.#samples.findLast(({ position }) => position <= last.position)?.at ?? 0);
    if (ageMs < periodMs) fail("retention", `event ${last.position} is ${ageMs} ms old, and ${name} is ${periodMs}`);
  }
}
