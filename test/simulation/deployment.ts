// A simulated deployment: the production controller, member, worker and client on a simulated network and store, with
// all checks attached. It injects no faults.
import { pino } from "pino";
import type { Logger } from "pino";
import { NO_DIRECTORY } from "../../src/storage/checkpoints/directory.ts";
import { OutdatedStoreError } from "../../src/storage/checkpoints/store.ts";
import { Client } from "../../src/sdk/client/client.ts";
import type { ClientSettings } from "../../src/sdk/client/client.ts";
import type { Pool } from "../../src/sdk/client/pool.ts";
import { RpcClient } from "../../src/sdk/rpc/rpc-client.ts";
import { Controller } from "../../src/server/controller/controller.ts";
import { LedgerError } from "../../src/storage/ledger/ledger.ts";
import type { ProcessHandle } from "../../src/sdk/member/handle.ts";
import { Member } from "../../src/sdk/member/member.ts";
import type { MemberSettings } from "../../src/sdk/member/member.ts";
import { Worker } from "../../src/sdk/worker/worker.ts";
import type { WorkerSettings } from "../../src/sdk/worker/worker.ts";
import { hasCode, LeaseholdError } from "../../src/protocol/errors.ts";
import { getInboxPrefix, getRequestSubject } from "../../src/protocol/subjects.ts";
import type { Runtime } from "../../src/platform/runtime.ts";
import { BatchCheck } from "./batches.ts";
import { BillingCheck } from "./checks/billing.ts";
import { ReleaseOrderingCheck } from "./checks/release-ordering.ts";
import { RemovalCheck } from "./checks/removals.ts";
import { ReplyChecks } from "./checks/replies.ts";
import { Host, TenancyCheck } from "./checks/tenancy.ts";
import { parsePacket } from "./checks/messages.ts";
import { LogLoad } from "./logs.ts";
import { InjectedFault, TenantCode } from "./tenant-code.ts";
import type { Supervision } from "./tenant-code.ts";
import { Network } from "./environment/network.ts";
import type { Link } from "./environment/network.ts";
import { POOL, Store, StoreLink } from "./environment/store.ts";
import { Machine, Simulator } from "./environment/simulator.ts";

export interface Running<Handle> {
  readonly machine: Machine;
  readonly link: Link;
  readonly started: Promise<Handle>;
}

export interface RunningController extends Running<Controller> {
  readonly ledger: StoreLink;
}

export interface RunningProcess<Handle extends ProcessHandle = ProcessHandle> extends Running<Handle> {
  readonly host: Host;
}

export class Deployment {
  readonly simulator: Simulator;
  readonly network: Network;
  readonly store: Store;
  readonly tenancy: TenancyCheck;
  /** While true, tenant code generates no new work and no errors. */
  isQuiescent = true;
  requestTimeoutMs = 30_000;
  /** Fixed, so that a seed does not depend on the heap limit of the process that runs it. */
  heapBytes = 2 ** 30;
  snapshotIntervalEvents: number | undefined;
  /** Called to kill a process that its own work crashes. */
  onCrash: (process: RunningProcess) => void = (process) => this.crash(process);
  readonly billing: BillingCheck;
  readonly removals: RemovalCheck;
  readonly logs: LogLoad;
  readonly #replies: ReplyChecks;
  readonly #batches: BatchCheck;
  readonly #monitors = new Map<Link, { readonly host: Host; readonly releaseOrdering: ReleaseOrderingCheck }>();
  readonly #startCounts = new Map<string, number>();

