// Fault injection. Each seed enables only some kinds of fault, because one kind can mask a bug that another would
// expose.
import type { Fleet } from "./fleet.ts";
import type { Deployment } from "./deployment.ts";
import type { Workload } from "./workload.ts";
import { NO_DELAY } from "./environment/network.ts";
import type { Link } from "./environment/network.ts";
import { APPEND_FAULTS } from "./environment/store.ts";

/** Upper bound on fault durations and message delays. It exceeds every member timeout that a run uses. */
const MAX_FAULT_MS = 4_500;
const HOUR_MS = 3_600_000;

interface FaultContext {
  readonly deployment: Deployment;
  readonly fleet: Fleet;
  readonly workload: Workload;
  readonly durationMs: number;
  /** Usually the leader. */
  readonly controller: Fleet["controllers"][number];
  readonly process: Fleet["processes"][number];
  /** The link of `controller`, of `process` or of a client. */
  readonly link: Link;
}

/** Each returns a description of its target, or undefined if there was no target. */
export const FAULTS: Record<string, (context: FaultContext) => string | undefined> = {
  "crash a controller": ({ deployment, controller, durationMs }) => {
    controller.kill(durationMs / 2, deployment.simulator.random.pickOptional(0.3, durationMs));
    return controller.current.machine.name;
  },
  "crash a process": ({ deployment, process, durationMs }) => {
    process.kill(durationMs / 2, deployment.simulator.random.pickOptional(0.3, durationMs));
    return process.current.machine.name;
  },
  "stop a controller": ({ controller, durationMs }) => {
    const { handle, current } = controller;
    current.machine.clock.defer(() => void handle?.close().then(() => controller.kill(durationMs / 2, 0, current)));
    return handle && current.machine.name;
  },
  "close a process": ({ deployment, process: { handle, current } }) => {
    const isImmediate = deployment.simulator.random.nextBoolean(0.5);
    current.machine.clock.defer(() => void (isImmediate ? handle?.close() : handle?.drain()));
    return handle && current.machine.name;
  },
  "start a duplicate process": ({ process }) => {
    const { machine } = process.current;
    if (!machine.isAlive || machine.name.includes("-")) return undefined;
    process.startProcess();
    return machine.name;
  },
  "pause a controller": ({ deployment, controller, durationMs }) =>
    pauseMachine(deployment, controller.current.link, durationMs),
  "pause a process": ({ deployment, process, durationMs }) =>
    pauseMachine(deployment, process.current.link, durationMs),
  disconnect: ({ link, durationMs }) => {
    link.disconnect(durationMs);
    return link.machine.name;
  },
  stall: ({ link, durationMs }) => {
    link.stall(durationMs);
    return link.machine.name;
  },
  partition: ({ deployment: { simulator }, link, durationMs }) => {
    const fields = simulator.random.pick<("outboundBlockedUntil" | "inboundBlockedUntil")[]>([
      ["outboundBlockedUntil"],
      ["inboundBlockedUntil"],
      ["outboundBlockedUntil", "inboundBlockedUntil"],
    ]);
    for (const field of fields) link[field] = Math.max(link[field], simulator.now + durationMs);
    return `${link.machine.name} (${fields.join(", ").replaceAll("BlockedUntil", "")})`;
  },
  // The leader stays healthy and busy, and is deposed without being notified.
  "partition the controllers": ({ deployment, fleet, durationMs }) => {
    const links = fleet.controllers.map(({ current }) => current.link);
    deployment.network.partition = { links, until: deployment.simulator.now + durationMs };
    return links.length > 1 ? "from each other" : undefined;
  },
  "restart the broker": ({ deployment: { network, simulator }, durationMs }) => {
    for (const link of network.links) link.disconnect(durationMs / 2 + simulator.random.nextInteger(0, 300));
    return "all connections";
  },
  "disconnect the store": ({ deployment, controller: { current }, durationMs }) => {
    current.ledger.disconnectedUntil = deployment.simulator.now + durationMs;
    return current.machine.name;
  },
  "slow the store": ({ deployment, controller: { current }, durationMs }) => {
    current.ledger.slowUntil = deployment.simulator.now + durationMs / 2;
    return current.machine.name;
  },
  "jump a clock": ({ deployment, link: { machine } }) => {
    const offsetMs = deployment.simulator.random.pick([-HOUR_MS, -5_000, 5_000, HOUR_MS]);
    machine.wallOffsetMs += offsetMs;
    return `${machine.name} by ${offsetMs} ms`;
  },
  "replace the ledger": ({ deployment: { store, simulator }, fleet, workload, durationMs }) => {
    if (store.histories.length > 2) return undefined;
    const keptCommits = simulator.random.nextBoolean(0.4)
      ? 0
      : simulator.random.nextInteger(0, store.history.commits.length);
    const keepsControllers = simulator.random.nextBoolean(0.4);
    if (!keepsControllers) for (const service of fleet.controllers) service.kill(durationMs / 2);
    store.replace(keptCommits);
    workload.configure();
    return `${keptCommits} commits are kept, and the controllers ${keepsControllers ? "keep running" : "restart"}`;
  },
  "restore a backup": ({ deployment: { store, simulator }, fleet, workload, durationMs }) => {
    if (store.histories.length > 2 || store.history.commits.length === 0) return undefined;
    const keptCommits = simulator.random.nextInteger(1, store.history.commits.length);
    if (simulator.random.nextBoolean(0.4)) for (const service of fleet.controllers) service.kill(durationMs / 2);
    store.restore(keptCommits);
    workload.configure();
    return `${keptCommits} commits are kept`;
  },
};

