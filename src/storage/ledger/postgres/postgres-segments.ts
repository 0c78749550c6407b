// Seals, rewrites and drops the segments that `postgres-schema.ts` describes. Only sealing takes a lock that an append
// needs, and it holds that for one commit.
import { sleep } from "../../../platform/clock.ts";
import type { StoreTask } from "../ledger.ts";
import { LOCK_SEGMENTS } from "./postgres-routines.ts";
import type { Procedure, ProcedureCaller, Routine } from "./postgres-routines.ts";

/** A purge copies at least this much, and a ledger has a table for each multiple. */
const SEGMENT_BYTES = 32 * 1024 * 1024;
/** A writer checks the size of the active segment this many times while it fills one. */
const SIZE_CHECKS_PER_SEGMENT = 16;
/** An estimate of a row without `events` and `facts`, with its index entry. */
const ROW_OVERHEAD_BYTES = 240;
/** How long a purge waits for another session's lock, such as that of `pg_dump`. */
const LOCK_WAIT_MS = 10_000;
const LOCK_RETRY_MS = 100;

/** Without statistics, ANALYZE copies no content to the catalog. Without compression, a search of the files finds it. */
const CREATE_SEGMENT_TABLE = `
  CREATE FUNCTION create_segment_table(initial_state text, OUT new_id bigint) LANGUAGE plpgsql AS $$
  BEGIN
    INSERT INTO segments (state) VALUES (initial_state) RETURNING id INTO new_id;
    EXECUTE format(
      'CREATE TABLE segment_%1$s (
         stream_id bigint, first bigint NOT NULL, last bigint, previous_hash text NOT NULL, hash text NOT NULL,
         events bytea NOT NULL, facts bytea, PRIMARY KEY (stream_id, last)
       ) WITH (toast_tuple_target = 8160);
       ALTER TABLE segment_%1$s ALTER events SET STORAGE EXTERNAL, ALTER events SET STATISTICS 0,
         ALTER facts SET STORAGE EXTERNAL, ALTER facts SET STATISTICS 0', new_id
    );
  END $$;`;

/** The view gives appends a fixed name, and so a cached plan. */
const ACTIVATE_SEGMENT = `
  CREATE FUNCTION activate_segment(id bigint) RETURNS void LANGUAGE plpgsql AS $$
  BEGIN
    UPDATE leasehold_settings SET active_segment = id;
    EXECUTE format('CREATE OR REPLACE VIEW active_rows AS TABLE segment_%s', id);
  END $$;`;

const MEASURE_SEGMENT = `
  CREATE FUNCTION measure_segment(id bigint) RETURNS bigint LANGUAGE sql
  RETURN pg_total_relation_size(to_regclass('segment_' || id));`;

/** Seals the active segment if it has `minBytes`, or is the segment `id`. Returns false after a lock timeout. */
const SEAL_SEGMENT: Procedure<{ minBytes: number } | { id: number }, boolean> = {
  name: "seal_segment",
  kind: "maintenance",
  variables: "active bigint; successor bigint;",
  body: `
    ${LOCK_SEGMENTS}
    SELECT active_segment INTO active FROM leasehold_settings;
    result := 'true';
    IF active = (args->'id')::bigint OR measure_segment(active) >= (args->'minBytes')::bigint THEN
      BEGIN
        successor := create_segment_table('active');
        -- It waits for the running appends. Later ones queue behind it, so it must not wait long.
        SET LOCAL lock_timeout = '40ms';
        LOCK TABLE leasehold_settings IN EXCLUSIVE MODE;
        -- Any lock on the view is now another application's, such as that of pg_dump.
        SET LOCAL lock_timeout = '1ms';
        PERFORM activate_segment(successor);
        UPDATE segments SET state = 'sealed', bytes = measure_segment(id) WHERE id = active;
      EXCEPTION WHEN lock_not_available THEN
        result := 'false';
      END;
    END IF;`,
};

/**
 * The segments that have bytes of removed data. With `isComplete`, also those that have taken appends: an aborted append
 * leaves a dead row, which no query can find.
 */
