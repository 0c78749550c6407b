// The parts of a `StoredPayload`.
import { hash } from "node:crypto";
import type { StoredPayload } from "./ledger.ts";

/** False where the event has no payload, or it was removed. */
export function hasContent(stored: StoredPayload): boolean {
  return stored.endsWith("}");
}

/** Salted, so that a short payload that was removed cannot be guessed from its digest. Empty without a payload. */
export function getPayloadDigest(stored: StoredPayload): string {
  return hasContent(stored) ? hash("sha256", stored) : stored;
}

export function getPayloadJson(stored: StoredPayload): string | undefined {
  return hasContent(stored) ? stored.slice(stored.indexOf("{")) : undefined;
}

export function getPayloadSalt(stored: StoredPayload): string | undefined {
  return hasContent(stored) ? stored.slice(0, stored.indexOf("{")) : undefined;
}
