// The `leasehold/member` entry point. It loads neither zod nor SQLite, so a member starts fast and stays small.
import { systemClock } from "../platform/clock.ts";
import type { Clock } from "../platform/clock.ts";
import { startWithConnection } from "../platform/nats/nats.ts";
import type { ConnectionOptions } from "../platform/nats/nats.ts";
import { addDefaultLabels } from "./member/labels.ts";
import { Member } from "./member/member.ts";
import type { MemberSettings } from "./member/member.ts";
import { runInScope } from "./member/scope.ts";
import { Worker } from "./worker/worker.ts";
import type { WorkerSettings } from "./worker/worker.ts";

export { definePipelines } from "./pipelines/pipelines.ts";
export type { Implementation, Pipelines } from "./pipelines/pipelines.ts";
export type { TypedLease } from "./pipelines/typed.ts";
export type { ChildCounts } from "../events/catalog.ts";
export { LeaseholdError } from "../protocol/errors.ts";
export type { ErrorCode } from "../protocol/errors.ts";
export { serveHealth } from "./member/health.ts";
export type { Health, HealthOptions } from "./member/health.ts";
export { flushOutput, guardProcess } from "./member/guard.ts";
export type { GuardOptions, UncaughtError } from "./member/guard.ts";
export { runOutsideLease } from "./member/subprocesses.ts";
export type { Yielded } from "./member/lease.ts";
export type {
  Changes,
  ContainerLease,
  ExecutionLease,
  HandIn,
  Lease,
  LeaseState,
  Participant,
} from "./member/lease.ts";
export { currentLease } from "./member/scope.ts";
export { NonRetryable, RetryAfter } from "./member/retry-errors.ts";
export type { ProcessStatus } from "./member/status.ts";
export type { Member, Worker };

export type MemberOptions<Input = unknown> = ConnectionOptions & MemberSettings<Input>;
/** `port` is the worker's advertised port. Specify the broker's port in `servers`. */
export type WorkerOptions<Metadata = unknown> = Omit<ConnectionOptions, "port"> & WorkerSettings<Metadata>;

/** Runs the SDK's timers outside any lease's scope, even if a lease's call has set them. */
const processClock: Clock = {
  ...systemClock,
  setTimer: (delayMs, callback) => runInScope(undefined, () => systemClock.setTimer(delayMs, callback)),
  defer: (callback) => runInScope(undefined, () => systemClock.defer(callback)),
};

/** Resolves once the member is registered. It installs no signal handler, and never exits the process. */
export function startMember<Input = unknown>(options: MemberOptions<Input>): Promise<Member> {
  const { participants: _participants, pipelines: _pipelines, ...connection } = options;
  return startWithConnection(connection, (runtime) =>
    Member.start({ ...runtime, clock: processClock }, addDefaultLabels(options as MemberSettings), connection),
  );
}

/** Resolves once the worker is registered. It installs no signal handler, and never exits the process. */
export function startWorker<Metadata = unknown>(options: WorkerOptions<Metadata>): Promise<Worker> {
  const { participants: _participants, port: _port, ...connection } = options;
  return startWithConnection(connection, (runtime) =>
    Worker.start({ ...runtime, clock: processClock }, addDefaultLabels(options as WorkerSettings)),
  );
}
