// Each operation is one CALL of a stored procedure that commits before it returns. The server therefore holds no lock
// while it waits for the client, whether that freezes in the middle of a message, before the protocol's Sync, or with a
// large result unread. No state outlives a call, so a transaction pooler works. Content is only ever a bind parameter,
// which the server does not log with an error.
//
// The procedures are part of the stored schema: to change one, add a migration.
import { SQLSTATE } from "./postgres-connection.ts";
import type { PostgresConnection, StatementKind } from "./postgres-connection.ts";

export const SCHEMA_VERSION = 1;

export interface Procedure<Args, Result> {
  readonly name: string;
  readonly kind: StatementKind;
  /** The PL/pgSQL variables. */
  readonly variables?: string;
  /** PL/pgSQL that reads `args` (jsonb) and `data` (bytea), and may set `result` to JSON. It must not RETURN. */
  readonly body: string;
  /** Never set. It only carries the types. */
  readonly signature?: (args: Args) => Result;
}

/** A procedure, or the definition of a function that procedures call. */
export type Routine = Procedure<never, unknown> | string;

export interface CallOptions {
  readonly data?: Buffer | undefined;
  readonly signal?: AbortSignal | undefined;
}

/** Serializes the changes to segments. No append takes it, and no stream has an empty name. */
export const LOCK_SEGMENTS = "PERFORM pg_advisory_xact_lock(get_lock_key(''));";

const COMMON_FUNCTIONS = `
  CREATE FUNCTION begin_call(client_version integer, is_write boolean) RETURNS void LANGUAGE plpgsql AS $$
  BEGIN
    IF pg_is_in_recovery() THEN RAISE 'it is a hot standby' USING ERRCODE = 'read_only_sql_transaction'; END IF;
    IF is_write AND current_setting('fsync') = 'off' THEN
      RAISE 'fsync is off, so it cannot make a commit durable' USING ERRCODE = '${SQLSTATE.notDurable}';
    END IF;
    IF current_setting('synchronous_commit') NOT IN ('on', 'remote_apply') THEN
      PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    -- A cancelled wait for a replica is only a warning. A plan for a table that was still empty must use its index.
    PERFORM set_config('client_min_messages', 'warning', true), set_config('jit', 'off', true),
      set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true);
    IF (SELECT version FROM leasehold_settings) <> client_version THEN
      RAISE 'a newer release of Leasehold has migrated schema "%"; upgrade to use this ledger', current_schema
        USING ERRCODE = '${SQLSTATE.otherVersion}';
    END IF;
    -- A commit is visible before it is replicated if its wait was cancelled, or the server has restarted. This record
    -- makes the call's own commit wait for the replicas, so no result has anything that a promotion could lose.
    IF current_setting('synchronous_standby_names') <> '' THEN
      PERFORM pg_logical_emit_message(true, 'leasehold', ''::bytea);
    END IF;
  END $$;

  CREATE FUNCTION get_lock_key(stream_name text) RETURNS bigint LANGUAGE sql STABLE
  RETURN hashtextextended('leasehold ' || current_schema || ' ' || stream_name, 0);`;

function isWrite({ kind }: Procedure<never, unknown>): boolean {
  return kind === "append" || kind === "maintenance";
}

function createProcedure(procedure: Procedure<never, unknown>): string {
  return `
    CREATE PROCEDURE ${procedure.name}(
      client_version integer, schema_name text, args jsonb, data bytea, INOUT result text
    ) LANGUAGE plpgsql AS $$
    DECLARE ${procedure.variables ?? ""}
    BEGIN
      -- Each statement has to see the commits that precede its locks, whatever the role's default is.
      IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
      END IF;
      PERFORM set_config('search_path', quote_ident(schema_name) || ', pg_temp', true);
      PERFORM begin_call(client_version, ${isWrite(procedure)});
      ${procedure.body}
      COMMIT;
    END $$;`;
}

/** Creates `routines` in the first schema of the `search_path`. None contains its name, so the schema can be renamed. */
export function createRoutines(routines: readonly Routine[]): string {
  const statements = routines.map((each) => (typeof each === "string" ? each : createProcedure(each)));
  return [COMMON_FUNCTIONS, ...statements].join("\n");
}

export class ProcedureCaller {
  readonly connection: PostgresConnection;
  readonly #isReadOnly: boolean;

  constructor(connection: PostgresConnection, isReadOnly: boolean) {
    this.connection = connection;
    this.#isReadOnly = isReadOnly;
  }

  async call<Args, Result>(procedure: Procedure<Args, Result>, args: Args, options: CallOptions = {}): Promise<Result> {
    const { connection } = this;
    if (this.#isReadOnly && isWrite(procedure))
      throw connection.createError("ledger_unavailable", "the ledger was opened for reading only");
    const { schema } = connection.url;
    const text = `CALL "${schema}".${procedure.name}(${SCHEMA_VERSION}, '${schema}', $1, $2, NULL)`;
    const values = [JSON.stringify(args), options.data];
    const result = await connection.run(procedure.kind, { text, values }, options.signal);
    return JSON.parse((result as string | null) ?? "null") as Result;
  }
}

/** Collects byte strings in the parameter `data`, which is sent in binary form. */
export class DataBuilder {
  readonly #parts: Uint8Array[] = [];
  #length = 0;

  /** Returns the arguments of `substr(data, …)` that select `bytes`, which must not change before `build`. */
  add(bytes: Uint8Array): [start: number, length: number] {
    this.#parts.push(bytes);
    this.#length += bytes.length;
    return [this.#length - bytes.length + 1, bytes.length];
  }

  build(): Buffer {
    return Buffer.concat(this.#parts, this.#length);
  }
}
