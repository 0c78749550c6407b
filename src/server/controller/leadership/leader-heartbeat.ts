// Messages between controllers. They are advisory: only the conditional append decides who leads.
import { z } from "zod";
import { LedgerError } from "../../../storage/ledger/ledger.ts";
import { parseMessage } from "../../../platform/transport.ts";
import type { Message } from "../../../platform/transport.ts";

/** Four missed heartbeats. It applies only to a leader that keeps its connection to the broker. */
export const ELECTION_TIMEOUT_MS = 2_000;
/**
 * A deposed leader may send one last heartbeat. This many that this ledger does not confirm suggest a second ledger.
 */
export const MAX_UNCONFIRMED_HEARTBEATS = 3;

const leaderHeartbeat = z.object({
  controllerId: z.string(),
  epoch: z.string(),
  /** The head of the sender's ledger. Unlike the ledger id, it distinguishes a ledger from a diverged copy. */
  head: z.object({ position: z.int(), hash: z.string() }),
  electedAt: z.number(),
  /** In pool time. */
  sentAt: z.number(),
  /** The number of pools that the sender leads, which standbys use for load balancing. */
  leads: z.number(),
  /** Epochs of other leaders whose heartbeats the sender received before its last successful head check. */
  outlasted: z.array(z.string()).optional(),
  /** Set on a leader's last heartbeat: the controller that should start an election now, or null for any. */
  successor: z.string().nullable().optional(),
});
export type LeaderHeartbeat = z.infer<typeof leaderHeartbeat>;

/** From a standby to the leader: a liveness probe or, with `successor`, a handover request. */
const leaderProbe = z.object({ successor: z.string().optional() });
export type LeaderProbe = z.infer<typeof leaderProbe>;

export function parseLeaderHeartbeat(message: Message): LeaderHeartbeat | undefined {
  return leaderHeartbeat.safeParse(parseMessage(message)).data;
}

export function parseLeaderProbe(message: Message): LeaderProbe | undefined {
  return leaderProbe.safeParse(parseMessage(message)).data;
}

/** Two controllers lead one pool on different ledgers, so continuing would fork its history. */
export class SplitBrainError extends LedgerError {
  readonly heartbeat: LeaderHeartbeat;

  constructor(pool: string, heartbeat: LeaderHeartbeat) {
    super(
      "ledger_unsupported",
      `controller ${heartbeat.controllerId} serves pool "${pool}" from another ledger, and was elected first; ` +
        "give all controllers the same --ledger, and restart this one",
    );
    this.heartbeat = heartbeat;
  }
}
