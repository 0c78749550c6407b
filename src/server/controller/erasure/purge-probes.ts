// How a pool's leader waits for every live controller's projections. It broadcasts a probe until each controller that
// responds is done. One that misses the probes purges by itself, as soon as it has folded the `TenantErased`.
import { z } from "zod";
import { sleep } from "../../../platform/clock.ts";
import { parseMessage } from "../../../platform/transport.ts";
import type { Message, Transport } from "../../../platform/transport.ts";
import { LeaseholdError } from "../../../protocol/errors.ts";
import { getControllerInbox, getPurgeSubject } from "../../../protocol/subjects.ts";
import type { CheckpointDirectory } from "../../../storage/checkpoints/directory.ts";
import { deleteUnpurgedStore, listSiblingPaths } from "../../../storage/checkpoints/stale-files.ts";
import type { ErasedRange } from "../../../storage/checkpoints/stale-files.ts";
import { isNamedFile } from "../../../storage/checkpoints/store.ts";
import type { MaintenanceContext } from "../maintenance/context.ts";
import type { RemovalHook } from "../maintenance/scheduler.ts";
import type { PurgeStatus } from "./projection-purger.ts";

const PROBE_INTERVAL_MS = 100;
/** The number of controllers is unknown, so each gets this many probes to respond to. */
const MIN_PROBE_COUNT = 10;
/** A controller that misses this many consecutive probes is taken to be down. */
const MAX_MISSED_PROBES = 50;

const probe = z.object({ position: z.int(), lastPosition: z.int() });
const probeResponse = z.object({ controllerId: z.string(), status: z.enum(["purging", "purged", "failed"]) });
type ProbeResponse = z.infer<typeof probeResponse>;

export function answerPurgeProbe(
  transport: Transport,
  controllerId: string,
  message: Message,
  pollPurge: (range: ErasedRange) => PurgeStatus,
): void {
  const range = probe.safeParse(parseMessage(message)).data;
  if (range === undefined || message.reply === "") return;
  transport.publish(message.reply, JSON.stringify({ controllerId, status: pollPurge(range) } satisfies ProbeResponse));
}

async function waitForControllers(context: MaintenanceContext, leaderId: string, position: number): Promise<void> {
  const { pool, replica, signal } = context;
  const { clock, random, transport } = context.runtime;
  const inbox = getControllerInbox(random.id());
  const responses = new Map<string, ProbeResponse & { readonly probeCount: number }>();
  let probeCount = 0;
  const unsubscribe = transport.subscribe(inbox, (message) => {
    const response = probeResponse.safeParse(parseMessage(message)).data;
    if (response !== undefined) responses.set(response.controllerId, { ...response, probeCount });
  });
  try {
    // Probes are counted by the leader's own responses, so neither its stall nor a broker outage causes a timeout.
    for (let isDone = false; !isDone;) {
      if (responses.get(leaderId)?.probeCount === probeCount) probeCount += 1;
      const range: ErasedRange = { position, lastPosition: replica.state.tenantErasures.lastErasedPosition };
      transport.publish(getPurgeSubject(pool), JSON.stringify(range), inbox);
      await sleep(clock, PROBE_INTERVAL_MS, signal);
      signal.throwIfAborted();
      const live = [...responses.values()].filter((each) => probeCount - each.probeCount < MAX_MISSED_PROBES);
      const failed = live.find(({ status }) => status === "failed");
      if (failed !== undefined) {
        const message = `controller ${failed.controllerId} cannot purge its projections; check its disk and its log`;
        throw new LeaseholdError("unavailable", message);
      }
      isDone = probeCount >= MIN_PROBE_COUNT && live.every(({ status }) => status === "purged");
    }
  } finally {
    unsubscribe();
  }
}

export function createPurgeHook(controllerId: string, checkpoints: CheckpointDirectory): RemovalHook {
  return async (context, removals) => {
    const position = removals.findLast(({ type }) => type === "TenantErased")?.position;
    if (position === undefined) return;
    for (const { type, data } of removals)
      if (type === "TenantErased") await context.ledger.deleteCopies?.(context.pool, data.tenantId, context);
    await context.waitForCheckpoint(position);
    await waitForControllers(context, controllerId, position);
    // A controller that hangs keeps its directory locked. It rebuilds a deleted store if it continues.
    const path = checkpoints.getStorePath(context.pool);
    const range = { position, lastPosition: context.replica.state.tenantErasures.lastErasedPosition };
    if (isNamedFile(path)) for (const sibling of listSiblingPaths(path)) deleteUnpurgedStore(sibling, range);
  };
}
