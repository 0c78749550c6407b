// An in-process NATS substitute with `*` wildcards, ordered delivery, a payload limit and "no responders".
import type { Cancel } from "../platform/clock.ts";
import type { Message, Transport, TransportStatus } from "../platform/transport.ts";

/** NATS's default. */
const MAX_PAYLOAD_BYTES = 1024 * 1024;

interface Subscription {
  readonly tokens: readonly string[];
  readonly onMessage: (message: Message) => void;
}

function matchesSubject(pattern: readonly string[], tokens: readonly string[]): boolean {
  return pattern.length === tokens.length && pattern.every((token, index) => token === "*" || token === tokens[index]);
}

export interface LocalConnection extends Transport {
  /** Simulates the loss of the connection. */
  disconnect(cause: Error): void;
}

export class LocalBroker {
  readonly #subscriptions = new Set<Subscription>();
  readonly #defer: (callback: () => void) => void;

  /** `defer` must keep its callbacks in order. */
  constructor(defer: (callback: () => void) => void) {
    this.#defer = defer;
  }

  connect(): LocalConnection {
    const unsubscribers = new Set<Cancel>();
    const listeners = new Set<(status: TransportStatus) => void>();
    let isClosed = false;
    const end = (): void => {
      isClosed = true;
      for (const cancel of unsubscribers) cancel();
    };
    const flush = (): Promise<void> => new Promise((resolve) => this.#defer(resolve));
    return {
      maxPayloadBytes: MAX_PAYLOAD_BYTES,
      publish: (subject, body, reply = "") => {
        const data = Buffer.from(body);
        if (isClosed || data.length > MAX_PAYLOAD_BYTES) return;
        this.#defer(() => this.#deliverMessage({ subject, reply, data, isNoResponders: false }));
      },
      subscribe: (subject, onMessage) => {
        const subscription = { tokens: subject.split("."), onMessage };
        const cancel = (): void => {
          this.#subscriptions.delete(subscription);
          unsubscribers.delete(cancel);
        };
        if (!isClosed) this.#subscriptions.add(subscription);
        unsubscribers.add(cancel);
        return cancel;
      },
      onStatus(listener) {
        listeners.add(listener);
        return () => listeners.delete(listener);
      },
      flush,
      close() {
        end();
        return flush();
      },
      disconnect(cause) {
        end();
        for (const listener of listeners) listener({ type: "closed", cause });
      },
    };
  }

  #deliverMessage(message: Message): void {
    const tokens = message.subject.split(".");
    const listeners = [...this.#subscriptions].filter((each) => matchesSubject(each.tokens, tokens));
    for (const { onMessage } of listeners) onMessage(message);
    if (listeners.length > 0 || message.reply === "") return;
    this.#deliverMessage({ subject: message.reply, reply: "", data: new Uint8Array(), isNoResponders: true });
  }
}
