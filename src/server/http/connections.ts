// Bounds what connections cost before any token is checked: their number, and the requests pipelined on each.
import type { Server, ServerResponse } from "node:http";
import type { Socket } from "node:net";
import { getHeapStatistics } from "node:v8";

/** A connection with a request takes under 8 KiB of heap, so all of them take less than an eighth of it. */
const MAX_CONNECTIONS = Math.min(16_384, getHeapStatistics().heap_size_limit / 65_536);
export const MAX_PIPELINED_PER_CONNECTION = 32;
const MAX_PIPELINED_TOTAL = 2_048;

/** Calls `callback` once, when `response` has been sent or its connection has closed. */
export function onResponseEnd(response: ServerResponse, callback: () => void): void {
  const { socket } = response.req;
  if (response.destroyed || socket.destroyed) return callback();
  const handleClose = (): void => {
    response.off("close", handleClose);
    socket.off("close", handleClose);
    callback();
  };
  response.on("close", handleClose);
  // A pipelined response has no socket until the previous one ends, and emits no `close` if the connection ends first.
  if (response.socket === null) socket.setMaxListeners(0).on("close", handleClose);
}

interface ConnectionState {
  requestCount: number;
  admittedCount: number;
}

/**
 * Past `maxConnections` it closes the connection that has gone longest without an admitted request, so an operator or a
 * health check can always connect.
 */
export class ConnectionLimiter {
  readonly #maxConnections: number;
  readonly #connections = new Map<Socket, ConnectionState>();
  /** Connections without an admitted request, oldest first. */
  readonly #evictable = new Set<Socket>();
  #pipelinedCount = 0;

  constructor(server: Server, maxConnections = MAX_CONNECTIONS) {
    this.#maxConnections = maxConnections;
    server.on("connection", (socket: Socket) => this.#addConnection(socket));
    server.prependListener("request", (_, response) => this.#addRequest(response));
  }

  /** Exempts the connection of `response` from eviction until the response ends. */
  markAdmitted(response: ServerResponse): void {
    const { socket } = response.req;
    const state = this.#connections.get(socket);
    if (state === undefined) return;
    state.admittedCount += 1;
    this.#evictable.delete(socket);
    onResponseEnd(response, () => {
      if (--state.admittedCount === 0 && !socket.destroyed) this.#evictable.add(socket);
    });
  }

  #addConnection(socket: Socket): void {
    this.#connections.set(socket, { requestCount: 0, admittedCount: 0 });
    this.#evictable.add(socket);
    socket.once("close", () => this.#closeConnection(socket));
    if (this.#connections.size > this.#maxConnections) this.#closeConnection(this.#evictable.values().next().value!);
  }

  #addRequest(response: ServerResponse): void {
    const { socket } = response.req;
    const state = this.#connections.get(socket);
    if (state === undefined) return;
    const pipelinedCount = state.requestCount++ > 0 ? 1 : 0;
    this.#pipelinedCount += pipelinedCount;
    onResponseEnd(response, () => {
      state.requestCount -= 1;
      this.#pipelinedCount -= pipelinedCount;
    });
    const isPastTotal = pipelinedCount > 0 && this.#pipelinedCount > MAX_PIPELINED_TOTAL;
    if (isPastTotal || state.requestCount > MAX_PIPELINED_PER_CONNECTION) this.#closeConnection(socket);
  }

  #closeConnection(socket: Socket): void {
    this.#connections.delete(socket);
    this.#evictable.delete(socket);
    socket.destroy();
  }
}