const LIST_DIRTY_SEGMENTS: Procedure<{ isComplete: boolean }, { id: number; state: "active" | "sealed" }[] | null> = {
  name: "list_dirty_segments",
  kind: "maintenance",
  // A running rewrite may copy rows that were removed after it started.
  body: `
    ${LOCK_SEGMENTS}
    SELECT json_agg(json_build_object('id', id, 'state', state) ORDER BY id) INTO result FROM segments
    WHERE state <> 'unused' AND (
      has_redactions OR id IN (SELECT segment_id FROM extent_states WHERE has_removed_rows)
      OR (args->'isComplete')::boolean AND NOT is_copy
    );`,
};

/** It is committed before it is filled: after a crash, the files of an uncommitted table would stay forever. */
const CREATE_SEGMENT: Procedure<null, number> = {
  name: "create_segment",
  kind: "maintenance",
  body: "result := create_segment_table('unused');",
};

/**
 * Copies the live rows of `source` to `target`, with those of small segments, so that frequent purges do not multiply the
 * tables. Returns false if a concurrent call has dropped `target`.
 */
const REWRITE_SEGMENT: Procedure<{ source: number; target: number; mergedBytes: number }, boolean> = {
  name: "rewrite_segment",
  kind: "maintenance",
  variables: "source bigint := args->'source'; target bigint := args->'target'; input bigint;",
  body: `
    ${LOCK_SEGMENTS}
    IF NOT EXISTS (SELECT FROM segments WHERE id = source AND state = 'sealed') THEN
      result := 'true';
    ELSIF NOT EXISTS (SELECT FROM segments WHERE id = target AND state = 'unused') THEN
      result := 'false';
    ELSE
      FOR input IN
        SELECT source UNION ALL SELECT id FROM (
          SELECT id, sum(bytes) OVER (ORDER BY bytes, id) AS total FROM segments WHERE state = 'sealed' AND id <> source
        ) small
        WHERE total + (SELECT bytes FROM segments WHERE id = source) <= (args->'mergedBytes')::bigint
      LOOP
        -- One statement, so that the rows and the extents are judged by the same starts. After it has waited for an
        -- append that moves an empty extent to the active segment, only the conditions on e see the new row.
        EXECUTE format($query$
          WITH copied AS (
            INSERT INTO segment_%s SELECT r.* FROM segment_%s r
            WHERE last > (SELECT start_position FROM streams WHERE id = r.stream_id)
          ), deleted AS (
            DELETE FROM extents e USING extent_states s
            WHERE s.segment_id = $1 AND (e.stream_id, e.after_position) = (s.stream_id, s.after_position)
              AND NOT s.has_live_rows
          )
          UPDATE extents e SET segment_id = $2, after_position = greatest(s.after_position, s.start_position)
          FROM extent_states s
          WHERE e.segment_id = $1 AND (e.stream_id, e.after_position) = (s.stream_id, s.after_position)
            AND s.has_live_rows$query$, target, input
        ) USING input, target;
        UPDATE segments SET state = 'unused' WHERE id = input;
      END LOOP;
      UPDATE segments SET state = 'sealed', bytes = measure_segment(id), is_copy = true WHERE id = target;
      result := 'true';
    END IF;`,
};

/** Marks the sealed segments that have no live row as unused. Returns all unused ones. */
const RELEASE_SEGMENTS: Procedure<null, number[] | null> = {
  name: "release_segments",
  kind: "maintenance",
  body: `
    ${LOCK_SEGMENTS}
    WITH released AS (
      UPDATE segments s SET state = 'unused'
      WHERE state = 'sealed' AND (SELECT true FROM extent_states WHERE segment_id = s.id AND has_live_rows LIMIT 1) IS NULL
      RETURNING id
    )
    DELETE FROM extents WHERE segment_id = ANY (ARRAY(SELECT id FROM released));
    SELECT json_agg(id) INTO result FROM segments WHERE state = 'unused';`,
};

/** Returns false after a lock timeout. */
const DROP_SEGMENT: Procedure<{ id: number }, boolean> = {
  name: "drop_segment",
  kind: "maintenance",
  body: `
    ${LOCK_SEGMENTS}
    result := 'true';
    BEGIN
      SET LOCAL lock_timeout = '20ms';
      DELETE FROM segments WHERE id = (args->'id')::bigint AND state = 'unused';
      IF FOUND THEN EXECUTE format('DROP TABLE segment_%s', (args->'id')::bigint); END IF;
    EXCEPTION WHEN lock_not_available THEN
      result := 'false';
    END;`,
};

