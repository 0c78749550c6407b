// The queries of a ledger. A purge may drop a segment between a call's lookup and its read, which then is retried.
import { decodeRows, measureRow } from "../commit-row.ts";
import type { StoredRow } from "../commit-row.ts";
import { BrokenChainError } from "../ledger.ts";
import type { Head } from "../ledger.ts";
import type { CommitBatch } from "../row-scans.ts";
import type { Procedure, ProcedureCaller, Routine } from "./postgres-routines.ts";

/** A batch ends with the row that exceeds this size. */
const MAX_BATCH_BYTES = 256 * 1024;

/** `segment_id` is that of the stream's last extent. */
const FIND_HEAD = `
  CREATE FUNCTION find_head(
    stream_name text, OUT stream_id bigint, OUT segment_id bigint, OUT head_position bigint, OUT head_hash text
  ) LANGUAGE plpgsql AS $$
  DECLARE
    last_position bigint; last_hash text;
  BEGIN
    SELECT s.id, s.start_position, s.start_hash,
      (SELECT e.segment_id FROM extents e WHERE e.stream_id = s.id ORDER BY e.after_position DESC LIMIT 1)
    INTO stream_id, head_position, head_hash, segment_id FROM streams s WHERE s.name = stream_name;
    IF segment_id IS NOT NULL THEN
      EXECUTE format('SELECT last, hash FROM segment_%s WHERE stream_id = $1 ORDER BY last DESC LIMIT 1', segment_id)
        INTO last_position, last_hash USING stream_id;
    END IF;
    head_position := coalesce(last_position, head_position, 0);
    head_hash := coalesce(last_hash, head_hash, '');
  END $$;`;

export const READ_HEADS: Procedure<string[], Head[]> = {
  name: "read_heads",
  kind: "head",
  body: `
    SELECT json_agg(json_build_object('position', h.head_position, 'hash', h.head_hash) ORDER BY a.number) INTO result
    FROM jsonb_array_elements_text(args) WITH ORDINALITY a (name, number), find_head(a.name) h;`,
};

export const READ_START: Procedure<{ stream: string }, Head | null> = {
  name: "read_start",
  kind: "read",
  body: `
    SELECT json_build_object('position', start_position, 'hash', start_hash) INTO result
    FROM streams WHERE name = args->>'stream';`,
};

/** The streams that have a commit, between two exclusive bounds. */
export const LIST_STREAMS: Procedure<{ after: string; before: string }, string[] | null> = {
  name: "list_streams",
  kind: "read",
  body: `
    SELECT json_agg(name ORDER BY name) INTO result FROM streams s
    WHERE name > args->>'after' AND name < args->>'before'
      AND (SELECT true FROM extents WHERE stream_id = s.id LIMIT 1);`,
};

export const IS_IMPORTING: Procedure<{ pool: string }, boolean> = {
  name: "is_importing",
  kind: "read",
  body: "result := to_json(EXISTS (SELECT FROM unfinished_imports WHERE pool = args->>'pool'));",
};

/** `events` and `facts` are in hexadecimal. */
type ResultRow = [
  first: number,
  last: number,
  previousHash: string,
  hash: string,
  events: string,
  facts: string | null,
];
type BatchResult = [start: Head, isAtHead: boolean, rows: ResultRow[]];

/** Reads from one extent. It concatenates the result, because the JSON functions escape character by character. */
const READ_BATCH: Procedure<{ stream: string; after: number; maxRows: number; maxBytes: number }, BatchResult> = {
  name: "read_batch",
  kind: "read",
  variables: "after bigint := args->'after'; location record; row_list text; has_more boolean;",
  body: `
    SELECT s.id, s.start_position, s.start_hash,
      (SELECT segment_id FROM extents WHERE stream_id = s.id AND after_position <= after
       ORDER BY after_position DESC LIMIT 1) AS segment_id,
      (SELECT min(after_position) FROM extents WHERE stream_id = s.id AND after_position > after) AS end_position
    INTO location FROM streams s WHERE s.name = args->>'stream';
    IF location.segment_id IS NOT NULL AND after >= location.start_position THEN
      EXECUTE format($query$
        SELECT
          string_agg(concat(
            '[', first, ',', last, ',', to_json(previous_hash), ',', to_json(hash), ',"', encode(events, 'hex'), '",',
            coalesce('"' || encode(facts, 'hex') || '"', 'null'), ']'
          ), ',' ORDER BY last) FILTER (WHERE is_included),
          NOT bool_and(is_included)
        FROM (
          SELECT *, row_number() OVER w <= $4 AND sum(bytes) OVER w - bytes < $5 AS is_included
          FROM (
            SELECT *, octet_length(events) + coalesce(octet_length(facts), 0) AS bytes FROM segment_%s
            WHERE stream_id = $1 AND last > $2 AND last <= coalesce($3, 9223372036854775807) ORDER BY last LIMIT $4 + 1
          ) candidates
          WINDOW w AS (ORDER BY last ROWS UNBOUNDED PRECEDING)
        ) batch$query$, location.segment_id
      ) INTO row_list, has_more
      USING location.id, after, location.end_position, (args->'maxRows')::integer, (args->'maxBytes')::integer;
    END IF;
    result := concat(
      '[', json_build_object('position', coalesce(location.start_position, 0), 'hash', coalesce(location.start_hash, '')),
      ',', to_json(location.end_position IS NULL AND has_more IS NOT TRUE), ',[', row_list, ']]'
    );`,
};

export const READ_ROUTINES: readonly Routine[] = [
  FIND_HEAD,
  READ_HEADS,
  READ_START,
  LIST_STREAMS,
  IS_IMPORTING,
  READ_BATCH,
];

export interface BatchRequest {
  readonly stream: string;
  readonly after: number;
  readonly maxRows: number;
}

export async function readBatch(
  caller: ProcedureCaller,
  request: BatchRequest,
  signal?: AbortSignal,
): Promise<CommitBatch> {
  const { after } = request;
  const [start, isAtHead, rows] = await caller.call(READ_BATCH, { ...request, maxBytes: MAX_BATCH_BYTES }, { signal });
  if (rows.length === 0 && !isAtHead && after >= start.position)
    throw new BrokenChainError(after + 1, "the event is missing");
  const storedRows = rows.map(([first, last, , hash, events, facts]): StoredRow => [
    first,
    last,
    hash,
    Buffer.from(events, "hex"),
    facts === null ? null : Buffer.from(facts, "hex"),
  ]);
  const previousHashes = rows.map(([, , previousHash]) => previousHash);
  const commits = decodeRows(storedRows, after, previousHashes);
  const chars = storedRows.reduce((sum, row) => sum + measureRow(row), 0);
  return { start, commits, chars, isAtHead: isAtHead && commits.length === rows.length };
}