  constructor(seed: number, print?: (line: string) => void) {
    this.simulator = new Simulator(seed, print);
    this.network = new Network(this.simulator);
    this.store = new Store(this.simulator);
    this.tenancy = new TenancyCheck(this.store);
    this.billing = new BillingCheck(this.network, this.store);
    this.logs = new LogLoad(this.store);
    this.#batches = new BatchCheck(this.store, this.tenancy);
    this.removals = new RemovalCheck(this.store);
    this.#replies = new ReplyChecks(this.network, this.store);
    this.network.onSent.push((packet) => {
      const monitor = this.#monitors.get(packet.from);
      for (const message of monitor === undefined ? [] : parsePacket(packet)) {
        monitor!.releaseOrdering.checkSent(message);
        this.tenancy.checkSent(monitor!.host, message);
        this.#batches.checkSent(monitor!.host, message);
      }
    });
    this.network.onDelivered.push((packet, to) => {
      for (const message of parsePacket(packet)) this.#monitors.get(to)?.releaseOrdering.recordReceived(message);
    });
  }

  startController(name: string, checkpoints = NO_DIRECTORY): RunningController {
    const { machine, link, runtime } = this.#startMachine(name);
    const ledger = new StoreLink(this.store, machine);
    this.#replies.controllers.set(machine, ledger);
    const log = this.#createLogger(machine);
    const started = Controller.start({
      runtime,
      ledger,
      checkpoints,
      log,
      controllerId: machine.name,
      heapBytes: this.heapBytes,
      snapshotIntervalEvents: this.snapshotIntervalEvents,
    });
    return { machine, link, ledger, started };
  }

