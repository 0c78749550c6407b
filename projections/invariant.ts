/** An event or a command is inconsistent with the pool state. It halts the pool. */
export class InvariantError extends Error {
  override readonly name = "InvariantError";
}

/** A stored row is not one that a fold produced. The store is only a cache, so it is deleted and rebuilt. */
export class CorruptRowError extends Error {
  override readonly name = "CorruptRowError";
}

/** An allowlist, because the message is logged and must not contain a tenant's payloads. */
const REPORTED_FIELDS =
  "tenantId executionId containerId scheduleId instance poolKey memberId incarnation token status position".split(" ");

/** Returns `value`, which an invariant guarantees. `subject` identifies it, and is serialized only on failure. */
export function assertDefined<Value>(value: Value | null | undefined, name: string, subject: unknown): Value {
  if (value !== undefined && value !== null) return value;
  throw new InvariantError(`the pool state has no ${name} for ${JSON.stringify(subject, REPORTED_FIELDS)}`);
}
