// Reads and follows a ledger stream across its archives and its event stream.
//
// Layouts are cached and never invalidated. Every event contains its position, and whatever a removal replaces is
// truncated, so a stale layout yields an unexpected record or none. The layout is then read again.
import { sleep } from "../../../platform/clock.ts";
import { CommitAssembler } from "../event-records.ts";
import { BrokenChainError, EMPTY_HEAD, HistoryTrimmedError, LedgerError } from "../ledger.ts";
import type { Commit, Head } from "../ledger.ts";
import type { KurrentDbConnection } from "./kurrentdb-connection.ts";
import { createForeignRecordError, decodeEvent } from "./kurrentdb-event.ts";
import type { StoredEvent } from "./kurrentdb-event.ts";
import { readLayout, readStreamEnd, toRevision } from "./kurrentdb-layout.ts";
import type { Layout } from "./kurrentdb-layout.ts";
import { PAGE_BYTES } from "./kurrentdb-session.ts";
import type { KurrentDbSession } from "./kurrentdb-session.ts";
import type { StreamNames } from "./kurrentdb-streams.ts";

/** Many readers need only one commit, so the first page is small. Each further page grows by `PAGE_GROWTH`. */
const FIRST_PAGE_COUNT = 16;
const PAGE_GROWTH = 4;
/** Bounds the time for which decoding one page blocks the event loop. */
const MAX_PAGE_COUNT = 512;
/** Delay before resubscribing, which prevents a busy loop if the server drops every subscription. */
const RESUBSCRIBE_MS = 50;
/** Each snapshot that a process reads adds a layout. */
const MAX_CACHED_LAYOUTS = 4_096;

export class KurrentDbReader {
  readonly #connection: KurrentDbConnection;
  readonly #names: StreamNames;
  readonly #layouts = new WeakMap<KurrentDbSession, Map<string, Layout>>();

  constructor(connection: KurrentDbConnection, names: StreamNames) {
    this.#connection = connection;
    this.#names = names;
  }

  /** Reads the current layout, and caches it. */
  async loadLayout(session: KurrentDbSession, name: string): Promise<Layout> {
    const layout = await readLayout(session, this.#names, name);
    const layouts = this.#layouts.getOrInsertComputed(session, () => new Map());
    if (layouts.size === MAX_CACHED_LAYOUTS) layouts.clear();
    layouts.set(name, layout);
    return layout;
  }

  readLayout(name: string, signal?: AbortSignal): Promise<Layout> {
    return this.#connection.run((session) => this.loadLayout(session, name), signal);
  }

  readHead(name: string, signal?: AbortSignal): Promise<Head> {
    return this.#connection.run((session) => readStreamHead(session, this.#names.getEventStream(name)), signal);
  }

  async *readCommits(name: string, after: number, signal?: AbortSignal): AsyncGenerator<Commit> {
    const firstPage = await this.#readFirstCommit(name, after, signal);
    if (firstPage === undefined) return;
    const assembler = new CommitAssembler(firstPage.previous);
    yield* assembleCommits(assembler, firstPage.events);
    const head = await this.readHead(name, signal);
    for await (const events of this.readPages(name, assembler.position + 1, head.position, signal))
      yield* assembleCommits(assembler, events);
  }

  /**
   * The events from position `first` to `last`. Each page is a separate call, so a slow or abandoned reader holds one
   * page and no server resources.
   */
  async *readPages(name: string, first: number, last: number, signal?: AbortSignal): AsyncGenerator<StoredEvent[]> {
    for (let [position, count] = [first, FIRST_PAGE_COUNT * PAGE_GROWTH]; position <= last;) {
      const events = await this.#readPage(name, position, Math.min(count, last - position + 1), signal);
      if (events.length === 0)
        throw new LedgerError("ledger_unavailable", `the stream "${name}" was deleted or replaced during a read`);
      yield events;
      position += events.length;
      const chars = events.reduce((sum, { body, payload = "" }) => sum + body.length + payload.length, 0);
      count = Math.min(count * PAGE_GROWTH, Math.ceil((PAGE_BYTES * events.length) / chars), MAX_PAGE_COUNT);
    }
  }

  async *follow(name: string, after: number, signal: AbortSignal): AsyncGenerator<Commit> {
    for (let position = after; !signal.aborted; await sleep(this.#connection.clock, RESUBSCRIBE_MS, signal)) {
      try {
        for await (const commit of this.#readThenSubscribe(name, position, signal)) {
          if (commit.position <= position) continue;
          yield commit;
          if (signal.aborted) return;
          position = commit.position;
        }
      } catch (error) {
        if (!signal.aborted) throw error;
      }
    }
  }

  /** Returns when the subscription ends for any reason. The next read reconnects or throws the cause. */
  async *#readThenSubscribe(name: string, after: number, signal: AbortSignal): AsyncGenerator<Commit> {
    const [session, layout] = await this.#connection.run(
      async (current) => [current, await this.loadLayout(current, name)] as const,
      signal,
    );
    let previous = layout.head;
    if (previous.position > after) {
      for await (const commit of this.readCommits(name, after, signal)) yield (previous = commit);
    }
    try {
      const assembler = new CommitAssembler(previous);
      const revision = toRevision(layout, previous.position);
      for await (const record of session.subscribe(this.#names.getEventStream(name), revision, signal)) {
        const event = decodeEvent(record);
        if (event === undefined) return;
        const commit = assembler.add(event);
        if (commit) yield commit;
      }
    } catch {
      return;
    }
  }

  /** A page that starts with the commit of position `after + 1`. It takes one call, or two for a part of a commit. */
  async #readFirstCommit(name: string, after: number, signal?: AbortSignal): Promise<LinkedPage | undefined> {
    const page = await this.#readLinkedPage(name, after, FIRST_PAGE_COUNT, signal);
    if (page === undefined) return undefined;
    const [index, eventCount] = page.events[0]!.commit ?? [0, 1];
    if (index === 0 && eventCount <= page.events.length) return page;
    return this.#readLinkedPage(name, after - index, eventCount, signal);
  }

