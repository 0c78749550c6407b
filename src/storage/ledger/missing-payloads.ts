// A payload may be missing only if a later `TenantErased` or `ContentExpired` records its removal. A reader meets the
// gap before the record, so it tracks the gaps, with one entry for each tenant, and checks them at the end.
import type { LedgerEvent } from "./chain.ts";
import { BrokenChainError } from "./ledger.ts";
import type { Ledger } from "./ledger.ts";
import { readEvents } from "./lookups.ts";

export class MissingPayloads {
  /** By tenant, the lowest and highest position that lacks its payload since the tenant's last erasure. */
  readonly #ranges = new Map<string | undefined, { first: number; last: number }>();
  readonly #erasurePositions = new Map<string | undefined, number>();
  #expiredThrough = 0;

  /** Call with each event, in order. */
  observe(event: LedgerEvent): void {
    if (event.isErased) this.add(event.position, (event.data as { tenantId?: string }).tenantId);
    else this.observeRecord(event);
  }

  /** Like `observe`, but ignores whether the event lacks its payload. Returns whether it records a removal. */
  observeRecord({ type, data, position }: LedgerEvent): boolean {
    if (type === "TenantErased") {
      this.#ranges.delete(data.tenantId);
      this.#erasurePositions.set(data.tenantId, position);
    } else if (type === "ContentExpired") this.#expiredThrough = Math.max(this.#expiredThrough, data.throughPosition);
    else return false;
    return true;
  }

  /** For a gap that is not an observed event. For a snapshot's payloads, `position` is the one after its head. */
  add(position: number, tenantId: string | undefined): void {
    if (position <= Math.max(this.#expiredThrough, this.#erasurePositions.get(tenantId) ?? 0)) return;
    const range = this.#ranges.getOrInsert(tenantId, { first: position, last: position });
    range.first = range.last <= this.#expiredThrough ? position : Math.min(range.first, position);
    range.last = Math.max(range.last, position);
  }

  /** For each tenant that has one, a position that lacks its payload and that no observed record covers. */
  *listUnrecorded(): Generator<[tenantId: string | undefined, position: number]> {
    for (const [tenantId, { first, last }] of this.#ranges)
      if (last > this.#expiredThrough) yield [tenantId, first > this.#expiredThrough ? first : last];
  }

  /** The lowest position of `listUnrecorded`. */
  findUnrecorded(): number | undefined {
    let found: number | undefined;
    for (const [, position] of this.listUnrecorded()) found = Math.min(position, found ?? position);
    return found;
  }

  /**
   * Like `findUnrecorded`, for a reader that stopped at position `after`: it also searches the later events for records.
   * A record is appended before its payloads are removed, so the result is also correct during a removal.
   */
  async findUnrecordedInLedger(ledger: Pick<Ledger, "read">, pool: string, after: number): Promise<number | undefined> {
    if (this.findUnrecorded() === undefined) return undefined;
    for await (const events of readEvents(ledger, pool, after))
      for (const event of events)
        if (this.observeRecord(event) && this.findUnrecorded() === undefined) return undefined;
    return this.findUnrecorded();
  }

  /** Throws `BrokenChainError` unless an observed record covers each gap. */
  check(): void {
    const position = this.findUnrecorded();
    if (position !== undefined) throw new BrokenChainError(position, "its payload is missing");
  }

  /** Like `check`, after `findUnrecordedInLedger`. */
  async checkAgainstLedger(ledger: Pick<Ledger, "read">, pool: string, after: number): Promise<void> {
    if ((await this.findUnrecordedInLedger(ledger, pool, after)) !== undefined) this.check();
  }
}
