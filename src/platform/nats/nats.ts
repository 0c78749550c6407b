// The transport on a real NATS connection.
import { resolve } from "node:path";
import {
  AuthorizationError,
  connect,
  PermissionViolationError,
  TimeoutError,
  UserAuthenticationExpiredError,
} from "@nats-io/transport-node";
import type { ConnectionOptions as NatsOptions, Msg, NatsConnection } from "@nats-io/transport-node";
import { LeaseholdError } from "../../protocol/errors.ts";
import { systemClock, waitWithTimeout } from "../clock.ts";
import type { Cancel } from "../clock.ts";
import { createSystemRuntime } from "../runtime.ts";
import type { Runtime } from "../runtime.ts";
import type { Message, Transport, TransportStatus } from "../transport.ts";
import { toNatsOptions } from "./connection-options.ts";
import type { ConnectionOptions } from "./connection-options.ts";
import { createReconnectOptions } from "./reconnect-delay.ts";
import { subscribeWithRetry } from "./subscription.ts";

export type { ConnectionOptions };

const NO_RESPONDERS = 503;
/** How long `close` waits to flush to a broker that may be unreachable. */
const CLOSE_FLUSH_MS = 1_000;
/** Longer than any Leasehold subject, and in any encoding within the broker's 4,096-byte protocol line limit. */
const MAX_SUBJECT_CHARS = 1_300;

/** The nats.js error message for a socket that closes without an error before the broker has sent anything. */
const NO_GREETING_MESSAGE = "node provided an undefined error";

function isAboutTlsFile(message: string, tls: NatsOptions["tls"]): boolean {
  return [tls?.caFile, tls?.certFile, tls?.keyFile].some((file) => file && message.includes(resolve(file)));
}

function isCredentialsError(error: unknown): error is Error {
  return error instanceof AuthorizationError || error instanceof UserAuthenticationExpiredError;
}

function toConnectError({ servers, port = 4222, tls }: NatsOptions, cause: unknown): LeaseholdError {
  const { code = "", message } = cause as NodeJS.ErrnoException;
  const broker = `NATS at ${[servers ?? `127.0.0.1:${port}`].flat().join(", ")}`;
  if (isCredentialsError(cause)) {
    const fix = "pass valid credentials, or set LEASEHOLD_NATS_TOKEN, LEASEHOLD_NATS_NKEY or LEASEHOLD_NATS_CREDS";
    return new LeaseholdError("forbidden", `${broker} rejected the credentials; ${fix}`, { cause });
  }
  let problem = `cannot reach ${broker} (${message}); start it, or pass servers, or set LEASEHOLD_NATS_URL`;
  if (message === "server does not support 'tls'") {
    problem = `${broker} offers no TLS, so nothing was sent to it`;
  } else if (message.endsWith(NO_GREETING_MESSAGE) && !tls?.handshakeFirst) {
    problem = `${broker} closed the connection before its INFO message; if it has handshake_first, set LEASEHOLD_NATS_TLS_FIRST=true`;
  } else if (cause instanceof TimeoutError && tls && !tls.cert && !tls.certFile) {
    // A broker that requires a certificate disconnects after the handshake, which the client reports as a timeout.
    problem = `${broker} did not respond; if it requires a client certificate, set LEASEHOLD_NATS_CERT and LEASEHOLD_NATS_KEY`;
  } else if (/TLS|SSL|CERT|SIGNATURE/.test(code) || isAboutTlsFile(message, tls)) {
    const fix = "check the tls option, or LEASEHOLD_NATS_CA, LEASEHOLD_NATS_CERT and LEASEHOLD_NATS_KEY";
    problem = `TLS with ${broker} failed (${message.trim()}); ${fix}`;
  }
  return new LeaseholdError("unavailable", problem, { cause });
}

/** For the few features that need more of NATS than a `Transport` offers. */
export async function connectNats(userOptions: ConnectionOptions): Promise<NatsConnection> {
  const options = toNatsOptions(userOptions);
  try {
    return await connect({ ...options, ...createReconnectOptions(options) });
  } catch (cause) {
    throw toConnectError(options, cause);
  }
}

function isNoResponders(message: Msg): boolean {
  try {
    return message.data.length === 0 && message.headers?.code === NO_RESPONDERS;
  } catch {
    // The broker forwards malformed headers, and throwing here would discard the rest of the read buffer.
    return false;
  }
}

