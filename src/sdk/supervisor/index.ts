// The `leasehold/supervisor` entry point.
import { Supervisor } from "./supervisor.ts";
import type { SupervisorOptions } from "./supervisor.ts";

export { LeaseholdError } from "../../protocol/errors.ts";
export type { Adapter, AdapterFactory } from "./adapter.ts";
export type { FleetStatus } from "./fleet.ts";
export { poolKey } from "./pool-key.ts";
export type { AdapterSpec } from "./pool-key.ts";
export type { ProcessOptions } from "./settings.ts";
export type { Supervisor, SupervisorOptions };

/** Connects, and starts no process until `rent` or `run`. It installs no signal handler, and never exits the process. */
export function startSupervisor(options: SupervisorOptions = {}): Promise<Supervisor> {
  return Supervisor.start(options);
}