  startMember(memberId: string, settings: Partial<MemberSettings> = {}): RunningProcess<Member> {
    return this.#startProcess(memberId, (runtime, code, commonSettings, host) => {
      const work: MemberSettings["work"] = (lease) => {
        if (settings.pipelines?.some(({ name }) => name === lease.pipeline) === false)
          this.simulator.fail("fair", `${memberId} got pipeline ${lease.pipeline}, which it does not declare`);
        const run = () => (this.isQuiescent ? code.work(lease) : this.logs.runWithLog(lease, () => code.work(lease)));
        return this.#batches.runWork(host, lease, settings.maxBatchMs ?? Infinity, run);
      };
      return Member.start(runtime, { ...commonSettings, memberId, work, ...settings });
    });
  }

  startWorker(workerId: string, settings: Partial<WorkerSettings> = {}): RunningProcess<Worker> {
    return this.#startProcess(workerId, (runtime, { run }, commonSettings) =>
      Worker.start(runtime, { ...commonSettings, workerId, run, ...settings }),
    );
  }

  createClient(name: string, settings: ClientSettings = {}): { machine: Machine; link: Link; pool: Pool } {
    const { machine, link, runtime } = this.#startMachine(name);
    return {
      machine,
      link,
      pool: new Client(runtime, { requestTimeoutMs: this.requestTimeoutMs, ...settings }).pool(POOL),
    };
  }

  /** The broker detects a killed process immediately, and a failed machine only after `detectionDelayMs`. */
  crash({ machine, link }: Running<unknown>, detectionDelayMs = 0): void {
    machine.isAlive = false;
    this.simulator.scheduleAfter(detectionDelayMs, () => void link.close());
  }

  /** `m1.3` is the third process with the id `m1`. */
  #startMachine(name: string): { machine: Machine; link: Link; runtime: Runtime } {
    this.#startCounts.set(name, (this.#startCounts.get(name) ?? 0) + 1);
    const machine = new Machine(this.simulator, `${name}.${this.#startCounts.get(name)}`);
    const link = this.network.connect(machine);
    this.simulator.trace?.(machine.name, "starts");
    return { machine, link, runtime: { transport: link, clock: machine.clock, random: machine.random } };
  }

  #startProcess<Handle extends ProcessHandle>(
    id: string,
    start: (
      runtime: Runtime,
      code: TenantCode,
      commonSettings: Pick<TenantCode, "participants"> & { pool: string },
      host: Host,
    ) => Promise<Handle>,
  ): RunningProcess<Handle> {
    const { simulator, requestTimeoutMs } = this;
    const { machine, link, runtime } = this.#startMachine(id);
    const host = new Host(machine);
    const code = new TenantCode(
      this.store,
      this.tenancy,
      host,
      () => this.isQuiescent,
      this.#createSupervision(id, () => process),
    );
    this.#monitors.set(link, {
      host,
      releaseOrdering: new ReleaseOrderingCheck(simulator, machine.name, requestTimeoutMs),
    });
    const commonSettings = { pool: POOL, participants: code.participants, requestTimeoutMs, closeGraceMs: 1_500 };
    const started = start(runtime, code, commonSettings, host).then((handle) => {
      host.handle = handle;
      void this.#readStatus(host, handle);
      return handle;
    });
    const process: RunningProcess<Handle> = { machine, link, host, started };
    return process;
  }

  /** The real supervisor needs real processes. This fake sends the same requests over a separate connection. */
  #createSupervision(id: string, getProcess: () => RunningProcess): Supervision {
    const error = { code: "uncaught", message: "simulated" };
    const send = (call: (rpcClient: RpcClient) => Promise<unknown>): void => {
      const { link, runtime } = this.#startMachine("supervisor");
      const caller = { kind: "member", id } as const;
      const rpcClient = new RpcClient(runtime, {
        subject: getRequestSubject(POOL, caller),
        inboxPrefix: getInboxPrefix(POOL, caller),
        timeoutMs: 5_000,
      });
      void call(rpcClient)
        .catch((thrown: unknown) => {
          const isLedgerLoss = this.store.wasReplaced && thrown instanceof LeaseholdError;
          // A late error can arrive after retention has removed its execution.
          const isTrimmed = hasCode(thrown, "not_found") && this.store.history.state.retention.startPosition > 0;
          if (!isLedgerLoss && !isTrimmed && !hasCode(thrown, "unavailable"))
            this.simulator.reportUnexpectedError("a supervisor", thrown);
        })
        .then(() => link.close());
    };
    return {
      crash: (tokens) => {
        const { incarnation } = getProcess().host;
        this.onCrash(getProcess());
        send((rpcClient) => rpcClient.call("leave", { incarnation, crash: { tokens, error } }));
      },
      reportLateError: ({ token, tenantId, executionId, attempt }) => {
        const { incarnation, handle } = getProcess().host;
        send((rpcClient) =>
          rpcClient.call("reportLateError", { incarnation, token, tenantId, executionId, attempt, error }),
        );
        void handle?.drain();
      },
    };
  }

  async #readStatus({ machine, lostTokens }: Host, handle: ProcessHandle): Promise<void> {
    for await (const status of handle.status()) {
      const { type, ...details } = status;
      this.simulator.count(`status: ${type}`);
      this.simulator.trace?.(machine.name, `is ${type} ${Object.values(details).map(String).join(" ")}`);
      if (type === "lease_lost") lostTokens.add(status.token);
      if (type === "error" && !(status.error instanceof LeaseholdError || status.error instanceof InjectedFault)) {
        this.simulator.reportUnexpectedError(machine.name, status.error);
      }
    }
  }

  /** A controller recovers from almost any error by reloading, so a bug in it is visible only in its log. */
  #createLogger({ name }: Machine): Logger {
    const logMethod = (args: unknown[]): void => {
      const { err } = args[0] as { err?: Error };
      this.simulator.trace?.(name, `logs: ${String(args.at(-1))}`);
      if (err === undefined || (err instanceof LedgerError && err.code === "ledger_unavailable")) return;
      // Retention has passed the checkpoint of a controller that was down.
      if (err instanceof OutdatedStoreError && this.store.history.state.retention.startPosition > 0) return;
      const isReplacementError = err instanceof LedgerError || err.message.includes("replaced");
      if (!(isReplacementError && this.store.wasReplaced)) this.simulator.reportUnexpectedError(name, err);
    };
    return pino({ base: null, hooks: { logMethod } }, { write: () => {} });
  }
}
