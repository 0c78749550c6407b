// Maintains connections to the primary. After a failure it looks for the primary again, and retries the statement.
import { addAbortListener, setMaxListeners } from "node:events";
import pg from "pg";
import { getBackoffMs, sleep, systemClock } from "../../../platform/clock.ts";
import type { Clock } from "../../../platform/clock.ts";
import { Semaphore } from "../../../platform/semaphore.ts";
import { LedgerError } from "../ledger.ts";
import type { LedgerErrorCode } from "../ledger.ts";
import { PostgresSession } from "./postgres-session.ts";
import type { Statement } from "./postgres-session.ts";
import type { PostgresUrl } from "./postgres-url.ts";

const CALL_TIMEOUT_MS = 5_000;
/** A maintenance statement may rewrite a segment, or wait for a checkpoint. */
const MAINTENANCE_TIMEOUT_MS = 600_000;
/** Long enough for the promotion of a replica. */
const RETRY_TIMEOUT_MS = 20_000;
/** Until the first response, a failure is more likely a wrong URL than a failover. */
const INITIAL_RETRY_TIMEOUT_MS = 3_000;
const FIRST_BACKOFF_MS = 10;
const MAX_BACKOFF_MS = 250;

/** Each kind of statement has its own limit, so that scans and removals never delay a pool's loop. */
const CONNECTION_LIMITS = { head: 2, read: 3, maintenance: 2 };
/**
 * Group commit limits the appends. Without a permit to await, one is sent before its caller continues, so the server
 * writes it while the replies are serialized.
 */
export type StatementKind = keyof typeof CONNECTION_LIMITS | "append";

/** The SQLSTATEs that the procedures raise. */
export const SQLSTATE = { otherVersion: "LH001", notDurable: "LH002" };

/** The SQLSTATEs and classes that no retry resolves. */
const FINAL_ERRORS: Record<string, LedgerErrorCode> = {
  [SQLSTATE.otherVersion]: "ledger_unsupported",
  [SQLSTATE.notDurable]: "ledger_unavailable",
  // The credentials are rejected, or a privilege is missing.
  "28": "ledger_unavailable",
  "42501": "ledger_unavailable",
  // The database or the schema does not exist.
  "3D000": "ledger_not_found",
  "3F000": "ledger_not_found",
  // The schema has another application's table or function of the same name.
  "42P07": "ledger_unsupported",
  "42723": "ledger_unsupported",
  // A page or an index is corrupt.
  XX001: "ledger_damaged",
  XX002: "ledger_damaged",
};

export interface PostgresTiming {
  readonly clock?: Clock | undefined;
  readonly callTimeoutMs?: number | undefined;
  readonly retryTimeoutMs?: number | undefined;
}

function getFinalCode(error: unknown): LedgerErrorCode | undefined {
  if (!(error instanceof pg.DatabaseError)) return undefined;
  return FINAL_ERRORS[error.code ?? ""] ?? FINAL_ERRORS[error.code?.slice(0, 2) ?? ""];
}

/** The connection error of a name with several addresses has no message. */
function summarizeError(error: Error): string {
  return error instanceof AggregateError ? (error.errors as Error[]).map(summarizeError).join("; ") : error.message;
}

export class PostgresConnection {
  readonly clock: Clock;
  readonly url: PostgresUrl;
  readonly #callTimeoutMs: number;
  readonly #retryTimeoutMs: number;
  readonly #permits = new Map<StatementKind, Semaphore>();
  readonly #idleSessions: PostgresSession[] = [];
  readonly #busySessions = new Set<PostgresSession>();
  readonly #closings = new Set<Promise<void>>();
  readonly #closed = new AbortController();
  /** The host that is tried first. */
  #hostIndex = 0;
  #hasResponded = false;

