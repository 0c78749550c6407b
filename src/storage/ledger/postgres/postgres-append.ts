// Writes the appends of several streams in one transaction.
import { encodeEvents } from "../commit-row.ts";
import { compressFacts } from "../facts-compression.ts";
import type { PoolCall } from "../group-commit.ts";
import type { Commit } from "../ledger.ts";
import { DataBuilder } from "./postgres-routines.ts";
import type { Procedure, ProcedureCaller, Routine } from "./postgres-routines.ts";

/**
 * `expectedHash` is the hash before the append's first commit. The ranges of `events` and, in format 2, of `facts` in the
 * parameter `data` follow.
 */
type RowArgs = [
  stream: string,
  expectedHash: string,
  first: number,
  last: number,
  previousHash: string,
  hash: string,
  ...ranges: number[],
];

/** The columns of a segment after `stream_id`, from the `RowArgs` r. */
const ROW_VALUES = `(r->>2)::bigint, (r->>3)::bigint, r->>4, r->>5,
  substr(data, (r->>6)::integer, (r->>7)::integer), substr(data, (r->>8)::integer, (r->>9)::integer)`;

/** For a stream whose head is not in the active segment, or not the expected one. Returns whether `row_list` ends it. */
const APPEND_TO_STREAM = `
  CREATE FUNCTION append_to_stream(stream_name text, row_list jsonb, data bytea) RETURNS boolean LANGUAGE plpgsql AS $$
  DECLARE
    head record := find_head(stream_name);
  BEGIN
    IF (head.head_position + 1, head.head_hash) <> ((row_list->0->>2)::bigint, row_list->0->>1) THEN
      RETURN head.head_hash = row_list->-1->>5;
    END IF;
    IF head.stream_id IS NULL THEN INSERT INTO streams (name) VALUES (stream_name) RETURNING id INTO head.stream_id; END IF;
    INSERT INTO extents SELECT head.stream_id, head.head_position, active_segment FROM leasehold_settings
      ON CONFLICT (stream_id, after_position) DO UPDATE SET segment_id = excluded.segment_id;
    INSERT INTO active_rows SELECT head.stream_id, ${ROW_VALUES} FROM jsonb_array_elements(row_list) r;
    RETURN true;
  END $$;`;

/**
 * Takes one append for each of `streams`, and returns the streams that do not end with theirs. One statement with a
 * cached plan writes every append that continues a row of the active segment, which is nearly every one.
 */
const APPEND: Procedure<{ streams: string[]; rows: RowArgs[] }, string[] | null> = {
  name: "append_commits",
  kind: "append",
  variables: "written text[];",
  body: `
    LOCK TABLE leasehold_settings IN ROW SHARE MODE;
    PERFORM pg_advisory_xact_lock(get_lock_key(name)) FROM jsonb_array_elements_text(args->'streams') name;
    WITH accepted AS (
      SELECT s.id, s.name, r FROM jsonb_array_elements(args->'rows') r,
        LATERAL (SELECT id, name FROM streams WHERE name = r->>0 LIMIT 1) s
      WHERE r->>1 = (SELECT hash FROM active_rows WHERE stream_id = s.id ORDER BY last DESC LIMIT 1)
    ), inserted AS (
      INSERT INTO active_rows SELECT id, ${ROW_VALUES} FROM accepted
    )
    SELECT coalesce(array_agg(name), '{}') INTO written FROM accepted;
    IF cardinality(written) < jsonb_array_length(args->'rows') THEN
      SELECT json_agg(name) FILTER (WHERE NOT append_to_stream(name, row_list, data)) INTO result FROM (
        SELECT r->>0 AS name, jsonb_agg(r ORDER BY number) AS row_list
        FROM jsonb_array_elements(args->'rows') WITH ORDINALITY a (r, number) WHERE r->>0 <> ALL (written) GROUP BY 1
      ) remaining;
    END IF;`,
};

export const SET_IMPORTING: Procedure<{ pool: string; isImporting: boolean }, null> = {
  name: "set_importing",
  kind: "append",
  body: `
    IF (args->'isImporting')::boolean THEN
      INSERT INTO unfinished_imports VALUES (args->>'pool') ON CONFLICT DO NOTHING;
    ELSE
      DELETE FROM unfinished_imports WHERE pool = args->>'pool';
    END IF;`,
};

export const APPEND_ROUTINES: readonly Routine[] = [APPEND_TO_STREAM, APPEND, SET_IMPORTING];

interface EncodedCommit {
  readonly commit: Commit;
  readonly events: Uint8Array;
}

export interface AppendCall extends PoolCall {
  readonly commits: readonly EncodedCommit[];
  readonly bytes: number;
}

export function createAppendCall(pool: string, commits: readonly Commit[]): AppendCall {
  const encoded = commits.map((commit) => ({ commit, events: Buffer.from(encodeEvents(commit)) }));
  return { pool, commits: encoded, bytes: encoded.reduce((sum, { events }) => sum + events.length, 0) };
}

export interface AppendResult {
  /** The streams that do not end with their call's last commit. */
  readonly conflictingStreams: readonly string[];
  readonly rowCount: number;
  readonly bytes: number;
}

/** No two calls may have the same stream. */
export async function appendCalls(caller: ProcedureCaller, calls: readonly AppendCall[]): Promise<AppendResult> {
  const builder = new DataBuilder();
  const rows = calls.flatMap(({ pool, commits }) =>
    commits.map(({ commit: { previous, position, hash, format, facts }, events }): RowArgs => {
      const ranges = [...builder.add(events), ...(format === 1 ? [] : builder.add(compressFacts(facts)))];
      return [pool, commits[0]!.commit.previous.hash, previous.position + 1, position, previous.hash, hash, ...ranges];
    }),
  );
  // Every writer locks streams in the same order, so none deadlocks.
  const [streams, data] = [calls.map(({ pool }) => pool).sort(), builder.build()];
  const conflictingStreams = (await caller.call(APPEND, { streams, rows }, { data })) ?? [];
  return { conflictingStreams, rowCount: rows.length, bytes: data.length };
}
