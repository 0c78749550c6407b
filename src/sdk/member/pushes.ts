// Validates pushes: any authorized client may publish on a push subject, and an exception would end the connection's
// read loop. The zod schema is not used, because a member does not load zod.
import type { Push } from "../../protocol/results.ts";
import { parseMessage } from "../../platform/transport.ts";
import type { Message } from "../../platform/transport.ts";

type Unchecked = Partial<Record<string, unknown>> | null | undefined;

function hasToken(grant: unknown): boolean {
  return Number.isSafeInteger((grant as Unchecked)?.token);
}

function isValidGrant(grant: unknown): boolean {
  const batch = (grant as Unchecked)?.batch;
  return hasToken(grant) && (batch === undefined || (Array.isArray(batch) && batch.every(hasToken)));
}

function isValidPush({ op, cursor, lease, token, reason, deadlineMs = 0 }: NonNullable<Unchecked>): boolean {
  switch (op) {
    case "lease":
      return typeof cursor === "string" && isValidGrant(lease);
    case "interrupt":
      return Number.isSafeInteger(token);
    case "drain":
      return typeof reason === "string" && reason !== "" && Number.isSafeInteger(deadlineMs);
    default:
      return op === "check";
  }
}

/** Returns the valid pushes for `incarnation`. Pushes are only hints, so dropping the others is safe. */
export function parsePushes(message: Message, incarnation: string): Push[] {
  const pushes = [parseMessage(message)].flat() as Unchecked[];
  return pushes.filter((push) => push?.incarnation === incarnation && isValidPush(push)) as Push[];
}
