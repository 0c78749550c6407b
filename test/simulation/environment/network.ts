// A simulated broker and its connections. Without faults it behaves as NATS does: ordered, at-most-once delivery, and
// "no responders" for a subject without subscribers.
import { createHash } from "node:crypto";
import type { Cancel } from "../../../src/platform/clock.ts";
import type { Message, Transport, TransportStatus } from "../../../src/platform/transport.ts";
import type { Machine, Simulator } from "./simulator.ts";

export interface Packet {
  readonly from: Link;
  readonly subject: string;
  readonly text: string;
  readonly reply: string;
}

/**
 * Returns the extra delay of each delivery in ms. `[]` drops the packet, two entries duplicate it, and a delay reorders
 * it.
 */
export type DeliveryPolicy = (packet: Packet, to: Link) => readonly number[];

export const NO_DELAY = [0];

interface Subscription {
  readonly pattern: RegExp;
  readonly onMessage: (message: Message) => void;
}

export class Network {
  readonly simulator: Simulator;
  readonly links = new Set<Link>();
  /** Called for every published packet, including those that are then dropped. */
  readonly onSent: ((packet: Packet) => void)[] = [];
  readonly onDelivered: ((packet: Packet, to: Link) => void)[] = [];
  deliveryPolicy: DeliveryPolicy = () => NO_DELAY;
  /** Packets between these links are dropped before the time `until`. */
  partition: { readonly links: readonly Link[]; readonly until: number } = { links: [], until: 0 };
  maxLatencyMs = 1;
  readonly #digest = createHash("sha256");

  constructor(simulator: Simulator) {
    this.simulator = simulator;
  }

  /** A hash of every message so far and its send time. */
  get digest(): string {
    return this.#digest.copy().digest("hex");
  }

  connect(machine: Machine): Link {
    const link = new Link(this, machine);
    this.links.add(link);
    return link;
  }

  sampleLatencyMs(): number {
    return 0.1 + this.simulator.random.nextFraction() * this.maxLatencyMs;
  }

  recordSent(packet: Packet): void {
    this.#digest.update(`${this.simulator.now} ${packet.subject} ${packet.text}`);
    this.simulator.trace?.(packet.from.machine.name, `> ${formatPacket(packet)}`);
    for (const listener of this.onSent) listener(packet);
  }

  route(packet: Packet): void {
    const { from, subject, reply } = packet;
    let hasSubscriber = false;
    for (const link of this.links) hasSubscriber = link.offer(packet, false) || hasSubscriber;
    if (hasSubscriber || reply === "") return;
    this.simulator.trace?.("network", `no responders on ${subject}`);
    from.offer({ from, subject: reply, text: "", reply: "" }, true);
  }
}

function formatPacket({ subject, text }: Packet): string {
  const to = subject.replace(/^leasehold\.(v1\.\w+|inbox)\./, "").replace(/\.\w{4}\.\w+$/, "");
  return `${to} ${text.replace(/([0-9a-f]{6})[0-9a-f]{58}/g, "$1").replaceAll('"', "")}`;
}

export class Link implements Transport {
  readonly maxPayloadBytes = 1024 * 1024;
  readonly machine: Machine;
  /** Before these times, outbound or inbound packets are dropped silently. */
  outboundBlockedUntil = 0;
  inboundBlockedUntil = 0;
  readonly #network: Network;
  readonly #simulator: Simulator;
  readonly #subscriptions = new Set<Subscription>();
  readonly #listeners = new Set<(status: TransportStatus) => void>();
  #isConnected = true;
  /** Incremented on each disconnect. Packets in flight to an earlier connection are dropped. */
  #connectionId = 0;
  #stalledUntil = 0;
  #lastArrivalAt = 0;

  constructor(network: Network, machine: Machine) {
    this.#network = network;
    this.#simulator = network.simulator;
    this.machine = machine;
  }