  /** Undefined if no event follows position `after`. */
  async #readLinkedPage(
    name: string,
    after: number,
    count: number,
    signal?: AbortSignal,
  ): Promise<LinkedPage | undefined> {
    let previous: Head | undefined = EMPTY_HEAD;
    let events: StoredEvent[] = [];
    try {
      if (after > 0) [previous, ...events] = await this.#readPage(name, after, count + 1, signal);
    } catch (error) {
      if (!(error instanceof HistoryTrimmedError && error.start.position === after)) throw error;
      previous = error.start;
    }
    if (previous === undefined) return undefined;
    if (events.length > 0) return { previous, events };
    if (after > 0 && (await this.readHead(name, signal)).position <= after) return undefined;
    events = await this.#readPage(name, after + 1, count, signal);
    return events.length > 0 ? { previous, events } : undefined;
  }

  /** Between 1 and `count` events from position `first` on. Empty only if `first` is past the head. */
  #readPage(name: string, first: number, count: number, signal?: AbortSignal): Promise<StoredEvent[]> {
    return this.#connection.run(async (session) => {
      const cached = this.#layouts.get(session)?.get(name);
      for (let layout = cached ?? (await this.loadLayout(session, name)); ;) {
        const isRetained = first > layout.manifest.start.position;
        const found = isRetained ? await this.#readEvents(session, name, layout, first, count) : [];
        const unexpectedIndex = found.findIndex((event, index) => event?.position !== first + index);
        const events = (unexpectedIndex < 0 ? found : found.slice(0, unexpectedIndex)) as StoredEvent[];
        if (events.length > 0) return events;
        const current = await this.loadLayout(session, name);
        if (first <= current.manifest.start.position) throw new HistoryTrimmedError(name, current.manifest.start);
        if (first > current.head.position) return [];
        if (isSameMapping(layout, current) && first <= layout.head.position)
          throw found.length > 0 && !found[0] ? createForeignRecordError(first) : createMissingEventError(first);
        layout = current;
      }
    }, signal);
  }

  async #readEvents(
    session: KurrentDbSession,
    name: string,
    layout: Layout,
    first: number,
    count: number,
  ): Promise<(StoredEvent | undefined)[]> {
    const archive = layout.manifest.archives.find(({ last }) => first <= last);
    const records = archive
      ? await session.read(this.#names.getArchiveStream(name, archive.id), { from: first - archive.first, count })
      : await session.read(this.#names.getEventStream(name), { from: Math.max(0, toRevision(layout, first)), count });
    return records.map(decodeEvent);
  }
}

/** At least one event, and the head before the first. */
interface LinkedPage {
  readonly previous: Head;
  readonly events: readonly StoredEvent[];
}

export async function readStreamHead(session: KurrentDbSession, stream: string): Promise<Head> {
  await session.confirmLeader(stream);
  const written = session.lastWrites.get(stream);
  if (written) {
    // A leader reads the head frequently and the last event may be large, so only check whether a record follows it.
    if (await session.endsAt(stream, written.revision)) return written.head;
    if (session.lastWrites.get(stream) === written) session.lastWrites.delete(stream);
  }
  return (await readStreamEnd(session, stream)).head;
}

function isSameMapping(a: Layout, b: Layout): boolean {
  return a.manifestRevision === b.manifestRevision && toRevision(a, 0) === toRevision(b, 0);
}

function* assembleCommits(assembler: CommitAssembler, events: readonly StoredEvent[]): Generator<Commit> {
  for (const event of events) {
    const commit = assembler.add(event);
    if (commit) yield commit;
  }
}

function createMissingEventError(position: number): BrokenChainError {
  return new BrokenChainError(position, "the event is missing, as it is from a stream that was truncated or deleted");
}
