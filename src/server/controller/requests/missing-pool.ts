// Requests to a pool that has no ledger yet. Only a request that would be accepted creates the pool, so invalid input
// writes nothing.
import { PoolState } from "../../../../projections/pool-state.ts";
import { EMPTY_HEAD } from "../../../storage/ledger/ledger.ts";
import { Rejection } from "../../../protocol/errors.ts";
import { operations } from "../../../protocol/operations.ts";
import type { Runtime } from "../../../platform/runtime.ts";
import { PendingCommit } from "../commit/pending-commit.ts";
import { LEDGER_REPLACED } from "../reads/event-feed.ts";
import type { Command, RequestBatch } from "./request-batch.ts";
import { handleCommand } from "./handlers.ts";
import { FailureDetector } from "../commit/failure-detector.ts";

/** Returns undefined if `command` would create the pool. */
function checkPoolCreation({ clock, random }: Runtime, pool: string, command: Command): Rejection | undefined {
  const { request } = command;
  if (request.op === "events" && request.after && request.after !== "now") return LEDGER_REPLACED;
  if (!operations[request.op].createsPool) {
    return new Rejection("pool_not_found", `there is no pool "${pool}"; configure it, or start a member in it`);
  }
  const state = new PoolState();
  const dryRun = new PendingCommit(state, EMPTY_HEAD, clock.wallMs(), clock.wallMs(), random);
  const result = handleCommand(dryRun, command, { failureDetector: new FailureDetector(state, dryRun.now) });
  return result instanceof Rejection ? result : undefined;
}

/** Returns true if one of the requests would create the pool. Otherwise rejects them all. */
export function rejectUnlessCreatingPool(
  runtime: Runtime,
  pool: string,
  requestBatches: readonly RequestBatch[],
): boolean {
  const rejections: [requestBatch: RequestBatch, index: number, rejection: Rejection][] = [];
  for (const requestBatch of requestBatches) {
    for (const command of requestBatch.commands) {
      const rejection = checkPoolCreation(runtime, pool, command);
      if (rejection === undefined) return true;
      rejections.push([requestBatch, command.index, rejection]);
    }
  }
  for (const [requestBatch, index, rejection] of rejections) requestBatch.setResult(index, rejection);
  return false;
}
