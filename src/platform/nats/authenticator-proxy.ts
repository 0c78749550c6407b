// An authenticator is a function, so it cannot be sent to a thread. The thread forwards each handshake to its parent.
import { MessageChannel, receiveMessageOnPort } from "node:worker_threads";
import type { MessagePort } from "node:worker_threads";
import type { Auth, Authenticator } from "@nats-io/transport-node";

export interface AuthenticatorChannel {
  /** To be transferred to the thread. */
  readonly port: MessagePort;
  readonly isAnswered: Int32Array;
}

export function serveAuthenticator(authenticators: Authenticator | Authenticator[]): AuthenticatorChannel {
  const { port1: parentPort, port2: port } = new MessageChannel();
  const isAnswered = new Int32Array(new SharedArrayBuffer(Int32Array.BYTES_PER_ELEMENT));
  async function handleNonce(nonce: string | undefined): Promise<void> {
    try {
      const parts = await Array.fromAsync([authenticators].flat(), (each) => each(nonce));
      parentPort.postMessage(Object.assign({}, ...parts));
    } catch {
      // Without credentials the broker rejects the connection, which the thread reports.
    }
    Atomics.store(isAnswered, 0, 1);
    Atomics.notify(isAnswered, 0);
  }
  parentPort.on("message", (nonce: string | undefined) => void handleNonce(nonce)).unref();
  return { port, isAnswered };
}

/** The authenticator blocks its thread until the parent's event loop has responded. */
export function createAuthenticatorProxy({ port, isAnswered }: AuthenticatorChannel): Authenticator {
  return (nonce) => {
    Atomics.store(isAnswered, 0, 0);
    port.postMessage(nonce);
    Atomics.wait(isAnswered, 0, 0);
    return receiveMessageOnPort(port)?.message as Auth;
  };
}
