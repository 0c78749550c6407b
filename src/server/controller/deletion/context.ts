import type { Runtime } from "../../../platform/runtime.ts";
import type { CheckpointDirectory } from "../../../storage/checkpoints/directory.ts";
import type { DeletionLog } from "../../../storage/deletions/deletion-log.ts";
import type { Ledger } from "../../../storage/ledger/ledger.ts";
import type { MaintenanceScheduler } from "../maintenance/scheduler.ts";
import type { Resources } from "../requests/resources.ts";

/** The copies of pools' events that are outside the ledger and the projections: the relay's streams. */
export interface ExternalCopies {
  /** Called before any pool is led, so that no resumed removal misses the copies. */
  addHooks(scheduler: MaintenanceScheduler): void;
  /** `isStillRequired` is checked last, because the name of a pool whose deletion is complete can be in use again. */
  deletePool(pool: string, isStillRequired: () => Promise<boolean>): Promise<void>;
}

/** The part of a controller's dependencies that a deletion uses. */
export interface DeletionContext {
  readonly controllerId: string;
  readonly runtime: Runtime;
  readonly ledger: Ledger;
  readonly checkpoints: CheckpointDirectory;
  readonly resources: Resources;
  readonly deletions: DeletionLog;
  readonly externalCopies: ExternalCopies | undefined;
  readonly sendProbe: (subject: string, probe: { successor?: string }, onNoResponders?: () => void) => void;
}
