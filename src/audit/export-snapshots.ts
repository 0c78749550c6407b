// The snapshots of an export, buffered on disk, behind the interface through which a ledger's snapshots are read.
import { verifyCommit } from "../storage/ledger/chain.ts";
import { CommitAssembler } from "../storage/ledger/event-records.ts";
import type { EventRecord } from "../storage/ledger/event-records.ts";
import { BrokenChainError, EMPTY_HEAD, getSnapshotStream, toHead } from "../storage/ledger/ledger.ts";
import type { Commit, Head } from "../storage/ledger/ledger.ts";
import { CorruptSnapshotError } from "../storage/snapshots/format.ts";
import type { SnapshotStore } from "./origin.ts";
import { TemporaryMap } from "./temporary-map.ts";

/** An export does not name its pool. */
export const EXPORT_POOL = "";

interface BufferedStream {
  readonly snapshotId: string;
  readonly assembler: CommitAssembler;
  readonly heads: Head[];
}

export class ExportSnapshots implements SnapshotStore, Disposable {
  start = EMPTY_HEAD;
  readonly #streams = new Map<string, BufferedStream>();
  /** By stream and last position. Created with the first commit, because most exports have no snapshot. */
  #commits: TemporaryMap<string, Commit> | undefined;

  add(snapshotId: string, record: EventRecord): void {
    const stream = getSnapshotStream(EXPORT_POOL, snapshotId);
    const createStream = (): BufferedStream => ({ snapshotId, assembler: new CommitAssembler(EMPTY_HEAD), heads: [] });
    const { assembler, heads } = this.#streams.getOrInsertComputed(stream, createStream);
    try {
      const commit = assembler.add(record);
      if (commit === undefined) return;
      verifyCommit(commit);
      heads.push(toHead(commit));
      (this.#commits ??= new TemporaryMap()).set(`${stream} ${commit.position}`, commit);
    } catch (error) {
      if (!(error instanceof BrokenChainError)) throw error;
      throw new CorruptSnapshotError(snapshotId, `at its event ${error.position}, ${error.problem}`);
    }
  }

  /** The id of a snapshot whose last lines are not a whole commit, and so are not covered by a hash. */
  findTruncatedId(): string | undefined {
    return this.#streams.values().find(({ assembler }) => assembler.isInsideCommit)?.snapshotId;
  }

  async listSnapshotIds(): Promise<string[]> {
    return Array.from(this.#streams.values(), ({ snapshotId }) => snapshotId);
  }

  async readStart(): Promise<Head> {
    return this.start;
  }

  async readHead(stream: string): Promise<Head> {
    return this.#streams.get(stream)?.heads.at(-1) ?? EMPTY_HEAD;
  }

  async *read(stream: string, after: number): AsyncGenerator<Commit> {
    for (const { position } of this.#streams.get(stream)?.heads ?? [])
      if (position > after) yield this.#commits!.get(`${stream} ${position}`)!;
  }

  [Symbol.dispose](): void {
    this.#commits?.[Symbol.dispose]();
  }
}
