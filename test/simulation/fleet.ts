// Restarts each controller, member and worker of a run when it exits, as a service manager does.
import { cpSync, mkdirSync } from "node:fs";
import { join } from "node:path";
import { NO_DIRECTORY } from "../../src/storage/checkpoints/directory.ts";
import type { Controller } from "../../src/server/controller/controller.ts";
import { LedgerError } from "../../src/storage/ledger/ledger.ts";
import type { ProcessHandle } from "../../src/sdk/member/handle.ts";
import type { Worker } from "../../src/sdk/worker/worker.ts";
import { hasCode } from "../../src/protocol/errors.ts";
import { pickBatchSettings } from "./batches.ts";
import type { Running, RunningController, RunningProcess, Deployment } from "./deployment.ts";
import { POOL } from "./environment/store.ts";
import { PIPELINES } from "./tenant-code.ts";

export const POOL_KEY = "keyed";

/** Runs one process at a time, and restarts it when it exits. */
export class Service<Handle, Process extends Running<Handle>> {
  current!: Process;
  /** Undefined until `current` has started. */
  handle: Handle | undefined;
  readonly #deployment: Deployment;
  readonly #start: () => Process;
  readonly #waitForExit: (handle: Handle, current: Process) => Promise<unknown>;

  constructor(
    deployment: Deployment,
    start: () => Process,
    waitForExit: (handle: Handle, current: Process) => Promise<unknown>,
  ) {
    this.#deployment = deployment;
    this.#start = start;
    this.#waitForExit = waitForExit;
    this.startProcess();
  }

  /** Starts a process, even if the previous one is still running. */
  startProcess(): void {
    const { simulator } = this.#deployment;
    const current = (this.current = this.#start());
    this.handle = undefined;
    void current.started
      .then((handle) => {
        if (current === this.current) this.handle = handle;
        return this.#waitForExit(handle, current);
      })
      .catch((error: unknown) => {
        const isExpected =
          error instanceof LedgerError ||
          hasCode(error, "unavailable", "superseded", "closed", "ledger_damaged", "pool_deleted");
        if (!isExpected) simulator.reportUnexpectedError(current.machine.name, error);
      })
      .then(() => this.kill(simulator.random.nextDuration(20, 1_000), 0, current));
  }

  kill(downtimeMs: number, detectionDelayMs = 0, current: Process = this.current): void {
    if (!current.machine.isAlive) return;
    this.#deployment.simulator.trace?.(current.machine.name, "exits");
    this.#deployment.crash(current, detectionDelayMs);
    this.#deployment.simulator.scheduleAfter(downtimeMs, () => current === this.current && this.startProcess());
  }
}

/** A crashed controller's SQLite connections stay open in this process, so each start gets a copy of its files. */
function copyStoreForStart(controllerDirectory: string, startCount: number): string {
  const getDirectory = (count: number): string => join(controllerDirectory, String(count), "projections");
  if (startCount === 1) mkdirSync(getDirectory(1), { recursive: true });
  else cpSync(getDirectory(startCount - 1), getDirectory(startCount), { recursive: true });
  return join(getDirectory(startCount), `${POOL}.db`);
}

export class Fleet {
  readonly controllers: Service<Controller, RunningController>[];
  readonly members: Service<ProcessHandle, RunningProcess>[];
  readonly workers: Service<Worker, RunningProcess<Worker>>[];
  readonly hasPoolKey: boolean;
  readonly hasBatches: boolean;
  /** Holds the controllers' checkpoints across restarts. If undefined, each load replays the ledger. */
  checkpointDirectory: string | undefined;

  constructor(deployment: Deployment, checkpointDirectory: string | undefined) {
    const { random } = deployment.simulator;
    const createNames = (prefix: string, count: number): string[] =>
      Array.from({ length: count }, (_, index) => prefix + (index + 1));
    // Some deployments use a new id for each start. Others use a fixed id, so that a start supersedes the previous one.
    const hasFixedIds = random.nextBoolean(0.6);
    const createProcessId = (name: string): string =>
      hasFixedIds ? name : `${name}-${deployment.simulator.createId()}`;
    const waitForClose = (handle: ProcessHandle): Promise<unknown> => handle.closed();
    this.checkpointDirectory = checkpointDirectory;
    this.hasPoolKey = random.nextBoolean(0.2);
    this.hasBatches = random.nextBoolean(0.4);

    this.controllers = createNames("c", random.nextInteger(1, 3)).map((name) => {
      let startCount = 0;
      const start = (): RunningController => {
        if (this.checkpointDirectory === undefined) return deployment.startController(name);
        const path = copyStoreForStart(join(this.checkpointDirectory, name), (startCount += 1));
        return deployment.startController(name, { ...NO_DIRECTORY, getStorePath: () => path });
      };
      // A controller that detects two ledgers halts the pool and logs the reason. Its operator restarts it.
      return new Service(deployment, start, async (controller: Controller, { machine }) => {
        while (controller.getRoles().get(POOL) !== "halted") await machine.sleep(1_000);
        deployment.simulator.count("status: halted");
      });
    });
    // Each start is a deploy that may change the pipelines. `m1` and the keyed member take all, so all work can finish.
    const isRouted = random.nextBoolean(0.5);
    const pickDeclaration = (name: string): { name: string }[] | undefined =>
      isRouted && name !== "m1" && name !== POOL_KEY
        ? ["quick", ...random.pickSubset(PIPELINES.slice(1), 0.5)].map((pipeline) => ({ name: pipeline }))
        : undefined;
    this.members = [...createNames("m", random.nextInteger(1, 3)), ...(this.hasPoolKey ? [POOL_KEY] : [])].map(
      (name) => {
        const settings = {
          ...(this.hasBatches && pickBatchSettings(random)),
          slots: random.pick([1, 1, 1, 2]),
          poolKey: name === POOL_KEY ? POOL_KEY : undefined,
        };
        return new Service<ProcessHandle, RunningProcess>(
          deployment,
          () => deployment.startMember(createProcessId(name), { ...settings, pipelines: pickDeclaration(name) }),
          waitForClose,
        );
      },
    );
    deployment.onCrash = (process) => {
      // A superseded duplicate belongs to no service, and any service can kill it.
      const service = this.members.find(({ current }) => current === process) ?? this.members[0]!;
      service.kill(random.nextInteger(500, 1_000), 0, process);
    };
    this.workers = createNames("w", random.pick([0, 2, 2, 3])).map(
      (name) =>
        new Service<Worker, RunningProcess<Worker>>(
          deployment,
          () => deployment.startWorker(createProcessId(name), { stopTimeoutMs: 3_000 }),
          waitForClose,
        ),
    );
  }

  get processes(): Service<ProcessHandle, RunningProcess>[] {
    return [...this.members, ...(this.workers as unknown as Service<ProcessHandle, RunningProcess>[])];
  }
}
