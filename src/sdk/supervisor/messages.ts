// The IPC messages between a supervisor and its child. Credentials are passed only over this channel, because other
// processes can read a process's arguments and environment.
import type { UncaughtError } from "../member/guard.ts";
import type { ErrorCode } from "../../protocol/errors.ts";
import type { Fields } from "../../protocol/operations.ts";
import type { ConnectionOptions } from "../../platform/nats/nats.ts";
import type { Settings } from "./settings.ts";

export type Role = "member" | "worker";

/** What a process runs: a Node.js module, or a shell command that starts a program in any language. */
export type Code = { readonly moduleUrl: string } | { readonly command: string };

/** The configuration that all processes of one spec share. */
export interface LaunchConfig {
  readonly connection: ConnectionOptions;
  readonly pool: string;
  readonly code: Code;
  readonly valuesJson: string;
  readonly poolKey: string | undefined;
  readonly configDigest: string | undefined;
  /** Without one, a process is a member if the module has `work`, and otherwise a worker. */
  readonly role: Role | undefined;
  readonly pollMs: number;
  readonly settings: Settings;
}

export interface StartCommand extends LaunchConfig {
  readonly type: "start";
  readonly processId: string;
  readonly supervisorPid: number;
}

export type ChildCommand =
  StartCommand | { readonly type: "drain"; readonly reason: string; readonly deadlineMs?: number | undefined };

/** Known only once the module is loaded. */
export interface Capabilities {
  readonly role: Role;
  readonly hasRun: boolean;
  /** How many executions or containers one process takes. */
  readonly concurrency: number;
  /** The names of the pipelines that a member declares. Empty if it takes any, and undefined if they are unknown. */
  readonly pipelines?: readonly string[] | undefined;
}

/** Which leases are charged for the end of a process. Without `tokens`, the cause is unknown. */
export type Crash = NonNullable<Fields<"leave">["crash"]>;

export type ChildReport =
  | { readonly type: "loaded"; readonly capabilities: Capabilities }
  | { readonly type: "ready" }
  | { readonly type: "first_lease" }
  /** Sent every `pollMs`, so its absence indicates a blocked event loop. `idleMs` is 0 during a lease. */
  | { readonly type: "alive"; readonly idleMs: number; readonly hasServed: boolean }
  | { readonly type: "draining"; readonly reason: string }
  | { readonly type: "warning"; readonly message: string }
  | { readonly type: "uncaught"; readonly uncaught: UncaughtError }
  /** The module has called `process.exit()`. */
  | { readonly type: "exiting"; readonly crash: Crash }
  /** The last report before a voluntary exit. The process then flushes its output. */
  | { readonly type: "drained"; readonly reason: string }
  | { readonly type: "failed"; readonly code: ErrorCode; readonly message: string };

/** Namespaces the reports, because the module and its libraries may write to the same channel. */
export interface Envelope {
  readonly leasehold?: ChildReport;
}
