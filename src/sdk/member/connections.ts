// Connections outlive leases, as pools and keep-alive agents intend. Node.js runs a socket's callbacks in the context
// that opened it, so without this module an error in one tenant's callback would be charged to an earlier tenant.
import { createHook, executionAsyncResource } from "node:async_hooks";
import { Socket } from "node:net";
import { attributionStorage } from "./scope.ts";
import type { Attribution } from "./attribution.ts";
import { isOneWayNatsWrite } from "./nats-frames.ts";

interface Handle {
  /** The TCP handle under a TLS handle. */
  readonly _parent?: Handle;
  hasRef?(): boolean;
}

type SocketWithHandle = Socket & { readonly _handle: Handle | null; readonly server?: unknown };

export interface Connection {
  readonly socket: SocketWithHandle;
  /** The active leases that have written to it. */
  readonly users: Set<Attribution>;
  lastWriter: Attribution;
  /** Whether more than one lease has written to it. */
  isShared: boolean;
  bytesReadAtLastWrite: number;
}

/** By socket, and by its handle, which is the async resource of its callbacks. */
const connectionsByResource = new WeakMap<object, Connection>();

/** It runs before every callback in the process, so it is enabled only once a lease has used a connection. */
const callbackHook = createHook({ trackPromises: false, before: attributeCallback });

/** An unreferenced socket is an idle one that its pool has no request for. */
function isOpen({ socket }: Connection): boolean {
  const handle = socket._handle;
  return !socket.destroyed && (handle?._parent ?? handle)?.hasRef?.() === true;
}

export function hasOpenConnection({ connections }: Attribution): boolean {
  return connections.values().some(isOpen);
}

/** A peer that has never sent anything, such as a log collector, is not expected to respond. */
export function hasUnansweredRequest(attribution: Attribution): boolean {
  return attribution.connections.values().some((connection) => {
    const { socket, lastWriter, bytesReadAtLastWrite } = connection;
    const hasNoResponse = bytesReadAtLastWrite > 0 && socket.bytesRead === bytesReadAtLastWrite;
    return lastWriter === attribution && hasNoResponse && isOpen(connection);
  });
}

/** Whether the peer of a new connection has yet to send anything. It may be in a handshake, or never respond. */
export function hasUnansweredFirstRequest({ connections }: Attribution): boolean {
  return connections.values().some((each) => !each.isShared && each.socket.bytesRead === 0 && isOpen(each));
}

function addConnection(socket: SocketWithHandle, writer: Attribution): Connection {
  callbackHook.enable();
  const users = new Set<Attribution>();
  const connection = { socket, users, lastWriter: writer, isShared: false, bytesReadAtLastWrite: 0 };
  socket.once("close", () => {
    for (const user of users) user.connections.delete(connection);
    users.clear();
  });
  return connection;
}

function recordWrite(socket: SocketWithHandle, chunk: unknown): void {
  const writer = attributionStorage.getStore();
  // Standard output and error have an `fd`, and an accepted socket has a `server`.
  if (writer === undefined || writer.isEnded || socket.destroyed || socket.server || "fd" in socket) return;
  if (isOneWayNatsWrite(chunk)) return;
  const connection = connectionsByResource.getOrInsertComputed(socket, () => addConnection(socket, writer));
  if (socket._handle) connectionsByResource.set(socket._handle, connection);
  connection.isShared ||= connection.lastWriter !== writer;
  connection.lastWriter = writer;
  connection.bytesReadAtLastWrite = socket.bytesRead;
  connection.users.add(writer);
  writer.connections.add(connection);
}

/** A callback of a shared connection is charged to its only active user, and to no lease if it has none or several. */
function attributeCallback(): void {
  const connection = connectionsByResource.get(executionAsyncResource());
  if (connection === undefined) return;
  const { users, lastWriter, isShared } = connection;
  const opener = attributionStorage.getStore();
  if (!isShared && lastWriter === opener) return;
  const user = users.size === 1 ? users.values().next().value : undefined;
  if (user !== opener) attributionStorage.enterWith(user);
}

export function trackConnections(): void {
  // Node.js has no event or diagnostics channel for a write.
  Socket.prototype.write = new Proxy(Reflect.get(Socket.prototype, "write"), {
    apply(write, socket: SocketWithHandle, args): unknown {
      recordWrite(socket, args[0]);
      return Reflect.apply(write, socket, args);
    },
  });
}
