// Reads the content of finished executions from the ledger, outside the loop. Each read is one turn of the
// scan scheduler, so senders share the reads fairly and are charged for them.
import { ERASED } from "../../../../projections/payloads.ts";
import type { LoadedPayloads } from "../../../../projections/payloads.ts";
import type { PoolState } from "../../../../projections/pool-state.ts";
import type { ContentNeeded, PayloadRef } from "../../../domain/history.ts";
import { copyString } from "../../../platform/copy-string.ts";
import type { Clock } from "../../../platform/clock.ts";
import { Rejection } from "../../../protocol/errors.ts";
import { MAX_PAGE_BYTES } from "../../../protocol/limits.ts";
import { BrokenChainError } from "../../../storage/ledger/ledger.ts";
import type { SnapshotFinder } from "../../../storage/snapshots/find.ts";
import { readPayloadsAround } from "../../../storage/snapshots/payload-reads.ts";
import { isDeposed, LEDGER_CHANGED } from "../reads/deposition.ts";
import { OVERLOADED, REPLY_TOO_LARGE } from "./request-batch.ts";
import type { Command } from "./request-batch.ts";
import type { Resources } from "./resources.ts";

/** The memory of a request that waits for a read, and of each payload that it waits for. */
const [READ_BYTES, REF_BYTES] = [2_048, 96];
/** After this long the request runs again, and may reply with what it has. */
const MAX_LOAD_MS = 100;

export interface ContentReaderOptions {
  readonly clock: Clock;
  readonly ledger: SnapshotFinder;
  readonly pool: string;
  readonly resources: Pick<Resources, "scans" | "payloadCache">;
  readonly state: PoolState;
  /** Reports a failed read. */
  readonly rejectRead: (error: unknown) => Rejection;
}

export class ContentReader implements LoadedPayloads {
  /** What has been read for the command that is being decided. */
  current: Command["payloads"];
  readonly #options: ContentReaderOptions;
  readonly #cacheScope: number;
  #closeRejection: Rejection | undefined;

  constructor(options: ContentReaderOptions) {
    this.#options = options;
    this.#cacheScope = options.resources.payloadCache.createScope();
  }

  get(position: number): string | undefined {
    return this.current?.get(position) ?? this.#options.resources.payloadCache.get(this.#cacheScope, position)?.text;
  }

  /**
   * Adds the first of `refs` to `command.payloads`, and further ones up to the size of a page. They are charged to the
   * sender's quota until `release`.
   */
  async load(command: Command, tenantId: string | undefined, { refs }: ContentNeeded): Promise<Rejection | undefined> {
    const { clock, resources, rejectRead } = this.#options;
    const { requestBatch } = command;
    const payloads = (command.payloads ??= new Map<number, string>());
    const reserve = (bytes: number): boolean => {
      const isReserved = requestBatch.tryReserveWait(bytes);
      if (isReserved) command.reservedBytes = (command.reservedBytes ?? 0) + bytes;
      return isReserved;
    };
    if (!reserve(READ_BYTES + REF_BYTES * refs.flat().length)) return OVERLOADED;
    try {
      const positions = refs.flat().map(({ position }) => position);
      const deadline = clock.monotonicMs() + MAX_LOAD_MS;
      let loadedChars = 0;
      for (const [index, group] of refs.entries()) {
        for (const ref of group) {
          const text =
            this.#findCached(ref) ??
            (await resources.scans.runTask(requestBatch.sender, tenantId, () => this.#read(command, ref, positions)));
          if (text instanceof Rejection) return text;
          if (!reserve(2 * text.length)) return index === 0 ? OVERLOADED : this.#closeRejection;
          payloads.set(ref.position, text);
          loadedChars += text.length;
        }
        if (loadedChars >= MAX_PAGE_BYTES || clock.monotonicMs() >= deadline) break;
      }
      return this.#closeRejection;
    } catch (error) {
      return this.#closeRejection ?? rejectRead(error);
    }
  }

  /** Call when `command` has its result. */
  release(command: Command): void {
    if (command.payloads === undefined) return;
    command.requestBatch.releaseWait(command.reservedBytes ?? 0);
    command.payloads = command.reservedBytes = undefined;
  }

  /** Every unfinished load ends with `rejection`. */
  close(rejection: Rejection): void {
    this.#closeRejection ??= rejection;
  }

  #findCached({ tenantId, position }: PayloadRef): string | undefined {
    const payload = this.#options.resources.payloadCache.get(this.#cacheScope, position);
    return payload?.tenantId === tenantId ? payload.text : undefined;
  }

  async #read(
    { query, requestBatch }: Command,
    ref: PayloadRef,
    nextPositions: readonly number[],
  ): Promise<string | Rejection> {
    const { ledger, pool, state, resources } = this.#options;
    if (this.#closeRejection !== undefined) return this.#closeRejection;
    if (query !== undefined && requestBatch.isReplyFull) return REPLY_TOO_LARGE;
    // An earlier turn may have read the same commit.
    let found = this.#findCached(ref);
    if (found !== undefined) return found;
    for (const { position, tenantId, text } of await readPayloadsAround(ledger, pool, ref.position, nextPositions)) {
      if (text === undefined) continue;
      // A slice would keep its whole commit in the heap.
      const payload = { position, tenantId, text: copyString(text) };
      resources.payloadCache.add(this.#cacheScope, payload);
      if (position === ref.position && tenantId === ref.tenantId) found = payload.text;
    }
    if (found !== undefined) return found;
    if (state.retention.isRemovalRecorded(ref.position, ref.tenantId)) return ERASED;
    if (await isDeposed(ledger, pool, () => state.progress.position)) return LEDGER_CHANGED;
    throw new BrokenChainError(ref.position, "its payload is missing");
  }
}
