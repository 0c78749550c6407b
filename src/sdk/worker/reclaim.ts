// Transfers a running container to a ledger that has replaced the one which assigned it. Every step is idempotent.
import { collectPages } from "../rpc/pages.ts";
import { MAX_CONTENT_BYTES } from "../../protocol/limits.ts";
import type { StateChange } from "../member/changes.ts";
import { digestState } from "./container-run.ts";
import type { ContainerRun } from "./container-run.ts";
import type { Session } from "../member/session.ts";

/** Few enough that their events fit one append, even with the longest ids. */
const NAMES_PER_REQUEST = 32;

function* chunkChanges(changes: readonly StateChange[], maxPayloadBytes: number): Generator<StateChange[]> {
  let chunk: StateChange[] = [];
  let bytes = 0;
  for (const change of changes) {
    const size = Buffer.byteLength(JSON.stringify(change));
    if (
      chunk.length === NAMES_PER_REQUEST ||
      (chunk.length > 0 && bytes + size > Math.min(MAX_CONTENT_BYTES, maxPayloadBytes) / 2)
    ) {
      yield chunk;
      [chunk, bytes] = [[], 0];
    }
    chunk.push(change);
    bytes += size;
  }
  if (chunk.length > 0) yield chunk;
}

/**
 * Returns its token in this ledger, or null where this run has ended. A run ends too if its state may be ahead of
 * submissions that a backup lacks: the worker is then granted the new token, and starts from the backup's state.
 */
export async function reclaimContainer(session: Session, run: ContainerRun): Promise<number | null> {
  const { rpcClient, incarnation } = session;
  const { leaseHandle, tenantId, containerId, metadata } = run;
  if (run.isDynamic) {
    leaseHandle.markLost();
    return null;
  }
  const ref = { incarnation, tenantId, containerId, sequence: session.registrar.requestCount };
  const { token, mustRestart, isLeaseUnknown } = await rpcClient.call("reclaim", {
    ...ref,
    metadata,
    previousToken: leaseHandle.token,
    ledgerId: run.ledgerId,
    ...leaseHandle.submits,
  });
  // Abort immediately: another owner is running the container, or its next write would skip the lost submissions.
  if (token === null || mustRestart) leaseHandle.markLost();
  if (mustRestart) return null;

  const { stateMirror } = leaseHandle;
  if (stateMirror !== undefined) {
    // A backup may hold names that have been deleted since.
    const stored =
      token === null
        ? []
        : await collectPages((paging) => rpcClient.call("listState", { incarnation, token, ...paging }));
    // Earlier owners' writes are missing, and so may be the submissions that they committed with them.
    const storedDigest = digestState(stored.map(({ name, value }) => [name, value]));
    if (isLeaseUnknown && run.overwritingToken !== token && storedDigest !== run.initialStateDigest) {
      leaseHandle.markLost();
      return null;
    }
    run.overwritingToken = token ?? undefined;
    const deleted = stored.filter(({ name }) => !stateMirror.has(name)).map(({ name }): StateChange => [name, null]);
    for (const chunk of chunkChanges([...stateMirror, ...deleted], session.runtime.transport.maxPayloadBytes)) {
      await rpcClient.call("restoreState", { ...ref, state: Object.fromEntries(chunk) });
    }
  }
  return token;
}
