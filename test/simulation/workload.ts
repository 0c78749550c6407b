// The clients of a run: an operator and a tenant, which call every operation at random and check the replies.
import type { Pool, PoolConfig, Submission } from "../../src/sdk/client/pool.ts";
import type { ExecutionRef } from "../../src/sdk/client/result-waiters.ts";
import { parseCursor } from "../../src/protocol/cursor.ts";
import { hasCode } from "../../src/protocol/errors.ts";
import type { ErrorCode } from "../../src/protocol/errors.ts";
import { getExecutionKey } from "./checks/history.ts";
import { FamilyControls } from "./children.ts";
import { Controls } from "./controls.ts";
import { POOL_KEY } from "./fleet.ts";
import type { Fleet } from "./fleet.ts";
import type { Deployment } from "./deployment.ts";
import { PIPELINES } from "./tenant-code.ts";

export const TENANTS = ["a", "b", "c"];
const RETENTION_PERIODS_MS = [1_000, 2_500, 6_000];
const SCHEDULE = { tenantId: "c", scheduleId: "tick" };

const EXPECTED_CODES: ErrorCode[] = ["unavailable", "pool_not_found", "queue_full", "closed", "tenant_erasing"];
const EXPECTED_CODES_AFTER_REPLACEMENT: ErrorCode[] = [
  "forbidden",
  "not_found",
  "ledger_replaced",
  "ledger_damaged",
  "pool_deleted",
];

export class Workload {
  readonly clients: ReturnType<Deployment["createClient"]>[];
  readonly operator: Pool;
  readonly settings: PoolConfig;
  #isConfigured = false;
  /** Calls that have not settled, including a wait for the result of each submit. */
  readonly openCalls = new Set<{ readonly description: string }>();
  /** Position of the last event that the subscriber has read. Undefined if there is no subscriber. */
  readPosition: number | undefined;
  readonly #deployment: Deployment;
  readonly #fleet: Fleet;
  readonly #controls: Controls;
  readonly #submitted: ExecutionRef[] = [];
  readonly #pipelines: string[];
  readonly #actions: (() => void)[];