  constructor(url: PostgresUrl, timing: PostgresTiming) {
    this.url = url;
    this.clock = timing.clock ?? systemClock;
    this.#callTimeoutMs = timing.callTimeoutMs ?? CALL_TIMEOUT_MS;
    this.#retryTimeoutMs = timing.retryTimeoutMs ?? RETRY_TIMEOUT_MS;
    setMaxListeners(0, this.#closed.signal);
  }

  /** Resolves with the first value of the result. `statement` must be idempotent. `signal` cancels it. */
  async run(kind: StatementKind, statement: Statement, signal?: AbortSignal): Promise<unknown> {
    const stop = signal ? AbortSignal.any([signal, this.#closed.signal]) : this.#closed.signal;
    const permits =
      kind === "append"
        ? undefined
        : this.#permits.getOrInsertComputed(kind, () => new Semaphore(CONNECTION_LIMITS[kind]));
    const timeoutMs = kind === "maintenance" ? MAINTENANCE_TIMEOUT_MS : this.#callTimeoutMs;
    const runOnce = (): Promise<unknown> => this.#runOnce(statement, timeoutMs, stop);
    let failingSinceMs: number | undefined;
    for (let attempt = 1; ; attempt += 1) {
      try {
        stop.throwIfAborted();
        return await (permits?.run(stop, runOnce) ?? runOnce());
      } catch (error) {
        stop.throwIfAborted();
        if (error instanceof LedgerError) throw error;
        // From the first failure, so that a process that was suspended retries at least once.
        failingSinceMs ??= this.clock.monotonicMs();
        const limitMs = Math.min(this.#retryTimeoutMs, this.#hasResponded ? Infinity : INITIAL_RETRY_TIMEOUT_MS);
        const code = getFinalCode(error);
        if (code !== undefined || this.clock.monotonicMs() - failingSinceMs >= limitMs)
          throw this.createError(code ?? "ledger_unavailable", summarizeError(error as Error));
        await sleep(this.clock, getBackoffMs(attempt, FIRST_BACKOFF_MS, MAX_BACKOFF_MS), stop);
      }
    }
  }

  /** It has no `cause`, because the details of a server's error can quote a row. */
  createError(code: LedgerErrorCode, problem: string): LedgerError {
    return new LedgerError(code, `PostgreSQL at ${this.url.name} cannot be used: ${problem}`);
  }

  async close(): Promise<void> {
    this.#closed.abort(this.createError("ledger_unavailable", "the ledger was closed"));
    this.#closeIdleSessions();
    await Promise.all(this.#closings);
  }

  async #runOnce(statement: Statement, timeoutMs: number, signal: AbortSignal): Promise<unknown> {
    const session = this.#takeIdleSession() ?? (await this.#openSession());
    try {
      signal.throwIfAborted();
      using _abort = addAbortListener(signal, () => this.#closeSession(session));
      this.#busySessions.add(session);
      const rows = await session.query(statement, timeoutMs);
      signal.throwIfAborted();
      this.#hasResponded = true;
      this.#idleSessions.push(session);
      return rows[0]?.[0];
    } catch (error) {
      this.#closeSession(session);
      if (signal.aborted || getFinalCode(error) !== undefined) throw error;
      // The server may be a former primary that still accepts connections. Each idle one would cost another timeout.
      this.#closeIdleSessions();
      const { hosts } = this.url;
      if (session.host === hosts[this.#hostIndex]) this.#hostIndex = (this.#hostIndex + 1) % hosts.length;
      throw error;
    } finally {
      this.#busySessions.delete(session);
    }
  }

  #takeIdleSession(): PostgresSession | undefined {
    if (this.#idleSessions.at(-1)?.isUsable === false) this.#closeIdleSessions();
    return this.#idleSessions.pop();
  }

  async #openSession(): Promise<PostgresSession> {
    const [{ hosts }, firstIndex] = [this.url, this.#hostIndex];
    const errors: Error[] = [];
    for (let offset = 0; offset < hosts.length; offset += 1) {
      const index = (firstIndex + offset) % hosts.length;
      try {
        const session = await PostgresSession.open(this.url, hosts[index]!, this.clock, this.#callTimeoutMs);
        this.#hostIndex = index;
        // Their statements would wait on a former primary until their timeouts.
        for (const busy of this.#busySessions) if (busy.host !== session.host) this.#closeSession(busy);
        return session;
      } catch (error) {
        if (error instanceof LedgerError) throw error;
        errors.push(error as Error);
      }
    }
    throw errors.find(getFinalCode) ?? new AggregateError(errors);
  }

  #closeIdleSessions(): void {
    for (const session of this.#idleSessions.splice(0)) this.#closeSession(session);
  }

  #closeSession(session: PostgresSession): void {
    const closing = session.close().finally(() => this.#closings.delete(closing));
    this.#closings.add(closing);
  }
}
