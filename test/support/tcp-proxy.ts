import { once } from "node:events";
import { connect, createServer } from "node:net";
import type { AddressInfo, Socket } from "node:net";
import { onTestFinished } from "vitest";

/** Receives each chunk from a client in place of the server. */
export type RequestHandler = (chunk: Buffer, server: Socket, client: Socket) => void;

const forwardRequest: RequestHandler = (chunk, server) => server.write(chunk);

/** Forwards a free loopback port to `targetPort`, until the test ends. */
export async function startTcpProxy(targetPort: number) {
  const sockets = new Set<Socket>();
  let handleRequest = forwardRequest;
  const listener = createServer({ noDelay: true }, (client) => {
    const server = connect({ host: "127.0.0.1", port: targetPort, noDelay: true });
    for (const [socket, peer] of [[client, server] as const, [server, client] as const]) {
      sockets.add(socket);
      socket.on("error", () => {}).on("close", () => peer.end());
    }
    server.pipe(client);
    client.on("data", (chunk: Buffer) => handleRequest(chunk, server, client));
  }).listen(0, "127.0.0.1");
  await once(listener, "listening");
  onTestFinished(() => {
    for (const socket of sockets) socket.destroy();
    listener.close();
  });
  return {
    port: (listener.address() as AddressInfo).port,
    /** Without `handler`, requests are forwarded again. */
    interceptRequests: (handler = forwardRequest) => void (handleRequest = handler),
  };
}
