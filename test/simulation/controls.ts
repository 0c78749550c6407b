// The load and the check for requeues and for pauses of one instance or schedule.
import type { Pool } from "../../src/sdk/client/pool.ts";
import type { ErrorCode } from "../../src/protocol/errors.ts";
import type { LedgerEvent } from "../../src/storage/ledger/chain.ts";
import type { History } from "./checks/history.ts";
import type { Deployment } from "./deployment.ts";

type Client = ReturnType<Deployment["createClient"]>;
type Call = (description: string, action: () => Promise<unknown>, ...rejectionCodes: ErrorCode[]) => void;

export class Controls {
  readonly actions = [() => this.#requeueExecution(), () => this.#pauseInstance(), () => this.#pauseSchedule()];
  readonly #deployment: Deployment;
  readonly #operator: Client;
  readonly #tenantIds: string[];
  readonly #call: Call;

  constructor(deployment: Deployment, operator: Client, tenantIds: string[], call: Call) {
    this.#tenantIds = tenantIds;
    this.#deployment = deployment;
    this.#operator = operator;
    this.#call = call;
    deployment.store.onAppended.push((history, event) => this.#checkRequeue(history, event));
  }

  /** For the pauses whose `resume` failed, or was lost with a replaced ledger. */
  resumeInstances(): void {
    for (const { tenantId, instance } of this.#deployment.store.history.state.instancePauses.sorted)
      this.#call("resume", () => this.#operator.pool.resume({ tenantId, instance }));
  }

  /** Sometimes together with a plain interrupt, which may arrive first or second. */
  #requeueExecution(): void {
    const { simulator, store } = this.#deployment;
    const leases = [...store.history.state.leases.listLeases()].filter(({ executionId }) => executionId !== null);
    if (leases.length === 0) return;
    const { tenantId, executionId } = simulator.random.pick(leases);
    for (const requeue of simulator.random.nextBoolean(0.2) ? [true, false] : [true]) {
      const interrupt = () => this.#operator.pool.interrupt({ tenantId, executionId: executionId! }, { requeue });
      this.#call("interrupt", interrupt);
    }
  }

  #pauseInstance(): void {
    const { random } = this.#deployment.simulator;
    this.#pauseTemporarily({ tenantId: random.pick(this.#tenantIds), instance: random.pick(["x", "y"]) });
  }

  #pauseSchedule(): void {
    const [schedule] = this.#deployment.store.history.state.schedules.sorted;
    if (schedule === undefined) return;
    const { tenantId, scheduleId } = schedule.definition;
    this.#pauseTemporarily({ tenantId, scheduleId });
  }

  #pauseTemporarily(target: Parameters<Pool["resume"]>[0]): void {
    const { pool, machine } = this.#operator;
    const pauseAndResume = async (): Promise<void> => {
      await pool.pause({ ...target, reason: "simulated" });
      await machine.sleep(this.#deployment.simulator.random.nextDuration(50, 3_000));
      await pool.resume(target);
    };
    this.#call("pause", pauseAndResume, "not_found");
  }

  /** The ledger's checker cannot see this: one request must not requeue two attempts. */
  #checkRequeue({ events }: History, { type, data, correlationId }: LedgerEvent): void {
    if (type !== "InterruptRequested" || !data.isRequeue) return;
    const { simulator } = this.#deployment;
    simulator.count("check: a requeue was applied once");
    if (events.filter((event) => event.type === type && event.correlationId === correlationId).length > 1)
      simulator.fail("one outcome", `request ${correlationId} requeues execution ${data.executionId} twice`);
  }
}
