// What a simulated store holds of one ledger. `History` keeps every commit as it was appended, for the checks; this is
// the view of it after trims and redactions, together with the other streams. Each change creates a new version, so
// that a backup can be cut from any earlier time.
import { EMPTY_HEAD, HistoryTrimmedError, toHead } from "../../../src/storage/ledger/ledger.ts";
import type { Commit, Head, StoredPayload } from "../../../src/storage/ledger/ledger.ts";

export const POOL = "sim";

interface Version {
  /** The number of the pool's commits when this version was created. */
  readonly commitCount: number;
  readonly start: Head;
  /** The pool's redacted commits, by position. */
  readonly redacted: ReadonlyMap<number, Commit>;
  readonly otherStreams: ReadonlyMap<string, readonly Commit[]>;
}

export class StoredStreams {
  readonly #poolCommits: readonly Commit[];
  #versions: Version[] = [{ commitCount: 0, start: EMPTY_HEAD, redacted: new Map(), otherStreams: new Map() }];

  constructor(poolCommits: readonly Commit[]) {
    this.#poolCommits = poolCommits;
  }

  /** Becomes what `source` was when its pool had `commitCount` commits. */
  restoreFrom(source: StoredStreams, commitCount: number): void {
    if (commitCount > 0) this.#versions = source.#versions.filter((version) => version.commitCount <= commitCount);
  }

  listOtherStreams(): string[] {
    return [...this.#current.otherStreams.keys()];
  }

  getStart(stream: string): Head {
    return stream === POOL ? this.#current.start : EMPTY_HEAD;
  }

  getHead(stream: string): Head {
    const commits = stream === POOL ? this.#poolCommits : this.#current.otherStreams.get(stream);
    return toHead(commits?.at(-1) ?? EMPTY_HEAD);
  }

  listCommits(stream: string, after = this.getStart(stream).position): Commit[] {
    const { start, redacted, otherStreams } = this.#current;
    if (stream !== POOL) return (otherStreams.get(stream) ?? []).filter(({ position }) => position > after);
    if (after < start.position) throw new HistoryTrimmedError(stream, start);
    const commits = this.#poolCommits.slice(this.#poolCommits.findLastIndex(({ position }) => position <= after) + 1);
    return commits.map((commit) => redacted.get(commit.position) ?? commit);
  }

  /** For any stream but the pool's. Without `commits`, it deletes the stream. */
  setStream(stream: string, commits: readonly Commit[] | undefined): void {
    const otherStreams = new Map(this.#current.otherStreams);
    if (commits === undefined) otherStreams.delete(stream);
    else otherStreams.set(stream, commits);
    this.#addVersion({ otherStreams });
  }

  trimPool(start: Head): void {
    if (start.position > this.#current.start.position) this.#addVersion({ start });
  }

  setPayloads(stream: string, commit: Commit, payloads: readonly StoredPayload[]): void {
    const changed = { ...commit, payloads };
    if (stream === POOL) this.#addVersion({ redacted: new Map(this.#current.redacted).set(commit.position, changed) });
    else
      this.setStream(
        stream,
        this.listCommits(stream).map((each) => (each.position === commit.position ? changed : each)),
      );
  }

  get #current(): Version {
    return this.#versions.at(-1)!;
  }

  #addVersion(change: Partial<Version>): void {
    this.#versions.push({ ...this.#current, ...change, commitCount: this.#poolCommits.length });
  }
}
