import type { Logger } from "pino";
import type { DeletionContext } from "../deletion/context.ts";
import type { ProjectionPurger } from "../erasure/projection-purger.ts";
import type { LeaderProbe } from "./leader-heartbeat.ts";
import type { PeerMonitor } from "./peer-monitor.ts";
import type { RecentClients } from "./recent-clients.ts";
import type { FaultRegistry } from "../resources/faults.ts";

/** Dependencies that all pools of one controller share. */
export interface HostContext extends DeletionContext {
  readonly ledgerLocation?: string | undefined;
  readonly snapshotIntervalEvents?: number | undefined;
  readonly log: Logger;
  readonly faults: FaultRegistry;
  readonly purger: ProjectionPurger;
  readonly peers: PeerMonitor;
  readonly recentClients: RecentClients;
  /** The pools that this controller leads. */
  readonly ledPools: Set<string>;
  /** Rate-limits handover requests, so that pools move one at a time and the `leads` counts stay current. */
  readonly tryAcquireHandover: () => boolean;
  /** Opening a store blocks for milliseconds, so pools start loading one per event loop iteration. */
  readonly waitForLoadSlot: () => Promise<void>;
  readonly sendProbe: (subject: string, probe: LeaderProbe, onNoResponders?: () => void) => void;
}
