// What the declaration of an operation consists of, and its defaults.
import { z } from "zod";
import { id } from "./fields.ts";
import type { CallerKind } from "./subjects.ts";

/**
 * Why a duplicate of a request is harmless:
 * - `natural`: the request identifies its target, so a duplicate has no effect.
 * - `keyField`: the sender generates an id in this field. Over HTTP it is also the `Idempotency-Key` header.
 * - `deduplicated`: a late duplicate could undo a later call, so the controller recognizes it by its digest.
 */
type Idempotency = "natural" | "deduplicated" | { readonly keyField: string };

interface Traits {
  /**
   * What the result is read from. In every case it is sent only after all events that it reflects are durable.
   * - `memory` (default): the state, possibly while its commit is being appended.
   * - `durable`: the state, after its commit has been appended.
   * - `checkpoint`: the checkpoint store, once that includes all earlier events.
   * - `ledger`: the ledger, outside the loop and after the commit has been appended.
   */
  readonly consistency: "memory" | "durable" | "checkpoint" | "ledger";
  /** The lowest token scope that allows it. Default: `read` for a query, `manage` for a command. */
  readonly scope: "read" | "submit" | "manage";
  /** `small` exempts it from HTTP's limit on concurrent calls. A `large` result is not built once its reply is full. */
  readonly resultSize?: "small" | "large";
  /** Whether it creates a pool that does not exist. */
  readonly createsPool?: true;
  /** Whether its arrival counts as a heartbeat of the process. */
  readonly isHeartbeat?: true;
}

export interface Operation extends Traits {
  /** A query emits no event. */
  readonly kind: "command" | "query";
  readonly callers: readonly CallerKind[];
  readonly idempotency: Idempotency;
  readonly request: z.ZodObject;
}

export function command<const Kind extends Idempotency, Shape extends z.ZodRawShape, Result extends z.ZodType>(
  callers: readonly CallerKind[],
  idempotency: Kind,
  fields: Shape,
  result: Result,
  traits: Partial<Traits> = {},
) {
  const defaults: Traits & Pick<Operation, "kind"> = { kind: "command", consistency: "memory", scope: "manage" };
  // `actor` is a name for the audit trail, and grants no access.
  const request = z.strictObject({ correlationId: id, op: z.string(), actor: id.optional(), ...fields });
  return { ...defaults, ...traits, callers, idempotency, request, result };
}

export function query<Shape extends z.ZodRawShape, Result extends z.ZodType>(
  callers: readonly CallerKind[],
  fields: Shape,
  result: Result,
  traits: Partial<Traits> = {},
) {
  return { ...command(callers, "natural", fields, result, { scope: "read", ...traits }), kind: "query" as const };
}