  constructor(deployment: Deployment, fleet: Fleet) {
    const { random } = deployment.simulator;
    this.#deployment = deployment;
    this.#fleet = fleet;
    this.clients = [deployment.createClient("operator"), deployment.createClient("tenant", { tenantId: "a" })];
    this.operator = this.clients[0]!.pool;
    const memberTimeoutMs = random.pick([900, 1_500, 2_400]);
    this.settings = {
      memberTimeoutMs,
      heartbeatMs: memberTimeoutMs / random.pick([2, 3]),
      leaseTtlMs: random.pick([3_000, 20_000]),
      retries: random.nextInteger(0, 2),
      retryBackoffMs: 200,
      scheduling: random.pickOptional(0.35, "fair-share"),
      tenantDefaults: { poolKeys: [POOL_KEY] },
      retentionMs: random.pickOptional(0.25, random.pick(RETENTION_PERIODS_MS)),
      contentRetentionMs: random.pickOptional(0.25, random.pick(RETENTION_PERIODS_MS)),
    };
    this.#pipelines = ["quick", "long", "poll", ...random.pickSubset(PIPELINES, 0.5)];
    const frequentActions = [
      () => this.#submit(),
      () => this.#submit(),
      () => this.#submitBurst(),
      () => this.#sendQueries(),
    ];
    const optionalActions = [
      () => this.#controlExecution(),
      () => this.#throttle(),
      () => this.#changeSchedule(),
      () => this.#drainProcess(),
      () => this.#changeTimeouts(),
    ];
    const containers = fleet.workers.length > 0 ? [() => this.#changeContainer()] : [];
    this.#controls = new Controls(deployment, this.clients[0]!, TENANTS, this.#call.bind(this));
    const familyControls = new FamilyControls(deployment.store, this.operator, this.#call.bind(this));
    this.#actions = [
      ...(this.#pipelines.includes("parent") ? familyControls.actions : []),
      ...random.pickSubset(this.#controls.actions, 0.5),
      ...frequentActions,
      ...containers,
      ...(random.nextBoolean(0.3) ? [() => this.#removeHistory()] : []),
      ...random.pickSubset([...optionalActions, () => this.#controlExecution(), () => this.#setState()], 0.6),
    ];
  }

  /** Submits work at the start, so that the first fault affects running work. */
  start(): void {
    this.#call("configure", async () => {
      await this.operator.configure(this.settings);
      this.#isConfigured = true;
      this.#submitBurst();
      if (this.#fleet.workers.length > 0) for (let count = 0; count < 2; count += 1) this.#changeContainer();
    });
  }

  /** Reapplies the settings, as an operator does after a ledger was replaced. */
  configure(): void {
    this.#call("configure", () => this.operator.configure(this.settings));
  }

  runRandomAction(): void {
    this.#deployment.simulator.random.pick(this.#actions)();
  }

  /** Removes the limits, pauses, schedule and retention that would block work or create more. */
  removeRestrictions(): void {
    const { operator } = this;
    const tenants = Object.fromEntries(TENANTS.map((id) => [id, null]));
    const retention = { retentionMs: null, contentRetentionMs: null };
    this.#call("configure", () => operator.configure({ ...this.settings, ...retention, tenants }));
    for (const tenantId of [undefined, ...TENANTS]) this.#call("resume", () => operator.resume({ tenantId }));
    this.#call("removeSchedule", () => operator.removeSchedule(SCHEDULE));
    this.#controls.resumeInstances();
  }

  /**
   * Follows the ledger for the whole run: from `resumeCursor` after a restore or a trim, and from the start after a
   * replacement.
   */
  async subscribe(): Promise<never> {
    const { simulator, store } = this.#deployment;
    const readHashes: string[] = [];
    const isStart = (position: number): boolean =>
      store.histories.some(({ events }) =>
        events.some(({ type, data }) => type === "HistoryTrimmed" && data.start.position === position),
      );
    for (let after: string | undefined; ;) {
      this.readPosition = readHashes.length = after === undefined ? 0 : parseCursor(after).position;
      try {
        for await (const { position, cursor } of this.operator.events({ after, follow: true })) {
          if (position !== this.readPosition + 1 && !(after === undefined && isStart(position - 1)))
            simulator.fail("replayable", `a subscriber reads event ${position} after ${this.readPosition}`);
          readHashes[position - 1] = parseCursor((after = cursor)).hash;
          this.readPosition = position;
          if (simulator.random.nextBoolean(0.2))
            await this.clients[0]!.machine.sleep(simulator.random.nextDuration(5, 200));
        }
      } catch (error) {
        this.#checkError("events", error, []);
        if (hasCode(error, "ledger_replaced")) this.#checkResumeCursor((after = error.resumeCursor), readHashes);
        if (hasCode(error, "cursor_expired")) {
          after = error.resumeCursor!;
          if (!isStart(parseCursor(after).position)) simulator.fail("replayable", `${after} is not a retained start`);
          simulator.count("check: a subscriber resumed after a trim");
        }
      }
      await this.clients[0]!.machine.sleep(300);
    }
  }

  /** A cursor that is too early would deliver events twice, and one that is too late would skip some. */
  #checkResumeCursor(resumeCursor: string | undefined, readHashes: readonly string[]): void {
    const { simulator, store } = this.#deployment;
    // A manual replacement leaves no record of where the histories diverge, and a trim may remove that event.
    if (store.recordedRestoreCount !== store.histories.length - 1 || store.wasTrimmed) return;
    const { position, hash } = resumeCursor === undefined ? { position: 0, hash: "" } : parseCursor(resumeCursor);
    const isLastShared = store.histories.some(
      ({ events }) => events[position - 1]?.hash === hash && events[position]?.hash !== readHashes[position],
    );
    if (!isLastShared || readHashes[position - 1] !== hash) {
      simulator.fail("replayable", `resumeCursor ${resumeCursor} is not the last event that both histories share`);
    }
    simulator.count("check: a subscriber resumed after a restore");
  }

  #createWork(): Omit<Submission, "tenantId"> {
    const { random } = this.#deployment.simulator;
    const pipeline = random.pick(this.#pipelines);
    return {
      pipeline,
      input: { n: random.nextInteger(0, 999) },
      instance: random.pickOptional(
        pipeline === "poll" || pipeline === "sync" ? 1 : pipeline === "parent" ? 0.5 : 0.1,
        random.pick(["x", "y"]),
      ),
      executionClass: random.pickOptional(0.3, 0),
      delayMs: random.pickOptional(0.1, random.nextDuration(10, 2_000)),
      dedupeKey: random.pickOptional(0.1, "same"),
      leaseTtlMs: pipeline === "overrun" ? 500 : undefined,
      poolKey: this.#fleet.hasPoolKey ? random.pickOptional(0.25, POOL_KEY) : undefined,
    };
  }

  #submit(tenantId = this.#deployment.simulator.random.pick(TENANTS)): void {
    const { simulator, store } = this.#deployment;
    const { pool } = this.clients[tenantId === "a" ? 1 : 0]!;
    const submission = { tenantId, ...this.#createWork() };
    this.#call(`the result of a submit by ${tenantId}`, async () => {
      const ref = await pool.submit(submission);
      this.#submitted.push(ref);
      if (simulator.random.nextBoolean(0.3)) this.#call("a log", () => this.#deployment.logs.followLog(pool, ref));
      const { status, output, run, isErased } = await pool.result(ref);
      simulator.count(`result: ${status}`);
      const token = (output as { token: number } | null)?.token ?? 0;
      const isRecorded = store.histories.some(({ outcomes, leases, state }) => {
        const isOwnOutput =
          status !== "completed" || isErased || leases.get(token)?.ending?.data.executionId === ref.executionId;
        // After a trim, a late duplicate of the submit runs as new work, whose `run` starts at 1 again.
        const end = state.retention.startPosition > 0 ? undefined : run;
        const candidates = outcomes.get(getExecutionKey(ref))?.slice(run - 1, end) ?? [];
        return candidates.some((outcome) => outcome.status === status) && isOwnOutput;
      });
      if (!isRecorded)
        simulator.fail(
          "one outcome",
          `a client received status ${status} for ${getExecutionKey(ref)}, which no ledger records`,
        );
    });
  }

  #submitBurst(): void {
    const { random } = this.#deployment.simulator;
    // A batch needs several queued executions of one tenant.
    const tenantId = this.#fleet.hasBatches ? random.pick(TENANTS) : undefined;
    for (let count = random.nextInteger(2, 5); count > 0; count -= 1) this.#submit(tenantId);
  }

  #pickRecentRef(): ExecutionRef | undefined {
    return this.#submitted.at(-this.#deployment.simulator.random.nextInteger(1, 6));
  }

  #controlExecution(): void {
    const { simulator, store } = this.#deployment;
    const operation = simulator.random.pick(["cancel", "interrupt", "retry"] as const);
    const eligibleStatuses = {
      cancel: ["queued", "held", "scheduled"],
      interrupt: ["leased"],
      retry: ["failed", "cancelled"],
    }[operation];
    const { executions } = store.history.state;
    const isEligible = ({ tenantId, executionId }: ExecutionRef): boolean =>
      eligibleStatuses.includes(executions.get(tenantId, executionId)?.status ?? "");
    const ref = this.#submitted.findLast(isEligible) ?? this.#pickRecentRef();
    if (ref === undefined) return;
    this.#call(operation, async () => {
      const result = await this.operator[operation](ref).catch((error: Error) => {
        const isInputGone = store.histories.some((history) => history.mayLackContent(ref.tenantId));
        if (!isInputGone || !error.message.includes("cannot be retried")) throw error;
        return "the input is gone";
      });
      simulator.count(`${operation}: ${result}`);
    });
  }

  #sendQueries(): void {
    const { operator } = this;
    const ref = this.#pickRecentRef();
    const reads = [
      () => operator.info(),
      () => operator.containers(),
      () => operator.schedules(),
      () => operator.members(),
    ];
    this.#call("queue", () => operator.queue({ explain: true }));
    this.#call(
      "a read",
      this.#deployment.simulator.random.pick<() => Promise<unknown>>(
        ref ? [...reads, () => operator.execution(ref)] : reads,
      ),
    );
  }

  #throttle(): void {
    const { random } = this.#deployment.simulator;
    const { operator } = this;
    if (random.nextBoolean(0.4)) {
      const target = { tenantId: random.pickOptional(0.8, random.pick(TENANTS)) };
      return this.#call("pause", async () => {
        await operator.pause(target);
        await this.clients[0]!.machine.sleep(random.nextDuration(50, 2_000));
        await operator.resume(target);
      });
    }
    if (random.nextBoolean(0.15)) {
      const scheduling = random.pick(["round-robin", "fair-share"] as const);
      return this.#call("configure", () => operator.configure({ scheduling }));
    }
    const limits = {
      weight: random.nextInteger(1, 3),
      maxConcurrent: random.pick([null, null, 1, 2]),
      maxQueued: random.pickOptional(0.1, 4) ?? null,
      rateLimit: random.pickOptional(0.4, { max: random.nextInteger(1, 3), perMs: 600 }) ?? null,
    };
    this.#call("configure", () => operator.configure({ tenants: { [random.pick(TENANTS)]: limits } }));
  }

  #changeTimeouts(): void {
    const memberTimeoutMs = this.#deployment.simulator.random.pick([800, 1_600, 2_800]);
    if (this.#deployment.simulator.random.nextBoolean(0.3))
      this.#call("configure", () => this.operator.configure({ memberTimeoutMs, heartbeatMs: memberTimeoutMs / 4 }));
  }

  #changeSchedule(): void {
    const { random } = this.#deployment.simulator;
    if (random.nextBoolean(0.2)) return this.#call("removeSchedule", () => this.operator.removeSchedule(SCHEDULE));
    const timing = random.nextBoolean(0.1)
      ? { cron: "* * * * * *" }
      : { everyMs: random.pick([700, 1_500]), jitterMs: random.pickOptional(0.3, 200) };
    const definition = { ...SCHEDULE, ...timing, overlap: random.nextBoolean(0.5), submit: { pipeline: "quick" } };
    this.#call("ensureSchedule", () => this.operator.ensureSchedule(definition));
  }

  #drainProcess(): void {
    const { simulator, store } = this.#deployment;
    const process = simulator.random.pick([...store.history.state.members.listProcesses()]);
    const options = { deadlineMs: simulator.random.pickOptional(0.5, simulator.random.nextDuration(10, 2_000)) };
    if (process && simulator.random.nextBoolean(0.4))
      this.#call("drain", () => this.operator.drain(process.id, "simulated", options), "not_found");
  }

  #removeHistory(): void {
    const { random } = this.#deployment.simulator;
    if (random.nextBoolean(0.5)) return this.#call("compact", () => this.operator.compact(), "invalid_request");
    this.#call("eraseTenant", () => this.operator.eraseTenant({ tenantId: random.pick(TENANTS) }));
  }

  #setState(): void {
    const { random } = this.#deployment.simulator;
    const write = { tenantId: random.pick(TENANTS), instance: "x", name: "note", value: random.pick(["seen", null]) };
    this.#call("setState", () => this.operator.setState(write), "instance_leased");
  }

  #changeContainer(): void {
    const { random } = this.#deployment.simulator;
    const ref = { tenantId: random.pick(["a", "b"]), containerId: random.pick(["k1", "k2"]) };
    const { handle, current } = random.pick(this.#fleet.workers);
    const fraction = random.nextFraction();
    if (fraction < 0.15) {
      this.#call("removeContainer", () => this.operator.removeContainer(ref));
    } else if (fraction < 0.3 && handle !== undefined && current.machine.isAlive) {
      // Not in `openCalls`, because it never settles if its worker crashes.
      const rejectionCodes: ErrorCode[] = ["container_conflict", "declared_dead", "superseded", "not_registered"];
      current.machine.clock.defer(() => {
        handle
          .ensureContainer({ ...ref, containerId: "own", dynamic: true })
          .catch((error: unknown) => this.#checkError("a worker", error, rejectionCodes));
      });
    } else {
      this.#call("ensureContainer", () =>
        this.operator.ensureContainer({ ...ref, metadata: { version: random.pick([1, 1, 1, 2]) } }),
      );
    }
  }

  #call(description: string, action: () => Promise<unknown>, ...rejectionCodes: ErrorCode[]): void {
    const call = { description };
    // A submit that overtakes the first `configure` may not use the pool key yet.
    if (!this.#isConfigured) rejectionCodes.push("forbidden");
    this.openCalls.add(call);
    void action()
      .catch((error: unknown) => this.#checkError(description, error, rejectionCodes))
      .then(() => this.openCalls.delete(call));
  }

  #checkError(description: string, error: unknown, rejectionCodes: ErrorCode[]): void {
    const { simulator, store } = this.#deployment;
    const expectedCodes = [
      ...EXPECTED_CODES,
      ...rejectionCodes,
      ...(store.wasTrimmed ? (["not_found", "cursor_expired"] as const) : []),
      ...(store.wasReplaced ? EXPECTED_CODES_AFTER_REPLACEMENT : []),
    ];
    if (hasCode(error, ...expectedCodes)) return;
    if (hasCode(error, "not_found")) simulator.fail("durable", `acknowledged data is missing: ${error.message}`);
    else simulator.reportUnexpectedError(description, error);
  }
}
