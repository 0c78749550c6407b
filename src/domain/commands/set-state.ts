// An operator's direct write to an instance's state.
import { joinKey } from "../../../projections/tables.ts";
import { quoteValue, Rejection } from "../../protocol/errors.ts";
import { serializePayload } from "../../protocol/json.ts";
import type { Request } from "../../protocol/operations.ts";
import { HISTORY_MISSING } from "../history.ts";
import type { CommandContext } from "./command-context.ts";
import { checkNotErasing } from "./erasure-checks.ts";

export function setState(context: CommandContext, request: Request<"setState">): Rejection | undefined {
  const { instances, containers, appliedWriteIds, history } = context.state;
  const { tenantId, instance, name, value, writeId } = request;
  // A duplicate must not overwrite a value that a lease has written since.
  if (writeId !== undefined && appliedWriteIds.get(joinKey(tenantId, writeId)) !== undefined) return undefined;
  if (writeId !== undefined && history.mayLackId(tenantId, writeId)) return HISTORY_MISSING;
  const payload = checkNotErasing(context.state, tenantId) ?? serializePayload("value", value ?? undefined);
  if (payload instanceof Rejection) return payload;

  const owner = instances.get(tenantId, instance)?.owner;
  if (owner !== undefined || containers.get({ tenantId, containerId: instance })?.token !== undefined) {
    const fix =
      owner === undefined
        ? "remove the container first"
        : `wait for the outcome of execution ${quoteValue(owner.executionId)}, or cancel or interrupt it`;
    return new Rejection(
      "instance_leased",
      `instance: ${quoteValue(instance)} is leased, or kept between attempts, and its owner would overwrite this value; ${fix}`,
    );
  }
  context.reserve(1, payload);
  context.emit({ type: "StateSet", data: { tenantId, instance, name, isDeleted: value === null, writeId }, payload });
  return undefined;
}
