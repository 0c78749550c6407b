// A snapshot is a stream of commits in the ledger's store: `SnapshotStarted`, any number of `SnapshotPayloads`, any
// number of `SnapshotRows`, and `SnapshotEnded`. The first and the last event each have a commit of their own.
import { z } from "zod";
import type { Random } from "../../platform/random.ts";
import { LedgerError } from "../ledger/ledger.ts";

/** The version of the stored events and rows. Every later release must read it. */
export const SNAPSHOT_VERSION = 1;

/** The length of `Number.MAX_SAFE_INTEGER`. */
const POSITION_DIGITS = 16;

export const SNAPSHOT_ID = /^\d{16}-[\w-]+$/;

const integer = z.number().int();

export const snapshotEventData = {
  /** The state is that after the pool's event at `head`, whose time is `at`. */
  SnapshotStarted: z.object({
    version: integer,
    head: z.object({ position: integer, hash: z.string() }),
    at: integer,
    ledgerId: z.string(),
    restores: z.array(z.object({ position: integer, restoreId: z.string() })),
  }),
  /**
   * The payloads of one tenant's events at `positions`. Each commit has higher positions than the one before it. The
   * event never had a payload if they were removed from the history before the snapshot was built.
   */
  SnapshotPayloads: z.object({ tenantId: z.string(), positions: z.array(integer) }),
  SnapshotRows: z.object({ table: z.string(), rows: z.array(z.tuple([z.string(), z.unknown()])) }),
  /** `bytes` is the uncompressed size of the rows and payloads. */
  SnapshotEnded: z.object({ bytes: integer }),
} as const;

export type SnapshotEventType = keyof typeof snapshotEventData;
export type SnapshotEventData<Type extends SnapshotEventType> = z.infer<(typeof snapshotEventData)[Type]>;
export type SnapshotEvent<Type extends SnapshotEventType = SnapshotEventType> = {
  [T in Type]: { readonly type: T; readonly data: SnapshotEventData<T>; readonly payload?: string | undefined };
}[Type];

export type SnapshotHeader = Omit<SnapshotEventData<"SnapshotStarted">, "version">;

/** A complete snapshot. It has the fields of its `SnapshotTaken`. */
export interface Snapshot extends SnapshotHeader {
  readonly snapshotId: string;
  /** The head hash of its stream. */
  readonly digest: string;
  readonly bytes: number;
}

export interface SnapshotRow {
  readonly table: string;
  readonly key: string;
  readonly row: unknown;
}

/** The payload of the pool's event at `position`. `text` is undefined if it has been removed. */
export interface SnapshotPayload {
  readonly position: number;
  readonly tenantId: string;
  readonly text: string | undefined;
}

/** The snapshot's stream is corrupt, or was deleted while it was read. The pool's history may be intact. */
export class CorruptSnapshotError extends LedgerError {
  readonly snapshotId: string;
  readonly problem: string;

  constructor(snapshotId: string, problem: string, options?: ErrorOptions) {
    super("ledger_damaged", `snapshot ${snapshotId} is corrupt: ${problem}`, options);
    this.snapshotId = snapshotId;
    this.problem = problem;
  }
}

/** Ids sort by position. The random part separates concurrent writers, and the branches of a restored ledger. */
export function createSnapshotId(position: number, random: Random): string {
  return `${String(position).padStart(POSITION_DIGITS, "0")}-${random.id().replaceAll(/\W/g, "-")}`;
}

export function getSnapshotPosition(snapshotId: string): number {
  return Number(snapshotId.slice(0, POSITION_DIGITS));
}

const TEXTS_FIELD = ',"payloads":[';

/** The payload of a `SnapshotPayloads`. The lengths let a reader extract each JSON text without re-serializing it. */
export function joinPayloadTexts(texts: readonly string[]): string {
  return `{"lengths":[${texts.map(({ length }) => length).join()}]${TEXTS_FIELD}${texts.join()}]}`;
}

export function splitPayloadTexts(joined: string): string[] {
  const lengthsEnd = joined.indexOf(TEXTS_FIELD);
  const { lengths } = JSON.parse(`${joined.slice(0, lengthsEnd)}}`) as { lengths: number[] };
  let offset = lengthsEnd + TEXTS_FIELD.length;
  return lengths.map((length) => joined.slice(offset, (offset += length + 1) - 1));
}
