// The fake server's storage, with the real server's rules for expected revisions, duplicates, `$tb` and deletion.
import { randomUUID } from "node:crypto";
import { EventEmitter } from "node:events";

export interface LogRecord {
  readonly id: string;
  readonly type: string;
  readonly contentType: string;
  readonly data: Uint8Array;
  readonly metadata: Uint8Array;
}

export type AppendOutcome = { revision: number } | "WrongExpectedVersion" | "StreamDeleted";

/** For each stream, the first revision that a scavenge up to this point keeps. */
export type ScavengePoint = ReadonlyMap<string, number>;

/** The size in bytes that the server compares with its append limit. */
export const measureAppend = (records: readonly Pick<LogRecord, "type" | "data" | "metadata">[]) =>
  records.reduce((sum, { type, data, metadata }) => sum + data.length + metadata.length + 2 * type.length, 0);

/** Represents the server's largest revision, which as a `$tb` means a soft delete. */
const DELETED = 2 ** 63;

/** Emits a stream's name after an append to it. Fake servers that share one log form a cluster. */
export class FakeKurrentLog extends EventEmitter {
  readonly scavengePoints: ScavengePoint[] = [];
  readonly #streams: Map<string, LogRecord[]>;
  readonly #tombstones = new Set<string>();

  constructor(streams = new Map<string, LogRecord[]>()) {
    super();
    this.setMaxListeners(0);
    this.#streams = streams;
  }

  backUp() {
    return new FakeKurrentLog(new Map([...this.#streams].map(([name, records]) => [name, [...records]])));
  }

  /** `expected` is a revision, -1 for no stream. */
  append(stream: string, expected: number | "any", added: readonly LogRecord[]): AppendOutcome {
    if (this.#tombstones.has(stream)) return "StreamDeleted";
    const records = this.listRecords(stream);
    const isSoftDeleted = this.getFirstRevision(stream) === DELETED;
    const duplicateRevision = expected === "any" ? records.findLastIndex(({ id }) => id === added.at(-1)!.id) : -1;
    if (duplicateRevision >= 0) return { revision: duplicateRevision };
    if (expected !== "any" && expected !== records.length - 1 && !(expected === -1 && isSoftDeleted)) {
      const isDuplicate = added.every(({ id }, index) => records[expected + 1 + index]?.id === id);
      return isDuplicate ? { revision: expected + added.length } : "WrongExpectedVersion";
    }
    if (isSoftDeleted) this.#truncate(stream, records.length);
    records.push(...added);
    this.#streams.set(stream, records);
    this.emit(stream);
    return { revision: records.length - 1 };
  }

  appendJson(stream: string, type: string, value: object) {
    const data = Buffer.from(JSON.stringify(value));
    const record = { id: randomUUID(), type, contentType: "application/json", data, metadata: new Uint8Array() };
    this.append(stream, "any", [record]);
  }

  /** A scavenge keeps the last record of a stream, even if it is truncated. */
  addScavengePoint() {
    const point = new Map<string, number>();
    for (const [stream, { length }] of this.#streams)
      point.set(stream, Math.min(this.getFirstRevision(stream), length - 1));
    this.scavengePoints.push(point);
    return point;
  }

  listStreams() {
    return [...this.#streams.keys()];
  }

  /** Indexed by revision, including truncated records. */
  listRecords(stream: string) {
    return this.#streams.get(stream) ?? [];
  }

  getMetadata(stream: string) {
    const last = this.listRecords(`$$${stream}`).at(-1);
    return last ? JSON.parse(Buffer.from(last.data).toString()) : {};
  }

  getFirstRevision(stream: string): number {
    const { $tb = 0, $maxCount = Infinity } = this.getMetadata(stream);
    return Math.max($tb, this.listRecords(stream).length - $maxCount);
  }

  getStatus(stream: string) {
    if (this.#tombstones.has(stream)) return "deleted";
    return this.#streams.has(stream) && this.getFirstRevision(stream) !== DELETED ? "found" : "missing";
  }

  softDelete(stream: string) {
    this.#truncate(stream, DELETED);
  }

  tombstone(stream: string) {
    this.#tombstones.add(stream);
  }

  #truncate(stream: string, $tb: number) {
    this.appendJson(`$$${stream}`, "$metadata", { $tb });
  }
}