  publish(subject: string, text: string, reply = ""): void {
    if (!this.machine.isAlive || !this.#network.links.has(this)) return;
    const packet = { from: this, subject, text, reply };
    const { now } = this.#simulator;
    this.#network.recordSent(packet);
    if (!this.#isConnected || now < this.outboundBlockedUntil)
      this.#simulator.trace?.("network", "lost: its sender is disconnected or partitioned");
    else if (now > this.#stalledUntil) this.#network.route(packet);
    else this.#simulator.scheduleAt(this.#stalledUntil, () => this.#network.route(packet));
  }

  subscribe(subject: string, onMessage: (message: Message) => void): Cancel {
    const pattern = new RegExp(`^${subject.replaceAll(".", "\\.").replaceAll("*", "[^.]+")}$`);
    const subscription = { pattern, onMessage };
    this.#subscriptions.add(subscription);
    return () => this.#subscriptions.delete(subscription);
  }

  onStatus(listener: (status: TransportStatus) => void): Cancel {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  }

  async flush(): Promise<void> {
    while (!this.#isConnected || this.#simulator.now < Math.max(this.outboundBlockedUntil, this.inboundBlockedUntil))
      await this.machine.sleep(100);
    await new Promise<void>((resolve) => this.#simulator.scheduleAt(this.#reserveArrivalTime(), resolve, this.machine));
  }

  async close(): Promise<void> {
    this.#network.links.delete(this);
    this.#subscriptions.clear();
    this.#listeners.clear();
  }

  /** Closes the connection, visibly to both ends, and reconnects after `durationMs`. */
  disconnect(durationMs: number): void {
    if (!this.#isConnected) return;
    const setStatus = (type: "disconnected" | "reconnected"): void => {
      this.#simulator.trace?.(this.machine.name, type);
      this.#isConnected = type === "reconnected";
      for (const listener of this.#listeners) listener({ type });
    };
    this.#isConnected = false;
    this.#connectionId += 1;
    this.#simulator.scheduleAfter(0, () => setStatus("disconnected"), this.machine);
    this.#simulator.scheduleAfter(durationMs, () => setStatus("reconnected"), this.machine);
  }

  /** Buffers packets in both directions for `durationMs`, then delivers them in order. */
  stall(durationMs: number): void {
    this.#stalledUntil = Math.max(this.#stalledUntil, this.#simulator.now + durationMs);
  }

  /** Returns whether this connection has a subscription that matches the packet. */
  offer(packet: Packet, isNoResponders: boolean): boolean {
    if (!this.#isConnected) return false;
    for (const subscription of this.#subscriptions) {
      if (!subscription.pattern.test(packet.subject)) continue;
      const delaysMs = this.#isBlockedFrom(packet.from) ? [] : this.#network.deliveryPolicy(packet, this);
      if (delaysMs !== NO_DELAY) {
        const description = delaysMs.map((ms) => `${ms} ms late`).join(" and ");
        this.#simulator.trace?.("network", `to ${this.machine.name}: ${description || "lost"}`);
      }
      for (const delayMs of delaysMs) this.#deliver(subscription, packet, isNoResponders, delayMs);
      return true;
    }
    return false;
  }

  #isBlockedFrom(sender: Link): boolean {
    const { now } = this.#simulator;
    const { links, until } = this.#network.partition;
    return (
      now < this.inboundBlockedUntil ||
      (now < until && sender !== this && links.includes(sender) && links.includes(this))
    );
  }

  #deliver(subscription: Subscription, packet: Packet, isNoResponders: boolean, delayMs: number): void {
    const connectionId = this.#connectionId;
    const onArrival = (): void => {
      if (connectionId !== this.#connectionId || !this.#subscriptions.has(subscription)) return;
      const { subject, reply, text } = packet;
      if (delayMs > 0) this.#simulator.trace?.(this.machine.name, `< ${delayMs} ms late: ${formatPacket(packet)}`);
      for (const listener of this.#network.onDelivered) listener(packet, this);
      subscription.onMessage({ subject, reply, data: Buffer.from(text), isNoResponders });
    };
    const at = this.#reserveArrivalTime() + delayMs;
    if (delayMs > 0) this.#simulator.faultsEndAt = Math.max(this.#simulator.faultsEndAt, at);
    this.#simulator.scheduleAt(at, onArrival, this.machine);
  }

  #reserveArrivalTime(): number {
    const at = Math.max(this.#simulator.now, this.#stalledUntil) + this.#network.sampleLatencyMs();
    return (this.#lastArrivalAt = Math.max(this.#lastArrivalAt, at));
  }
}
