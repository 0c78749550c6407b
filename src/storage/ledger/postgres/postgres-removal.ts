// Trims, redacts and deletes streams. These change what can be read, and `postgres-segments.ts` removes the bytes.
import { hash } from "node:crypto";
import { encodeEvents } from "../commit-row.ts";
import { BrokenChainError } from "../ledger.ts";
import type { Head, Redaction } from "../ledger.ts";
import type { Rewrite } from "../row-scans.ts";
import { readBatch } from "./postgres-reader.ts";
import { DataBuilder, LOCK_SEGMENTS } from "./postgres-routines.ts";
import type { Procedure, ProcedureCaller, Routine } from "./postgres-routines.ts";

const FIND_SEGMENT = `
  CREATE FUNCTION find_segment(id bigint, event_position bigint) RETURNS bigint LANGUAGE sql STABLE
  RETURN (
    SELECT segment_id FROM extents WHERE stream_id = id AND after_position < event_position
    ORDER BY after_position DESC LIMIT 1
  );`;

/** Returns false if the stream has commits, but none that ends at `start`. */
export const TRIM: Procedure<{ stream: string; start: Head }, boolean> = {
  name: "trim_stream",
  kind: "maintenance",
  variables: `
    new_position bigint := args->'start'->'position'; new_hash text := args->'start'->>'hash';
    head record; segment bigint; is_valid boolean := true;`,
  body: `
    PERFORM pg_advisory_xact_lock(get_lock_key(args->>'stream'));
    IF new_position > coalesce((SELECT start_position FROM streams WHERE name = args->>'stream'), 0) THEN
      head := find_head(args->>'stream');
      segment := find_segment(head.stream_id, new_position);
      IF segment IS NOT NULL THEN
        EXECUTE format('SELECT EXISTS (SELECT FROM segment_%s WHERE (stream_id, last, hash) = ($1, $2, $3))', segment)
          INTO is_valid USING head.stream_id, new_position, new_hash;
      END IF;
      INSERT INTO streams (name, start_position, start_hash) SELECT args->>'stream', new_position, new_hash WHERE is_valid
        ON CONFLICT (name) DO UPDATE SET start_position = new_position, start_hash = new_hash;
    END IF;
    result := to_json(is_valid);`,
};

/** A later stream of the same name gets another id, so it never sees these rows. */
export const DELETE_STREAM: Procedure<{ stream: string; head: Head | undefined }, null> = {
  name: "delete_stream",
  kind: "maintenance",
  variables: "head record;",
  body: `
    PERFORM pg_advisory_xact_lock(get_lock_key(args->>'stream'));
    head := find_head(args->>'stream');
    IF NOT args ? 'head'
      OR (head.head_position, head.head_hash) = ((args->'head'->'position')::bigint, args->'head'->>'hash') THEN
      DELETE FROM streams WHERE id = head.stream_id;
    END IF;`,
};

type RewriteArgs = [last: number, expectedDigest: string, start: number, length: number];

/** Replaces `events` in each row where they still have the expected digest, and returns the positions of those rows. */
const REPLACE_EVENTS: Procedure<{ stream: string; rows: RewriteArgs[] }, number[]> = {
  name: "replace_events",
  kind: "maintenance",
  variables: "stream bigint; part record; updated bigint[]; positions bigint[] := '{}';",
  body: `
    ${LOCK_SEGMENTS}
    SELECT id INTO stream FROM streams WHERE name = args->>'stream';
    FOR part IN
      SELECT find_segment(stream, (r->0)::bigint) AS segment, jsonb_agg(r) AS row_list
      FROM jsonb_array_elements(args->'rows') r GROUP BY 1
    LOOP
      CONTINUE WHEN part.segment IS NULL;
      EXECUTE format($query$
        WITH updated AS (
          UPDATE segment_%1$s SET events = substr($3, (r->2)::integer, (r->3)::integer)
          FROM jsonb_array_elements($2) r
          WHERE ctid = (
            SELECT ctid FROM segment_%1$s
            WHERE stream_id = $1 AND last = (r->0)::bigint AND sha256(events) = decode(r->>1, 'hex')
          )
          RETURNING last
        )
        SELECT array_agg(last) FROM updated$query$, part.segment
      ) INTO updated USING stream, part.row_list, data;
      positions := positions || updated;
      UPDATE segments SET has_redactions = true WHERE id = part.segment AND NOT has_redactions;
    END LOOP;
    result := to_json(positions);`,
};

export const REMOVAL_ROUTINES: readonly Routine[] = [FIND_SEGMENT, TRIM, DELETE_STREAM, REPLACE_EVENTS];

export interface RewriteContext {
  readonly caller: ProcedureCaller;
  readonly stream: string;
  readonly rewritePayloads: Redaction["rewritePayloads"];
  readonly signal: AbortSignal | undefined;
}

/** Plans the rewrite again after a concurrent redaction, or after an attempt whose response was lost. */
async function replanRewrite(context: RewriteContext, { original }: Rewrite): Promise<Rewrite | undefined> {
  const { caller, stream, rewritePayloads, signal } = context;
  const after = original.previous.position;
  const [current] = (await readBatch(caller, { stream, after, maxRows: 1 }, signal)).commits;
  if (current?.hash !== original.hash) return undefined;
  if (current.payloads.every((stored, index) => stored === original.payloads[index]))
    throw new BrokenChainError(after + 1, "the payloads of its commit are not in their stored form");
  const payloads = rewritePayloads(current);
  return payloads && { original: current, payloads };
}

export async function applyRewrites(context: RewriteContext, rewrites: readonly Rewrite[]): Promise<void> {
  const { caller, stream, signal } = context;
  const builder = new DataBuilder();
  const rows = rewrites.map(({ original, payloads }): RewriteArgs => {
    const digest = hash("sha256", encodeEvents(original));
    return [original.position, digest, ...builder.add(Buffer.from(encodeEvents({ ...original, payloads })))];
  });
  const updated = new Set(await caller.call(REPLACE_EVENTS, { stream, rows }, { data: builder.build(), signal }));
  const remaining: Rewrite[] = [];
  for (const rewrite of rewrites) {
    const replanned = updated.has(rewrite.original.position) ? undefined : await replanRewrite(context, rewrite);
    if (replanned !== undefined) remaining.push(replanned);
  }
  if (remaining.length > 0) await applyRewrites(context, remaining);
}
