// Workers whose containers are idle, so that a test can use their leases directly.
import type { ContainerLease, ProcessStatus, Worker, WorkerOptions } from "leasehold/member";
import { expect } from "vitest";
import { waitForAbort } from "./rig.ts";
import type { startRig } from "./rig.ts";

export type Rig = Awaited<ReturnType<typeof startRig>>;

/** Short enough to wait for, and long enough that a loaded machine does not time out. */
export const SHORT_TIMEOUT = { heartbeatMs: 100, memberTimeoutMs: 1_500 };
/** Frequent heartbeat responses with the default member timeout, so that no process is declared dead. */
export const FAST_HEARTBEATS = { heartbeatMs: 100 };

export const createContainerRef = (containerId: string) => ({ tenantId: "acme", containerId });
export const createContainerIds = (count: number) => Array.from({ length: count }, (_, index) => `c${index}`);
export const getErrorCode = (call: Promise<unknown>) =>
  call.then(
    () => "ok",
    (error) => error.code as string,
  );

export function collectStatuses(handle: Pick<Worker, "status">) {
  const statuses: ProcessStatus[] = [];
  const statusStream = handle.status();
  void (async () => {
    for await (const status of statusStream) statuses.push(status);
  })();
  return statuses;
}

export async function startIdleWorker(rig: Rig, workerId: string, options: Partial<WorkerOptions> = {}) {
  const starts: ContainerLease[] = [];
  const worker = await rig.startWorker({
    workerId,
    ...options,
    run(container) {
      starts.push(container);
      return (options.run ?? (({ signal }) => waitForAbort(signal)))(container);
    },
  });
  const listRunning = () => starts.filter(({ signal }) => !signal.aborted);
  return {
    worker,
    starts,
    listRunning,
    statuses: collectStatuses(worker),
    /** Waits until this worker runs the container, and returns its lease. */
    async waitForLease(containerId: string, tenantId = "acme") {
      const find = () => listRunning().find((each) => each.containerId === containerId && each.tenantId === tenantId);
      await expect.poll(find).toBeDefined();
      return find()!;
    },
  };
}

export async function readInstanceState({ pool }: Pick<Rig, "pool">, instance: string, tenantId = "acme") {
  return Object.fromEntries((await pool.state({ tenantId, instance })).map(({ name, value }) => [name, value]));
}

/** Maps each container id to its worker id. */
export async function getContainerOwners({ pool }: Pick<Rig, "pool">) {
  return Object.fromEntries((await pool.containers()).map(({ containerId, workerId }) => [containerId, workerId]));
}
