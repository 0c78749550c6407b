// Access to finished executions. A partial store may lack their rows, and their content is only in the ledger.
import { isFinished, listPayloadPositions } from "../../projections/executions.ts";
import type { Execution } from "../../projections/executions.ts";
import { ERASED } from "../../projections/payloads.ts";
import type { PoolState } from "../../projections/pool-state.ts";
import { quoteValue, Rejection } from "../protocol/errors.ts";

/** It says nothing about the request, so a duplicate must be decided again. */
export class TransientRejection extends Rejection {
  constructor(message: string) {
    super("unavailable", message);
  }
}

class IndexingRejection extends TransientRejection {
  /** Tells a client that the request will succeed, although perhaps only after its usual timeout. */
  readonly isIndexing = true;
}

export const HISTORY_MISSING: TransientRejection = new IndexingRejection(
  "the controller started from a snapshot, and is still indexing the earlier history that this request needs; try again shortly",
);

export interface PayloadRef {
  readonly tenantId: string;
  readonly position: number;
}

/** The request has to run again once these payloads have been read from the ledger. It has changed nothing. */
export class ContentNeeded extends TransientRejection {
  /** One list for each execution, in the order of need. The request makes progress with the first alone. */
  readonly refs: readonly (readonly PayloadRef[])[];

  constructor(refs: ContentNeeded["refs"]) {
    super("the content has not been read from the ledger yet");
    this.refs = refs;
  }
}

export function findExecution(
  { executions, history }: PoolState,
  tenantId: string,
  executionId: string,
): Execution | TransientRejection | undefined {
  return (
    executions.get(tenantId, executionId) ?? (history.mayLackId(tenantId, executionId) ? HISTORY_MISSING : undefined)
  );
}

export function requireExecution(state: PoolState, tenantId: string, executionId: string): Execution | Rejection {
  return (
    findExecution(state, tenantId, executionId) ??
    new Rejection("not_found", `tenant ${quoteValue(tenantId)} has no execution ${quoteValue(executionId)}`)
  );
}

/** It follows from the removal records alone, so no result depends on a cache or on the progress of a removal. */
function isRemoved({ retention }: PoolState, { tenantId, finishPosition }: Execution, position: number): boolean {
  return finishPosition !== undefined && retention.isRemovalRecorded(Math.max(position, finishPosition), tenantId);
}

/** Whether an erasure or content retention has removed any of the execution's payloads. */
export function hasRemovedContent(state: PoolState, execution: Execution): boolean {
  const logPosition = execution.logPageCount && execution.finishPosition;
  return [...listPayloadPositions(execution), logPosition].some(
    (position) => position && isRemoved(state, execution, position),
  );
}

/** The text of each payload at `positions`: its JSON, `ERASED`, or undefined where the position is. */
export function getPayloadTexts(
  state: PoolState,
  execution: Execution,
  positions: readonly (number | undefined)[],
): (string | undefined)[] | ContentNeeded {
  const { tenantId, status } = execution;
  const refs: PayloadRef[] = [];
  const texts = positions.map((position) => {
    if (position === undefined) return undefined;
    if (!isFinished(status)) return state.payloads.getText(position);
    const text = isRemoved(state, execution, position) ? ERASED : state.payloads.findReleased(position);
    if (text === undefined) refs.push({ tenantId, position });
    return text;
  });
  return refs.length === 0 ? texts : new ContentNeeded([refs]);
}

export function getInputText(state: PoolState, execution: Execution): string | undefined | ContentNeeded {
  const texts = getPayloadTexts(state, execution, [execution.inputPosition]);
  return texts instanceof ContentNeeded ? texts : texts[0];
}
