// The requests and results of HTTP token management, shared by the server, the SDK and the command line.
import { z } from "zod";
import { durationMs, id, paging } from "./fields.ts";
import { POOL_NAME_RULE } from "./ids.ts";
import { POOL_NAME } from "./limits.ts";
import { page } from "./results.ts";

const DEFAULT_TOKEN_LIFETIME_MS = 90 * 24 * 3_600_000;

/** Each of the first three includes those before it. `metrics` has no tenant, and allows only `/metrics`. */
export const tokenScope = z.enum(["read", "submit", "manage", "metrics"]);
/** `operator` is the scope of the operators' token and of dashboard sign-ins. It cannot be requested. */
export const accessScope = z.enum([...tokenScope.options, "operator"]);

export const tokenRequest = z
  .strictObject({
    tenantId: id.optional(),
    scope: tokenScope.default("manage"),
    pool: z.string().regex(POOL_NAME, POOL_NAME_RULE).optional(),
    /** With `null`, the token does not expire. */
    expiresInMs: durationMs.nullable().default(DEFAULT_TOKEN_LIFETIME_MS),
  })
  .refine(({ scope, tenantId }) => scope === "metrics" || tenantId !== undefined, {
    path: ["tenantId"],
    error: "is required unless scope is metrics",
  })
  .refine(({ scope, tenantId, pool }) => scope !== "metrics" || (tenantId ?? pool) === undefined, {
    path: ["scope"],
    error: "metrics takes neither tenantId nor pool",
  });

export const tokenQuery = z.strictObject({ tenantId: id.optional(), ...paging });

export const tokenRevocation = z
  .strictObject({ tokenId: id.optional(), tenantId: id.optional() })
  .refine(({ tokenId, tenantId }) => (tokenId === undefined) !== (tenantId === undefined), {
    error: "specify exactly one of tokenId and tenantId",
  });

const tokenInfo = z.object({
  tokenId: z.string(),
  scope: accessScope,
  tenantId: z.string().nullable(),
  pool: z.string().nullable(),
  /** Both are null for a token that was recorded at its first use. */
  issuedAtUtc: z.iso.datetime().nullable(),
  issuedBy: z.string().nullable(),
  expiresAtUtc: z.iso.datetime().nullable(),
  revokedAtUtc: z.iso.datetime().nullable(),
  revokedBy: z.string().nullable(),
});
export const issuedToken = tokenInfo.extend({ token: z.string() });
export const tokenPage = page(tokenInfo);
/** The number of listed tokens that this call revoked. */
export const revocationResult = z.object({ revokedCount: z.int() });

export type TokenScope = z.infer<typeof tokenScope>;
export type TokenRequest = z.input<typeof tokenRequest>;
export type TokenQuery = z.input<typeof tokenQuery>;
export type TokenRevocation = z.input<typeof tokenRevocation>;
export type TokenInfo = z.infer<typeof tokenInfo>;
export type IssuedToken = z.infer<typeof issuedToken>;
export type TokenPage = z.infer<typeof tokenPage>;
export type RevocationResult = z.infer<typeof revocationResult>;

export interface TokenManager {
  /** The result is the only copy of the token: the ledger records its id and its claims. */
  issue(request: TokenRequest): Promise<IssuedToken>;
  /** One page of the unexpired tokens, revoked ones included, oldest first. */
  list(query?: TokenQuery): Promise<TokenPage>;
  /** Revokes one token or all of a tenant's. Resolves once no controller accepts them. */
  revoke(revocation: TokenRevocation): Promise<RevocationResult>;
}
