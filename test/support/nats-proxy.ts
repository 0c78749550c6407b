// A TCP proxy on loopback between clients and the test's broker. It can close its connections, and it parses enough of
// the NATS protocol to intercept single messages and deliver them late or twice.
import { once } from "node:events";
import { connect, createServer } from "node:net";
import type { AddressInfo, Socket } from "node:net";
import { onTestFinished } from "vitest";

export interface Frame {
  /** The requests, replies or pushes in the message. */
  readonly items: any[];
  /** Forwards the message. Each call delivers it again. */
  deliver(): void;
}

type Direction = "toBroker" | "toClient";
type Rule = { direction: Direction; matches: (item: any) => unknown; kept: Frame[] };

function forwardFrames(from: Socket, to: Socket, onMessage: (frame: Frame) => void) {
  let buffer = Buffer.alloc(0);
  from.on("data", (chunk) => {
    buffer = Buffer.concat([buffer, chunk]);
    for (let lineEnd; (lineEnd = buffer.indexOf("\r\n")) >= 0;) {
      const [, verb, size] = /^(H?PUB|H?MSG) .* (\d+)$/.exec(buffer.toString("latin1", 0, lineEnd)) ?? [];
      const end = lineEnd + 2 + (verb === undefined ? 0 : Number(size) + 2);
      if (buffer.length < end) return;
      const bytes = buffer.subarray(0, end);
      buffer = buffer.subarray(end);
      const deliver = () => void to.write(bytes);
      if (verb === "PUB" || verb === "MSG")
        onMessage({ items: [JSON.parse(bytes.toString("utf8", lineEnd).trim() || "{}")].flat(), deliver });
      else deliver();
    }
  });
  from.on("error", () => {}).on("close", () => to.destroy());
}

export async function startNatsProxy(broker: { port: number; token: string }) {
  const sockets = new Set<Socket>();
  const rules = new Set<Rule>();
  let isDisconnected = false;
  const createRouter = (direction: Direction) => (frame: Frame) => {
    const rule = [...rules].find((each) => each.direction === direction && frame.items.some(each.matches));
    if (rule === undefined) frame.deliver();
    else rule.kept.push(frame);
  };
  const server = createServer({ noDelay: true }, (client) => {
    if (isDisconnected) return void client.destroy();
    const upstream = connect({ host: "127.0.0.1", port: broker.port, noDelay: true });
    sockets.add(client.on("close", () => sockets.delete(client)));
    forwardFrames(client, upstream, createRouter("toBroker"));
    forwardFrames(upstream, client, createRouter("toClient"));
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const disconnect = () => {
    isDisconnected = true;
    for (const socket of sockets) socket.destroy();
  };
  onTestFinished(() => {
    disconnect();
    server.close();
  });
  const createInterceptor = (direction: Direction) => (matches: Rule["matches"]) => {
    const rule: Rule = { direction, matches, kept: [] };
    rules.add(rule);
    return { kept: rule.kept, stop: () => void rules.delete(rule) };
  };

  return {
    connection: { servers: `nats://127.0.0.1:${(server.address() as AddressInfo).port}`, token: broker.token },
    disconnect,
    reconnect: () => void (isDisconnected = false),
    /** Intercepts messages to the broker that contain a matching request, until `stop` is called. */
    interceptSent: createInterceptor("toBroker"),
    /** The same for replies and pushes from the broker. */
    interceptReceived: createInterceptor("toClient"),
  };
}
