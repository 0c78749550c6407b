// The broker interface of the controller and the SDK. Messages may be lost, duplicated or delayed.
import type { Cancel } from "./clock.ts";

export interface Message {
  readonly subject: string;
  /** Empty if the sender expects no reply. */
  readonly reply: string;
  readonly data: Uint8Array;
  /** The broker's own reply to a request whose subject has no subscriber. */
  readonly isNoResponders: boolean;
}

export type TransportStatus =
  | { readonly type: "disconnected" | "reconnected" }
  /** The broker rejected a reconnect or ended the session. Attempts continue, and success is `reconnected`. */
  | { readonly type: "credentials_rejected"; readonly cause: Error }
  /** A denied subscription is retried until `denial_ended`. */
  | { readonly type: "forbidden"; readonly operation: "publish" | "subscription"; readonly subject: string }
  /** The broker has accepted a subscription that it had denied, or that subscription was cancelled. */
  | { readonly type: "denial_ended"; readonly subject: string }
  /** Closed permanently, and not by a call to `close`. */
  | { readonly type: "closed"; readonly cause: Error };

export interface Transport {
  readonly maxPayloadBytes: number;
  /** Why the broker is unreachable, while it is. */
  readonly connectionProblem?: string | undefined;
  /** Never throws. A message that cannot be sent is dropped, as it could have been in transit. */
  publish(subject: string, text: string, reply?: string): void;
  subscribe(subject: string, onMessage: (message: Message) => void): Cancel;
  onStatus(listener: (status: TransportStatus) => void): Cancel;
  /**
   * A round trip to the broker. Once it resolves, the broker has all published messages, and all earlier incoming ones
   * are read.
   */
  flush(): Promise<void>;
  close(): Promise<void>;
}

const utf8 = new TextDecoder();

/** For messages from a controller. Undefined if the data is not JSON. */
export function parseMessage(message: Message): unknown {
  try {
    return JSON.parse(utf8.decode(message.data));
  } catch {
    return undefined;
  }
}