/** Fencing matters only when a process is declared dead and then returns, so every run enables one of these. */
const UNREACHABILITY_FAULTS = ["pause a process", "disconnect", "stall", "partition"];

/** Most messages are heartbeats. In half of the runs, one of these rarer kinds is often delayed for a long time. */
const DELAYED_MESSAGE_PATTERNS = [
  /"op":"commit"/,
  /"op":"commit"|"submitted"/,
  /"op":"release"|"next":\{/,
  /"op":"(register|resume|reclaim|restoreState)"/,
  /"op":"(lease|interrupt|drain)"/,
  /"op":"(submit|cancel|interrupt|retry|setState)"/,
  /"electedAt"/,
];

function pauseMachine({ simulator }: Deployment, { machine }: Link, durationMs: number): string {
  machine.pausedUntil = Math.max(machine.pausedUntil, simulator.now + durationMs);
  return machine.name;
}

export class FaultInjector {
  readonly #deployment: Deployment;
  readonly #fleet: Fleet;
  readonly #workload: Workload;
  readonly #kinds: string[];

  constructor(deployment: Deployment, fleet: Fleet, workload: Workload) {
    const { simulator, network, store } = deployment;
    const { random } = simulator;
    this.#deployment = deployment;
    this.#fleet = fleet;
    this.#workload = workload;
    const kinds = Object.keys(FAULTS);
    this.#kinds = [
      random.pick(kinds),
      random.pick(UNREACHABILITY_FAULTS),
      ...random.pickSubset(kinds, random.pick([0.1, 0.3, 0.6])),
    ];

    const pickRate = (): number => random.pick([0, 0, 0.01, 0.05, 0.12]);
    const [dropRate, delayRate, duplicateRate, appendFailureRate] = [
      pickRate(),
      pickRate(),
      pickRate(),
      pickRate() / 2,
    ];
    const pickDelayMs = (): number => random.nextDuration(2, MAX_FAULT_MS);
    const countFault = (kind: string, delaysMs: number[]): number[] => (
      simulator.count(`fault: ${kind} a message`),
      delaysMs
    );
    const delayedPattern = random.pickOptional(0.5, random.pick(DELAYED_MESSAGE_PATTERNS));
    network.deliveryPolicy = ({ text }) => {
      if (delayedPattern?.test(text) && random.nextBoolean(0.4)) {
        const durationMs = random.nextInteger(100, MAX_FAULT_MS);
        return random.nextBoolean(0.5) ? countFault("delay", [durationMs]) : countFault("duplicate", [0, durationMs]);
      }
      if (random.nextBoolean(dropRate)) return countFault("drop", []);
      if (random.nextBoolean(delayRate)) return countFault("delay", [pickDelayMs()]);
      return random.nextBoolean(duplicateRate) ? countFault("duplicate", [0, pickDelayMs()]) : NO_DELAY;
    };
    store.pickAppendFault = () => (random.nextBoolean(appendFailureRate) ? random.pick(APPEND_FAULTS) : undefined);
  }

  injectFault(): void {
    const [deployment, fleet, workload] = [this.#deployment, this.#fleet, this.#workload];
    const { simulator, store } = deployment;
    const { random } = simulator;
    const leaderId = store.history.state.settings.election?.controllerId;
    const leader = fleet.controllers.find(({ current }) => current.machine.name === leaderId);
    const controller = random.pickOptional(0.7, leader) ?? random.pick(fleet.controllers);
    const process = random.pick(fleet.processes);
    const { link } = random.pick([
      controller.current,
      process.current,
      process.current,
      process.current,
      random.pick(workload.clients),
    ]);
    const durationMs = random.nextBoolean(0.5)
      ? random.nextDuration(10, MAX_FAULT_MS)
      : random.nextInteger(1_000, MAX_FAULT_MS);
    const kind = random.pick(this.#kinds);
    const target = FAULTS[kind]!({ deployment, fleet, workload, durationMs, controller, process, link });
    if (target === undefined) return;
    simulator.faultsEndAt = Math.max(simulator.faultsEndAt, simulator.now + durationMs);
    simulator.count(`fault: ${kind}`);
    simulator.trace?.("FAULT", `${kind}: ${target}; ${durationMs} ms`);
  }

  /** Faults that were already injected last until `simulator.faultsEndAt`. */
  stop(): void {
    this.#deployment.network.deliveryPolicy = () => NO_DELAY;
    this.#deployment.store.pickAppendFault = () => undefined;
  }
}
