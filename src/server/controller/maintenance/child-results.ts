// Before a removal, copies the results that unfinished parents would lose into new events. Holding the removal back
// instead would let one tenant's parent keep every tenant's history.
import { CHILDREN_PER_RESULT_PAGE } from "../../../../projections/child-results.ts";
import { countOutcomes, getChildKey } from "../../../../projections/children.ts";
import type { ChildGroup } from "../../../../projections/children.ts";
import type { PoolState } from "../../../../projections/pool-state.ts";
import type { CommandContext } from "../../../domain/commands/command-context.ts";
import { ContentNeeded, HISTORY_MISSING } from "../../../domain/history.ts";
import { mayLackChildren } from "../../../domain/queries/children.ts";
import { serializeExecution } from "../../../domain/queries/executions.ts";
import { BoundedList } from "../../../domain/queries/page.ts";
import { LeaseholdError } from "../../../protocol/errors.ts";
import { MAX_FIRST_WAIT_DELAY_MS } from "../../../protocol/limits.ts";
import { queryWithContent } from "../../../storage/snapshots/payload-reads.ts";
import type { MaintenanceContext } from "./context.ts";

const MAX_CHUNK_BYTES = 128 * 1024;
/** Groups that are copied concurrently, so that they share commits. */
const CONCURRENT_GROUPS = 16;

interface Chunk {
  readonly results: BoundedList;
  /** For each of `results`: its child index, and the position of its row in `finishedIds`. */
  readonly children: (readonly [childIndex: number, rowPosition: number])[];
  readonly nextIndex: number;
}

interface Pass {
  readonly context: MaintenanceContext;
  /** The last position that the removal affects. */
  readonly throughPosition: number;
  /** The size of the copies, by tenant. */
  readonly retainedBytes: Map<string, number>;
}

/** The uncopied results from `firstIndex` to at most the end of its page. */
function readChunk(
  state: PoolState,
  group: ChildGroup,
  firstIndex: number,
  throughPosition: number,
): Chunk | ContentNeeded {
  const { row } = group;
  const copies = state.childResults.getPage(row, firstIndex);
  const [results, children] = [new BoundedList(MAX_CHUNK_BYTES), [] as Chunk["children"]];
  const refs: ContentNeeded["refs"][number][] = [];
  const endIndex = firstIndex - (firstIndex % CHILDREN_PER_RESULT_PAGE) + CHILDREN_PER_RESULT_PAGE;
  let index = firstIndex;
  for (; index < Math.min(endIndex, row.total); index += 1) {
    if (copies.has(index)) continue;
    const finished = state.children.finishedIds.getRow(getChildKey(row.id, index));
    if (finished === undefined) {
      if (mayLackChildren(state, group)) throw new LeaseholdError(HISTORY_MISSING.code, HISTORY_MISSING.message);
      continue;
    }
    const [rowPosition, executionId] = finished;
    const child = state.executions.get(row.tenantId, executionId);
    if (child === undefined || Math.min(rowPosition, child.finishPosition ?? Infinity) > throughPosition) continue;
    const json = serializeExecution(state, child);
    if (json instanceof ContentNeeded) refs.push(...json.refs);
    else if (refs.length > 0) continue;
    else if (results.tryAdd(json)) children.push([index, rowPosition]);
    else break;
  }
  return refs.length > 0 ? new ContentNeeded(refs) : { results, children, nextIndex: index };
}

function isCopyAllowed({ context, retainedBytes }: Pass, { row, parent }: ChildGroup): boolean {
  const { settings, tenantErasures } = context.replica.state;
  const { tenantId } = row;
  const isBelowLimit = retainedBytes.get(tenantId)! < settings.getTenantSettings(tenantId).maxQueuedBytes;
  return parent !== undefined && isBelowLimit && !tenantErasures.isActive(tenantId);
}

/** Returns false if the chunk has to be read again: it does not fit the commit, or one of its children was retried. */
function emitChunk(commit: CommandContext, pass: Pass, group: ChildGroup, { results, children }: Chunk): boolean {
  if (children.length === 0 || !isCopyAllowed(pass, group)) return true;
  const { id, tenantId } = group.row;
  const payload = `{"children":${results.toString()}}`;
  const bytes = Buffer.byteLength(payload);
  const isCurrent = ([index, position]: Chunk["children"][number]): boolean =>
    commit.state.children.finishedIds.getRow(getChildKey(id, index))?.[0] === position;
  if (!commit.hasSpaceFor(bytes) || !children.every(isCurrent)) return false;
  const data = {
    tenantId,
    executionId: group.parent!.executionId,
    childIndexes: children.map(([index]) => index),
    bytes,
  };
  commit.emit({ type: "ChildResultsRetained", data, payload });
  pass.retainedBytes.set(tenantId, pass.retainedBytes.get(tenantId)! + bytes);
  return true;
}

async function copyResults(pass: Pass, group: ChildGroup): Promise<void> {
  const { context, throughPosition } = pass;
  const { ledger, pool, replica } = context;
  const { state } = replica;
  const { total } = group.row;
  for (let index = 0; index < total && isCopyAllowed(pass, group);) {
    const chunk = await queryWithContent(ledger, pool, state, () => readChunk(state, group, index, throughPosition));
    // Even for an empty chunk, so that the loop runs between two pages.
    if (await context.execute((commit) => emitChunk(commit, pass, group, chunk))) index = chunk.nextIndex;
  }
}

function mayWait({ row }: ChildGroup, now: number): boolean {
  return row.waitCount > 0 || now - row.createdAt < MAX_FIRST_WAIT_DELAY_MS;
}

function releaseResults(context: MaintenanceContext, group: ChildGroup): Promise<void> {
  return context.execute((commit) => {
    if (group.parent === undefined || mayWait(group, commit.now)) return;
    const { tenantId, executionId } = group.parent;
    commit.emit({ type: "ChildResultsReleased", data: { tenantId, executionId } });
  });
}

/** Call before the history or the content up to `throughPosition` is removed. */
export async function retainChildResults(context: MaintenanceContext, throughPosition: number): Promise<void> {
  const pass: Pass = { context, throughPosition, retainedBytes: new Map() };
  const tasks: (() => Promise<void>)[] = [];
  for (const group of context.replica.state.children.listParentGroups()) {
    const { tenantId, firstOutcomePosition = Infinity, retainedCount = 0, retainedBytes = 0 } = group.row;
    pass.retainedBytes.set(tenantId, (pass.retainedBytes.get(tenantId) ?? 0) + retainedBytes);
    if (!mayWait(group, context.now())) {
      if (retainedBytes > 0) tasks.push(() => releaseResults(context, group));
    } else if (firstOutcomePosition <= throughPosition && retainedCount < countOutcomes(group)) {
      tasks.push(() => copyResults(pass, group));
    }
  }
  for (let index = 0; index < tasks.length; index += CONCURRENT_GROUPS) {
    // No task may outlive a failed pass, or it would race with the next one.
    const outcomes = await Promise.allSettled(
      tasks.slice(index, index + CONCURRENT_GROUPS).map((runTask) => runTask()),
    );
    for (const outcome of outcomes) if (outcome.status === "rejected") throw outcome.reason;
  }
}