export const MEASURE_SEGMENTS: Procedure<null, number> = {
  name: "measure_segments",
  kind: "read",
  body: "SELECT sum(CASE state WHEN 'active' THEN measure_segment(id) ELSE bytes END) INTO result FROM segments;",
};

export const SEGMENT_ROUTINES: readonly Routine[] = [
  CREATE_SEGMENT_TABLE,
  ACTIVATE_SEGMENT,
  MEASURE_SEGMENT,
  SEAL_SEGMENT,
  LIST_DIRTY_SEGMENTS,
  CREATE_SEGMENT,
  REWRITE_SEGMENT,
  RELEASE_SEGMENTS,
  DROP_SEGMENT,
  MEASURE_SEGMENTS,
];

export interface SegmentOptions {
  readonly segmentBytes?: number | undefined;
  readonly lockWaitMs?: number | undefined;
}

export class Segments {
  readonly #caller: ProcedureCaller;
  readonly #segmentBytes: number;
  readonly #lockWaitMs: number;
  /** The first append checks the size, because many short-lived writers can fill a segment too. */
  #uncheckedBytes = Infinity;
  #sizeCheck: Promise<unknown> | undefined;

  constructor(caller: ProcedureCaller, { segmentBytes = SEGMENT_BYTES, lockWaitMs = LOCK_WAIT_MS }: SegmentOptions) {
    this.#lockWaitMs = lockWaitMs;
    this.#caller = caller;
    this.#segmentBytes = segmentBytes;
  }

  /** Seals a full segment in the background. After a failure it only grows until the next check. */
  recordAppend(rowCount: number, bytes: number): void {
    this.#uncheckedBytes += bytes + rowCount * ROW_OVERHEAD_BYTES;
    if (this.#sizeCheck !== undefined || this.#uncheckedBytes < this.#segmentBytes / SIZE_CHECKS_PER_SEGMENT) return;
    this.#uncheckedBytes = 0;
    this.#sizeCheck = this.#caller
      .call(SEAL_SEGMENT, { minBytes: this.#segmentBytes })
      .catch(() => {})
      .finally(() => (this.#sizeCheck = undefined));
  }

  /** Drops the segments that have no live row. Resolves with false if another session's lock has kept one. */
  async dropUnused(signal: AbortSignal | undefined): Promise<boolean> {
    let areDropped = true;
    for (const id of (await this.#caller.call(RELEASE_SEGMENTS, null, { signal })) ?? [])
      if (!(await this.#caller.call(DROP_SEGMENT, { id }, { signal }))) areDropped = false;
    return areDropped;
  }

  /** Removes the bytes of removed data from the tables. Resolves with a manual step if some remain. */
  async purge({ signal, onProgress }: StoreTask, isComplete: boolean): Promise<string | undefined> {
    const { schema } = this.#caller.connection.url;
    const manualStep = `another session, such as pg_dump, has locked the tables of schema "${schema}"; run \`leasehold ledger compact\` after it has ended`;
    await this.dropUnused(signal);
    const dirty = (await this.#caller.call(LIST_DIRTY_SEGMENTS, { isComplete }, { signal })) ?? [];
    for (const [index, { id, state }] of dirty.entries()) {
      const seal = (): Promise<boolean> => this.#caller.call(SEAL_SEGMENT, { id }, { signal });
      if (state === "active" && !(await this.#retryWhileLocked(seal, signal))) return manualStep;
      await this.#rewriteSegment(id, signal);
      await this.dropUnused(signal);
      onProgress?.((index + 1) / (dirty.length + 1));
    }
    return (await this.#retryWhileLocked(() => this.dropUnused(signal), signal)) ? undefined : manualStep;
  }

  async #retryWhileLocked(attempt: () => Promise<boolean>, signal: AbortSignal | undefined): Promise<boolean> {
    const { clock } = this.#caller.connection;
    const endAt = clock.monotonicMs() + this.#lockWaitMs;
    while (!(await attempt())) {
      if (clock.monotonicMs() >= endAt) return false;
      await sleep(clock, LOCK_RETRY_MS, signal);
    }
    return true;
  }

  async #rewriteSegment(source: number, signal: AbortSignal | undefined): Promise<void> {
    for (let isDone = false; !isDone;) {
      const target = await this.#caller.call(CREATE_SEGMENT, null, { signal });
      isDone = await this.#caller.call(
        REWRITE_SEGMENT,
        { source, target, mergedBytes: this.#segmentBytes },
        { signal },
      );
    }
  }
}
