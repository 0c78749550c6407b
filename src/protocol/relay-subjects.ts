// The stream names and subjects of relayed events.
import { encodeToken } from "./subjects.ts";

const ROOT = "leasehold.events";

/** The tenant token of an event without a tenant. `encodeToken` escapes this character, so it cannot collide. */
const NO_TENANT = "~";

/** One stream for each pool, because JetStream checks the order of appends per stream. */
export function formatEventStreamName(pool: string): string {
  return `LEASEHOLD_EVENTS_${pool}`;
}

export function formatEventSubjectFilter(pool: string): string {
  return `${ROOT}.${pool}.>`;
}

export function formatEventSubject(pool: string, type: string, tenantId: string | undefined): string {
  return `${ROOT}.${pool}.${type}.${tenantId === undefined ? NO_TENANT : encodeToken(tenantId)}`;
}
