// Erases tenants from an imported pool, with the controller's own decisions, before any controller can serve it.
import { foldEvent } from "../../projections/fold.ts";
import type { PoolState } from "../../projections/pool-state.ts";
import type { CommandContext } from "../domain/commands/command-context.ts";
import { applyErasureStep } from "../domain/commands/erasure.ts";
import { applyPendingTransitions } from "../domain/commands/pending-transitions.ts";
import type { Actor } from "../events/envelope.ts";
import { RULES_VERSION } from "../events/rules-version.ts";
import { systemRandom } from "../platform/random.ts";
import { MAX_COMMIT_BYTES } from "../protocol/limits.ts";
import { Replica } from "../storage/checkpoints/replica.ts";
import { TEMPORARY_STORE } from "../storage/checkpoints/store.ts";
import { CommitBuilder } from "../storage/ledger/commit-builder.ts";
import type { Head, Ledger } from "../storage/ledger/ledger.ts";

type Step = (context: CommandContext) => void;

/** The events of an erasure have no payload, and take no time. */
function createContext(state: PoolState, builder: CommitBuilder, actor: Actor): CommandContext {
  const [{ at }, correlationId] = [state.progress, systemRandom.id()];
  const hasSpaceFor = (): boolean => builder.bytes < MAX_COMMIT_BYTES / 2;
  return {
    state,
    now: at,
    wallMs: at,
    random: systemRandom,
    heartbeats: undefined,
    maxPageBytes: 0,
    memory: { admits: () => true, admitsRequeue: () => true },
    correlationId,
    get hasSpace() {
      return hasSpaceFor();
    },
    hasSpaceFor,
    reserve: () => undefined,
    emit: (event) => foldEvent(state, event, builder.add(event, correlationId, actor)),
  };
}

/** Each step emits a few small events. They are derived from the state, so a resumed import continues with the next. */
function* planSteps({ state }: Replica, tenantIds: readonly string[], exportPosition: number): Generator<Step> {
  const getErasure = (tenantId: string) => state.tenantErasures.table.get(tenantId);
  const isErased = (tenantId: string): boolean =>
    (getErasure(tenantId)?.erasedPosition ?? 0) > (state.tenantErasures.isActive(tenantId) ? 0 : exportPosition);
  // The following events are decided by this release's rules, which only an election records.
  const election = { controllerId: "import", epoch: systemRandom.id(), rulesVersion: RULES_VERSION };
  if (!tenantIds.every(isErased)) yield (context) => context.emit({ type: "ControllerElected", data: election });
  // All requests come first, so that no pending transition grants work that lacks its input.
  for (const tenantId of tenantIds)
    if (!isErased(tenantId) && !state.tenantErasures.isActive(tenantId))
      yield (context) => context.emit({ type: "TenantErasureRequested", data: { tenantId } });
  for (const tenantId of tenantIds) {
    // No holder is connected, so leases are revoked without a grace period.
    while (!isErased(tenantId))
      yield (context) => applyPendingTransitions(context) && applyErasureStep(context, getErasure(tenantId)!, 0);
  }
  // The payloads were never stored, but an earlier removal of the exported pool still needs a controller.
  const pending = state.retention.listPendingRemovals();
  if (pending.length === 0 || pending[0]!.position <= exportPosition) return;
  yield (context) => context.emit({ type: "RemovalCompleted", data: { throughPosition: pending.at(-1)!.position } });
}

/** `exportPosition` is that of the last imported event. Returns the new head. Idempotent. */
export async function eraseImportedTenants(
  ledger: Ledger,
  pool: string,
  tenantIds: readonly string[],
  exportPosition: number,
  actor: Actor,
): Promise<Head> {
  const { position } = await ledger.readHead(pool);
  const replica = await Replica.replayTo({ ledger, pool, path: TEMPORARY_STORE, until: position });
  try {
    const steps = planSteps(replica, tenantIds, exportPosition);
    for (let step = steps.next(); !step.done;) {
      const builder = new CommitBuilder(replica.head, replica.state.progress.at, systemRandom);
      const context = createContext(replica.state, builder, actor);
      for (; !step.done && context.hasSpace; step = steps.next()) step.value(context);
      const sealed = builder.seal();
      await ledger.append(pool, sealed);
      replica.advance(sealed);
      replica.saveIfDue();
    }
    return replica.head;
  } finally {
    replica.close();
  }
}