export async function connectTransport(options: ConnectionOptions): Promise<Transport> {
  return new NatsTransport(await connectNats(options));
}

/** The result of `start` owns the connection, which is closed if `start` throws. */
export async function startWithConnection<Handle>(
  options: ConnectionOptions,
  start: (runtime: Runtime) => Handle | Promise<Handle>,
): Promise<Handle> {
  const transport = await connectTransport(options);
  try {
    return await start(createSystemRuntime(transport));
  } catch (error) {
    await transport.close();
    throw error;
  }
}

class NatsTransport implements Transport {
  readonly #connection: NatsConnection;
  readonly #listeners = new Set<(status: TransportStatus) => void>();
  readonly #closeController = new AbortController();
  #maxPayloadBytes: number;
  #credentialsError: LeaseholdError | undefined;
  #isConnected = true;

  constructor(connection: NatsConnection) {
    this.#connection = connection;
    this.#maxPayloadBytes = connection.info!.max_payload;
    void this.#relayStatus();
    void connection.closed().then((error) => {
      if (this.#closeController.signal.aborted) return;
      this.#closeController.abort();
      this.#emitStatus({ type: "closed", cause: error ?? new Error("the client stopped reconnecting") });
    });
  }

  get maxPayloadBytes(): number {
    return this.#maxPayloadBytes;
  }

  get connectionProblem(): string | undefined {
    return this.#credentialsError?.message ?? (this.#isConnected ? undefined : "the connection to NATS is down");
  }

  publish(subject: string, text: string, reply?: string): void {
    // The client would buffer the message until the next reconnect attempt, and then drop it.
    if (!this.#isConnected) return;
    // The sender chooses the reply subject, and decoding triples the length of invalid UTF-8 in it.
    if (subject.length > MAX_SUBJECT_CHARS) return;
    try {
      this.#connection.publish(subject, Buffer.from(text), reply === undefined ? undefined : { reply });
    } catch {
      // The connection is closed, or the message exceeds `max_payload`. The sender's timeout reports either.
    }
  }

  subscribe(subject: string, onMessage: (message: Message) => void): Cancel {
    if (this.#connection.isClosed()) return () => {};
    return subscribeWithRetry(this.#connection, subject, {
      closeSignal: this.#closeController.signal,
      onStatus: (status) => this.#emitStatus(status),
      onMessage(message) {
        const { data, reply = "" } = message;
        onMessage({ subject: message.subject, reply, data, isNoResponders: isNoResponders(message) });
      },
    });
  }

  onStatus(listener: (status: TransportStatus) => void): Cancel {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  }

  flush(): Promise<void> {
    return this.#connection.flush();
  }

  async close(): Promise<void> {
    this.#closeController.abort();
    if (this.#isConnected) await waitWithTimeout(systemClock, CLOSE_FLUSH_MS, this.flush());
    await this.#connection.close();
  }

  async #relayStatus(): Promise<void> {
    for await (const status of this.#connection.status()) {
      if (status.type === "error") this.#handleError(status.error);
      if (status.type !== "disconnect" && status.type !== "reconnect") continue;
      this.#isConnected = status.type === "reconnect";
      if (this.#isConnected) this.#credentialsError = undefined;
      this.#maxPayloadBytes = this.#connection.info?.max_payload ?? this.#maxPayloadBytes;
      this.#emitStatus({ type: this.#isConnected ? "reconnected" : "disconnected" });
    }
  }

  #handleError(error: Error): void {
    // A denied subscription is reported by its own callback.
    if (error instanceof PermissionViolationError && error.operation === "publish") {
      this.#emitStatus({ type: "forbidden", operation: "publish", subject: error.subject });
    }
    // Every reconnect attempt repeats the error.
    if (!isCredentialsError(error) || this.#credentialsError !== undefined) return;
    const message = `NATS rejects the credentials (${error.message}); renew them, or restore the user on the broker`;
    this.#credentialsError = new LeaseholdError("forbidden", message, { cause: error });
    this.#emitStatus({ type: "credentials_rejected", cause: this.#credentialsError });
  }

  #emitStatus(status: TransportStatus): void {
    for (const listener of this.#listeners) listener(status);
  }
}
