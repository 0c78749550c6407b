// The part of a process's request that is handled on arrival, before it is queued.
import { parseCursor } from "../../../protocol/cursor.ts";
import { listOperations, operations } from "../../../protocol/operations.ts";
import type { Request } from "../../../protocol/operations.ts";
import { hasHistory } from "../../../storage/ledger/lookups.ts";
import type { FailureDetector } from "../commit/failure-detector.ts";
import type { Command, RequestBatch } from "../requests/request-batch.ts";
import type { ResponderOptions } from "./responder.ts";

const QUOTED_NAMES = listOperations(({ isHeartbeat, request }) => isHeartbeat || "cursor" in request.shape).map(
  (name) => `"${name}"`,
);

/** Does not parse the message, so it may return a false positive. */
export function needsInspection(requestBatch: RequestBatch): boolean {
  return requestBatch.caller.kind === "member" && QUOTED_NAMES.some((name) => requestBatch.includes(name));
}

/**
 * Records heartbeats now, so that queueing delay does not count against the process. Returns the ledger reads that set
 * `isLedgerReplaced`, which must finish before the commands are queued.
 */
export function inspectCommands(
  commands: readonly Command[],
  failureDetector: FailureDetector,
  { ledger, pool, replica: { state } }: ResponderOptions,
  now: number,
): Promise<void>[] {
  const checkCursor = async (command: Command, serializedCursor: string): Promise<void> => {
    const cursor = parseCursor(serializedCursor);
    // A trimmed position cannot be compared. The start is read second, because a trim may pass the cursor meanwhile.
    const isInHistory = async (): Promise<boolean> =>
      (await hasHistory(ledger, pool, cursor)) || cursor.position < (await ledger.readStart(pool)).position;
    command.isLedgerReplaced = cursor.ledgerId !== state.settings.ledgerId || !(await isInHistory());
  };
  const cursorChecks: Promise<void>[] = [];
  for (const command of commands) {
    const { request, requestBatch } = command;
    const { cursor, incarnation, timeoutMs, leases } = request as Request<"register">;
    const { isHeartbeat } = operations[request.op];
    if (isHeartbeat || cursor !== undefined) requestBatch.pin();
    if (cursor !== undefined) cursorChecks.push(checkCursor(command, cursor));
    const process = isHeartbeat && state.members.getProcess((requestBatch.caller as { id: string }).id);
    if (process?.incarnation === incarnation) failureDetector.recordHeartbeat(process, now, timeoutMs, leases);
  }
  return cursorChecks;
}
