// The event catalog of the ledger's access stream, and a reader that verifies the stream.
import { z } from "zod";
import { readRecords } from "../ledger/leaderless-stream.ts";
import type { RecordMetadata } from "../ledger/leaderless-stream.ts";
import { ACCESS_STREAM } from "../ledger/ledger.ts";
import type { Head, Ledger } from "../ledger/ledger.ts";
import { accessScope } from "../../protocol/tokens.ts";

const tokenClaims = z.object({
  tokenId: z.string(),
  scope: accessScope,
  tenantId: z.string().optional(),
  pool: z.string().optional(),
  /** In epoch milliseconds. */
  expiresAt: z.number().optional(),
});

export const accessEvent = z.discriminatedUnion("type", [
  z.object({ type: z.literal("TokenIssued"), data: tokenClaims }),
  /** The first use of a token that was signed without a record. From here on it can be listed and revoked by id. */
  z.object({ type: z.literal("TokenFirstUsed"), data: tokenClaims }),
  z.object({ type: z.literal("TokenRevoked"), data: z.object({ tokenId: z.string() }) }),
  /** Revokes the tenant's tokens that were issued before this event, and all that were signed without a record. */
  z.object({ type: z.literal("TenantTokensRevoked"), data: z.object({ tenantId: z.string() }) }),
]);

export type TokenClaims = z.infer<typeof tokenClaims>;
export type AccessEvent = z.infer<typeof accessEvent>;

export const ACCESS_DEFINITION = { name: ACCESS_STREAM, schema: accessEvent };

export function readAccessEvents(ledger: Ledger, after: Head): AsyncGenerator<[AccessEvent, RecordMetadata]> {
  return readRecords(ledger, ACCESS_DEFINITION, after);
}
