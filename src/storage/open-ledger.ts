import { LedgerError } from "./ledger/ledger.ts";
import type { Ledger } from "./ledger/ledger.ts";
import { IN_MEMORY } from "./ledger/sqlite/sqlite-file.ts";
import { SqliteLedger } from "./ledger/sqlite/sqlite-ledger.ts";

export interface OpenLedgerOptions {
  /** Nothing is created or modified. */
  readonly isReadOnly?: boolean | undefined;
}

/** Matches one slash, so that a mistyped URL does not become a file path. A one-letter scheme is a Windows drive. */
const URL_SCHEME = /^\s*([a-z][a-z0-9+.-]+):\//i;

/** A URL after a prefix or a quote, or a connection string of the form `host=db user=app`. */
const CONNECTION_STRING = /(postgres(ql)?|kurrent(db)?|kdb|esdb|discover):\/\/|^["']?[\w ]+=.*[ ;]\w+=/i;

const URL_FORMS = "postgres://, kurrentdb:// or kurrentdb+discover://";

const POSTGRES_SCHEME = /^postgres(ql)?$/;

/** The schemes that KurrentDB's own clients accept. */
const KURRENTDB_SCHEME = /^(kurrentdb|kurrent|kdb|esdb)(\+discover)?$/;

/** Whitespace around `location` is ignored. SQLite treats "" and ":memory:" as databases that are lost when the process exits. */
function parseFilePath(location: string): string {
  const path = location.trim();
  // As a path, it would give each controller its own ledger, with a password in the file's name.
  if (CONNECTION_STRING.test(path)) {
    throw new LedgerError(
      "ledger_unsupported",
      `the ledger's location has quotes, a prefix or NAME=VALUE pairs; expected the path of a SQLite file, or only a ${URL_FORMS} URL`,
    );
  }
  if (path !== IN_MEMORY && path !== "") return path;
  throw new LedgerError(
    "ledger_unsupported",
    `a ledger at "${path}" would lose acknowledged commits; specify the path of a file, or use leasehold/testing`,
  );
}

/** The path of the SQLite file that `--ledger` names, or undefined for a URL. */
export function parseLedgerFilePath(location: string): string | undefined {
  return URL_SCHEME.test(location) ? undefined : parseFilePath(location);
}

/** Opens the ledger that `--ledger` names. `location` may contain a password, so it must not be logged or printed. */
export async function openLedger(location: string, options: OpenLedgerOptions = {}): Promise<Ledger> {
  const scheme = URL_SCHEME.exec(location)?.[1]?.toLowerCase();
  if (scheme === undefined) return new SqliteLedger(parseFilePath(location), options);
  // The drivers are imported lazily: they are slow to load, and most commands do not need them.
  if (POSTGRES_SCHEME.test(scheme)) {
    const { PostgresLedger } = await import("./ledger/postgres/postgres-ledger.ts");
    return PostgresLedger.open(location, options);
  }
  if (!KURRENTDB_SCHEME.test(scheme)) {
    throw new LedgerError(
      "ledger_unsupported",
      `a ledger cannot be a ${scheme}:// URL; specify the path of a SQLite file, or a ${URL_FORMS} URL`,
    );
  }
  const { KurrentDbLedger } = await import("./ledger/kurrentdb/kurrentdb-ledger.ts");
  return new KurrentDbLedger(location, options);
}
