// An export is JSON Lines. A line is a whole event, followed by `hash` and, with a payload, `salt` and `payload`. After
// `hash`, the first line has the fields of `ExportHeader`, and each event of a snapshot has its `snapshotId`.
import { z } from "zod";
import { LeaseholdError } from "../protocol/errors.ts";
import { skipString } from "../protocol/json.ts";
import type { UntypedLedgerEvent } from "../storage/ledger/chain.ts";
import { toEventRecords } from "../storage/ledger/event-records.ts";
import type { EventRecord } from "../storage/ledger/event-records.ts";
import { BrokenChainError } from "../storage/ledger/ledger.ts";
import type { Commit } from "../storage/ledger/ledger.ts";
import { SNAPSHOT_ID } from "../storage/snapshots/format.ts";
import { accessRecords } from "./export-access.ts";

/** About 150,000 token records. */
export const MAX_ACCESS_CHARS = 32 * 1024 * 1024;
/** Bounded, because V8 can overflow its stack on a repetition of millions. */
const WHITESPACE = /\s{1,1024}/g;

const head = z.string().regex(/^\d{1,15}:[0-9a-f]{64}$/);

const exportHeader = z
  .object({
    /** The pool's head when the export began, so that a truncated export is detected. */
    exportHead: head,
    /** The last trimmed event. */
    exportStart: head,
    /** The tenants whose payloads were omitted, or true for all. */
    redacted: z.union([z.literal(true), z.array(z.string())]),
    accessRecords,
  })
  .partial();
export type ExportHeader = z.infer<typeof exportHeader>;
export type Redacted = ExportHeader["redacted"];

/** What a line has apart from its event. */
export interface LineFields extends ExportHeader {
  readonly snapshotId?: string | undefined;
}

/** Puts the fields in their canonical order. */
export function createExportHeader(header: ExportHeader): ExportHeader {
  if (JSON.stringify(header.accessRecords ?? []).length <= MAX_ACCESS_CHARS) return exportHeader.parse(header);
  throw new LeaseholdError(
    "too_large",
    `${header.accessRecords!.length} token records exceed an export's ${MAX_ACCESS_CHARS} characters; use ledger backup, or --no-payloads`,
  );
}

export function getTenantId({ data }: UntypedLedgerEvent): string | undefined {
  return (data as { tenantId?: string }).tenantId;
}

function serializeLine({ body, hash, salt, payload }: EventRecord, fields: LineFields | undefined): string {
  const rest = JSON.stringify({ hash, ...fields, salt }).slice(1, -1);
  return `${body.slice(0, -1)},${rest}${payload === undefined ? "" : `,"payload":${payload}`}}`;
}

/** `header` is added to the commit's first line. */
export function formatExportLines(commit: Commit, snapshotId?: string, header?: ExportHeader): string[] {
  return toEventRecords(commit).map((record, index) =>
    serializeLine(record, { ...(index === 0 ? header : undefined), snapshotId }),
  );
}

/** Normalizes whitespace and string escapes, which differ between tools and change no value. */
function normalizeJson(json: string): string {
  let [normalized, end] = ["", 0];
  for (let start; (start = json.indexOf('"', end)) >= 0;) {
    normalized += json.slice(end, start).replace(WHITESPACE, "");
    end = skipString(json, start);
    normalized += JSON.stringify(JSON.parse(json.slice(start, end)));
  }
  return normalized + json.slice(end).replace(WHITESPACE, "");
}

/** `JSON.parse` accepts any depth, but `JSON.stringify` can overflow the stack. */
function reserialize(value: unknown, position: number): string {
  try {
    return JSON.stringify(value);
  } catch {
    throw new BrokenChainError(position, "it is nested deeper than any event");
  }
}

function parseHeader(fields: Record<string, unknown>, position: number): ExportHeader {
  const { data, error } = exportHeader.safeParse(fields);
  if (error) throw new BrokenChainError(position, `its ${String(error.issues[0]!.path[0])} is not valid`);
  return data;
}

/** `position` is that of the pool's next event, and locates an error. */
export function parseLine(line: string, position: number, isFirst: boolean): [EventRecord, LineFields] {
  let parsed: Record<string, unknown>;
  try {
    parsed = Object(JSON.parse(line)) as Record<string, unknown>;
  } catch {
    throw new BrokenChainError(position, "it is not one complete JSON object; an export has an event on each line");
  }
  const { hash, exportHead, exportStart, redacted, accessRecords, snapshotId, salt, payload, ...body } = parsed;
  const isValidId = snapshotId === undefined || (typeof snapshotId === "string" && SNAPSHOT_ID.test(snapshotId));
  if (typeof hash !== "string" || typeof body.position !== "number" || typeof (salt ?? "") !== "string" || !isValidId) {
    throw new BrokenChainError(position, "it is not a line of `leasehold audit export`");
  }
  const header = isFirst ? parseHeader({ exportHead, exportStart, redacted, accessRecords }, position) : undefined;
  const fields = { ...header, snapshotId };
  const record: EventRecord = {
    position: body.position,
    body: reserialize(body, position),
    hash,
    salt: salt as string | undefined,
    payload: payload === undefined ? undefined : reserialize(payload, position),
  };
  // Parsing accepts duplicate fields and rounds numbers, so a line could show content that the hash does not cover.
  const exported = serializeLine(record, fields);
  if (line !== exported && normalizeJson(line) !== exported) {
    throw new BrokenChainError(position, "a field was added, repeated or moved, or a number was rewritten");
  }
  return [record, fields];
}
