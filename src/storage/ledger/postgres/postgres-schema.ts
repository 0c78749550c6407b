// The tables of a ledger, and their creation and migration.
//
// PostgreSQL leaves the bytes of a deleted or updated row in its pages, also after VACUUM, and VACUUM FULL would block
// appends. So commits are stored in **segments**: tables of a bounded size, which all streams share. Appends go to the
// active one. A removal only changes what can be read, and a purge replaces each affected segment with a copy of its live
// rows. An **extent** locates a stream's commits: those after its position, up to the next extent's, are in its segment.
// An append updates no row, so another application's long transaction, which holds back VACUUM, does not slow it down.
import { SQLSTATE } from "./postgres-connection.ts";
import type { PostgresConnection } from "./postgres-connection.ts";
import { createRoutines, SCHEMA_VERSION } from "./postgres-routines.ts";
import { APPEND_ROUTINES } from "./postgres-append.ts";
import { READ_ROUTINES } from "./postgres-reader.ts";
import { REMOVAL_ROUTINES } from "./postgres-removal.ts";
import { SEGMENT_ROUTINES } from "./postgres-segments.ts";
import { WAL_ROUTINES } from "./postgres-wal.ts";

const TABLES = `
  CREATE TABLE leasehold_settings (version integer NOT NULL, active_segment bigint NOT NULL);
  CREATE TABLE streams (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text COLLATE "C" NOT NULL UNIQUE,
    start_position bigint NOT NULL DEFAULT 0,
    start_hash text NOT NULL DEFAULT ''
  );
  CREATE TABLE segments (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    state text NOT NULL CHECK (state IN ('active', 'sealed', 'unused')),
    bytes bigint NOT NULL DEFAULT 0,
    has_redactions boolean NOT NULL DEFAULT false,
    is_copy boolean NOT NULL DEFAULT false
  );
  CREATE TABLE extents (
    stream_id bigint,
    after_position bigint,
    segment_id bigint NOT NULL,
    PRIMARY KEY (stream_id, after_position)
  );
  CREATE INDEX ON extents (segment_id);
  CREATE TABLE unfinished_imports (pool text COLLATE "C" PRIMARY KEY);
  CREATE VIEW extent_states AS
    SELECT e.*, s.start_position,
      s.id IS NULL OR e.after_position < s.start_position AS has_removed_rows,
      s.id IS NOT NULL AND NOT EXISTS (
        SELECT FROM extents n
        WHERE n.stream_id = e.stream_id AND n.after_position > e.after_position AND n.after_position <= s.start_position
      ) AS has_live_rows
    FROM extents e LEFT JOIN streams s ON s.id = e.stream_id;`;

/** Element n migrates from version n to n + 1, and must set `leasehold_settings.version`. */
function listMigrations(): string[] {
  const routines = [APPEND_ROUTINES, READ_ROUTINES, REMOVAL_ROUTINES, SEGMENT_ROUTINES, WAL_ROUTINES].flat();
  return [
    `${TABLES} ${createRoutines(routines)}
     INSERT INTO leasehold_settings VALUES (1, 0);
     SELECT activate_segment(create_segment_table('active'));`,
  ];
}

/** Whether the schema has a ledger. It reads the catalog's tables, because a cached lookup may predate a lock. */
function createExistenceQuery(schema: string): string {
  return `SELECT EXISTS (
    SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE n.nspname = '${schema}' AND c.relname = 'leasehold_settings'
  )`;
}

/** One message of the simple query protocol, so the server holds the lock only while it executes. */
function createMigrationScript(schema: string): string {
  const steps = listMigrations().map(
    (script, version) => `IF stored_version <= ${version} THEN EXECUTE $script$ ${script} $script$; END IF;`,
  );
  return `
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET LOCAL search_path = "${schema}", pg_temp;
    DO $migration$
    DECLARE
      stored_version integer := 0;
    BEGIN
      IF current_setting('fsync') = 'off' THEN
        RAISE 'fsync is off, so it cannot make a commit durable' USING ERRCODE = '${SQLSTATE.notDurable}';
      END IF;
      PERFORM pg_advisory_xact_lock(hashtextextended('leasehold ${schema}', 0));
      -- IF NOT EXISTS would require the privilege to create a schema.
      IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '${schema}') THEN CREATE SCHEMA "${schema}"; END IF;
      IF (${createExistenceQuery(schema)}) THEN
        SELECT version INTO stored_version FROM leasehold_settings;
      END IF;
      ${steps.join("\n")}
    END $migration$`;
}

async function readVersion(connection: PostgresConnection): Promise<number> {
  const { schema } = connection.url;
  if (!(await connection.run("read", { text: createExistenceQuery(schema) }))) return 0;
  return (await connection.run("read", { text: `SELECT version FROM "${schema}".leasehold_settings` })) as number;
}

/** Creates or migrates the schema unless `isReadOnly`, and rejects one of a newer release. */
export async function prepareSchema(connection: PostgresConnection, isReadOnly: boolean): Promise<void> {
  const { schema } = connection.url;
  const version = await readVersion(connection);
  if (version === SCHEMA_VERSION) return;
  if (version > SCHEMA_VERSION) {
    const problem = `schema "${schema}" was written by a newer release of Leasehold; upgrade to use this ledger`;
    throw connection.createError("ledger_unsupported", problem);
  }
  if (isReadOnly) throw connection.createError("ledger_not_found", `schema "${schema}" has no ledger`);
  await connection.run("maintenance", { text: createMigrationScript(schema) });
}
