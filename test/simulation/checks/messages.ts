// Parses packets for the checks.
import type { Packet } from "../environment/network.ts";

/** A request, reply, push or leader heartbeat. Untyped: each check knows the fields that it reads. */
export type WireMessage = Record<string, any>;

const cache = new WeakMap<Packet, WireMessage[]>();

export function parsePacket(packet: Packet): WireMessage[] {
  let messages = cache.get(packet);
  if (messages === undefined)
    cache.set(packet, (messages = packet.text === "" ? [] : [JSON.parse(packet.text) as WireMessage].flat()));
  return messages;
}
