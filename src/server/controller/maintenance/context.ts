// What a maintenance job may use. It runs outside the loop, so `replica.state` can be ahead of the ledger, and changes
// at every `await`.
import type { CommandContext } from "../../../domain/commands/command-context.ts";
import type { Runtime } from "../../../platform/runtime.ts";
import type { MaintenanceProgress } from "../../../protocol/results.ts";
import type { Replica } from "../../../storage/checkpoints/replica.ts";
import type { Ledger, StoreTask } from "../../../storage/ledger/ledger.ts";
import type { FaultRegistry } from "../resources/faults.ts";

export type MaintenancePhase = MaintenanceProgress["phase"];

/** The leader's loop, as a job uses it. Every call rejects once the term has ended. */
export interface LoopAccess {
  /**
   * Runs `decide` in the loop's next commit, where a few small events fit. Resolves with its result once the ledger has
   * confirmed that commit, and thereby that this controller leads, even if `decide` emitted nothing.
   */
  execute<Result>(decide: (context: CommandContext) => Result): Promise<Result>;
  /** Resolves once the checkpoint file includes the event at `position`. */
  waitForCheckpoint(position: number): Promise<void>;
}

export interface MaintenanceOptions {
  /** For this controller's projection files. */
  readonly purger: { purgeExpiredContent(pool: string): Promise<void> };
  /** With it, long replays run on a thread. */
  readonly ledgerLocation?: string | undefined;
  /** The minimum number of events between periodic snapshots. */
  readonly snapshotIntervalEvents?: number | undefined;
}

export interface MaintenanceContext extends LoopAccess, MaintenanceOptions {
  readonly runtime: Runtime;
  readonly ledger: Ledger;
  readonly pool: string;
  readonly replica: Replica;
  readonly faults: FaultRegistry;
  /** Returns the pool time. */
  readonly now: () => number;
  /** Aborts when the term ends. */
  readonly signal: AbortSignal;
  /** Reports the start of a phase. Returns the argument for its store calls. Throws if the term has ended. */
  beginPhase(phase: MaintenancePhase): StoreTask;
}
