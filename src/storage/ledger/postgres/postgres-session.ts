// One connection to one server. It runs one statement at a time, and is discarded after its first failure.
import { once } from "node:events";
import { connect } from "node:net";
import type { ConnectionOptions } from "node:tls";
import pg from "pg";
import { waitWithTimeout } from "../../../platform/clock.ts";
import type { Clock } from "../../../platform/clock.ts";
import { LedgerError } from "../ledger.ts";
import { listTlsAttempts } from "./postgres-url.ts";
import type { PostgresHost, PostgresUrl } from "./postgres-url.ts";

const MIN_SERVER_VERSION = 15;
const CANCEL_REQUEST_CODE = 80_877_102;
const CANCEL_TIMEOUT_MS = 1_000;
/** A maintenance statement has a long timeout, so TCP has to detect the loss of its server. */
const KEEP_ALIVE_DELAY_MS = 10_000;
const WARNING_CLASS = "01";

export interface Statement {
  readonly text: string;
  readonly values?: unknown[];
}

/** The server has rejected the connection or its TLS handshake, so another `sslmode` attempt may succeed. */
function isRejectedHandshake(error: Error): boolean {
  return !("syscall" in error) && !error.message.includes("timeout");
}

/** The driver only prefers channel binding. Without it, this closes the socket before any credential is sent. */
function requireChannelBinding({ connection }: pg.Client): void {
  let isBound = false;
  const reject = (): void =>
    void connection.stream.destroy(new Error("it does not offer the channel binding that the URL requires"));
  connection.on("authenticationSASL", ({ mechanisms }: { mechanisms: string[] }) => {
    if (!("encrypted" in connection.stream && mechanisms.includes("SCRAM-SHA-256-PLUS"))) reject();
  });
  connection.on("authenticationSASLFinal", () => (isBound = true));
  for (const message of ["authenticationCleartextPassword", "authenticationMD5Password", "authenticationOk"])
    connection.on(message, () => isBound || reject());
}

function createClient(url: PostgresUrl, host: PostgresHost, ssl: ConnectionOptions | false, timeoutMs: number) {
  const { user, password, dbname: database, application_name, options, channel_binding } = url;
  const client = new pg.Client({
    ...host,
    user,
    password,
    database,
    application_name,
    options,
    ssl,
    sslnegotiation: ssl ? url.sslnegotiation : "postgres",
    enableChannelBinding: ssl !== false && channel_binding !== "disable",
    connectionTimeoutMillis: url.connect_timeout ? 1_000 * url.connect_timeout : timeoutMs,
    keepAlive: true,
    keepAliveInitialDelayMillis: KEEP_ALIVE_DELAY_MS,
  });
  if (channel_binding === "require") requireChannelBinding(client);
  return client;
}

export class PostgresSession {
  readonly host: PostgresHost;
  readonly #client: pg.Client;
  readonly #clock: Clock;
  #isUsable = true;
  #warning: string | undefined;
  #running: PromiseWithResolvers<unknown[][]> | undefined;
  #closing: Promise<void> | undefined;

  private constructor(client: pg.Client, host: PostgresHost, clock: Clock) {
    this.#client = client;
    this.host = host;
    this.#clock = clock;
    client.on("error", () => (this.#isUsable = false));
    client.on("notice", ({ code, message }) => code?.startsWith(WARNING_CLASS) && (this.#warning = message));
  }

  /** Rejects unless the server is a primary. */
  static async open(url: PostgresUrl, host: PostgresHost, clock: Clock, timeoutMs: number): Promise<PostgresSession> {
    const errors: Error[] = [];
    for (const ssl of listTlsAttempts(url, host)) {
      const session = new PostgresSession(createClient(url, host, ssl, timeoutMs), host, clock);
      try {
        await session.#client.connect();
      } catch (error) {
        void session.close();
        errors.push(error as Error);
        if (isRejectedHandshake(error as Error)) continue;
        break;
      }
      try {
        await session.#checkServer(timeoutMs);
        return session;
      } catch (error) {
        void session.close();
        throw error;
      }
    }
    if (errors.some(({ message }) => message.endsWith("client password must be a string")))
      throw new LedgerError(
        "ledger_unavailable",
        `PostgreSQL at ${url.name} requires a password; add it to the ledger's URL, or set PGPASSWORD`,
      );
    // A wrong password explains more than the server's rejection of the other attempt's encryption.
    throw errors.find((error) => error instanceof pg.DatabaseError) ?? errors.at(-1)!;
  }

  get isUsable(): boolean {
    return this.#isUsable;
  }

  /**
   * Resolves with the rows of the last statement in `text`. It rejects after any warning, in whichever language: that
   * is the only sign of a commit whose wait for a synchronous replica was cancelled.
   */
  async query({ text, values }: Statement, timeoutMs: number): Promise<unknown[][]> {
    const running = (this.#running = Promise.withResolvers<unknown[][]>());
    const cancelTimer = this.#clock.setTimer(timeoutMs, () =>
      running.reject(new Error(`no response within ${timeoutMs} ms`)),
    );
    this.#warning = undefined;
    this.#client
      .query({ text, values: values ?? [], rowMode: "array" })
      .finally(() => (this.#running = undefined))
      .then((result) => running.resolve([result].flat().at(-1)!.rows), running.reject);
    try {
      const rows = await running.promise;
      if (this.#warning !== undefined) throw new Error(`it did not confirm a commit: ${this.#warning as string}`);
      return rows;
    } finally {
      cancelTimer();
    }
  }

  /** Rejects and cancels a running statement. */
  close(): Promise<void> {
    this.#isUsable = false;
    return (this.#closing ??= this.#disconnect());
  }

  async #disconnect(): Promise<void> {
    this.#running?.reject(new Error("the connection was closed"));
    if (this.#running !== undefined) await this.#cancelStatement();
    await waitWithTimeout(this.#clock, CANCEL_TIMEOUT_MS, this.#client.end());
    this.#client.connection.stream.destroy();
  }

  async #checkServer(timeoutMs: number): Promise<void> {
    const text = "SELECT pg_is_in_recovery(), current_setting('server_version_num')::integer / 10000";
    const [isStandby, version] = (await this.query({ text }, timeoutMs))[0] as [boolean, number];
    if (version < MIN_SERVER_VERSION)
      throw new LedgerError("ledger_unsupported", `PostgreSQL ${version} is older than ${MIN_SERVER_VERSION}`);
    if (isStandby) throw new Error("it is a hot standby; name the primary, or list every host in the URL");
  }

  /**
   * A backend that waits for a lock or a replica does not notice a disconnect, so retries would use up the server's
   * connections. The driver's own `cancel` has no error handling and no timeout.
   */
  async #cancelStatement(): Promise<void> {
    const { host, port } = this.host;
    const { processID, secretKey } = this.#client as unknown as Record<"processID" | "secretKey", number>;
    const request = Buffer.alloc(16);
    [16, CANCEL_REQUEST_CODE, processID, secretKey].forEach((value, index) => request.writeInt32BE(value, 4 * index));
    const socket = connect(host.startsWith("/") ? { path: `${host}/.s.PGSQL.${port}` } : { host, port });
    socket.resume().write(request);
    await waitWithTimeout(this.#clock, CANCEL_TIMEOUT_MS, once(socket, "close"));
    socket.destroy();
  }
}
