// Issues, lists and revokes tokens directly in the ledger, for the HTTP routes and for the command line.
import { setTimeout } from "node:timers/promises";
import type { Actor } from "../../events/envelope.ts";
import { parseWithSchema } from "../../protocol/requests.ts";
import { LeaseholdError, quoteValue, toError } from "../../protocol/errors.ts";
import { DEFAULT_PAGE_ENTRIES } from "../../protocol/limits.ts";
import { tokenQuery, tokenRequest, tokenRevocation } from "../../protocol/tokens.ts";
import type { IssuedToken, RevocationResult, TokenManager, TokenPage } from "../../protocol/tokens.ts";
import { INVALID_PAGE_CURSOR } from "../../domain/queries/page.ts";
import { MAX_STALENESS_MS } from "../../storage/tokens/access-stream.ts";
import type { AccessStream } from "../../storage/tokens/access-stream.ts";
import { createTokenId } from "./signer.ts";
import type { TokenSigner } from "./signer.ts";

/** Allows for timer resolution, and for clock rates that differ between machines. */
const REVOCATION_MARGIN_MS = 10;

/** Each method validates its argument. */
export class LedgerTokenManager implements TokenManager {
  readonly #stream: AccessStream;
  readonly #getSigner: () => TokenSigner;
  readonly #actor: Actor;

  /** Only `issue` calls `getSigner`, so listing and revoking do not need the operators' token. */
  constructor(stream: AccessStream, getSigner: () => TokenSigner, actor: Actor) {
    this.#stream = stream;
    this.#getSigner = getSigner;
    this.#actor = actor;
  }

  async issue(request: unknown): Promise<IssuedToken> {
    const { scope, tenantId, pool, expiresInMs } = parseWithSchema(tokenRequest, request);
    const expiresAt = expiresInMs === null ? undefined : Date.now() + expiresInMs;
    const claims = { tokenId: createTokenId(), scope, tenantId, pool, expiresAt };
    const token = await this.#getSigner().createToken(claims);
    // A conflict can also mean that the append succeeded, and that another followed before it was confirmed.
    await this.#stream.appendEvent(this.#actor, (table) =>
      table.getRecord(claims.tokenId) === undefined ? { type: "TokenIssued", data: claims } : undefined,
    );
    const { table } = this.#stream;
    const record = table.getRecord(claims.tokenId);
    if (record === undefined) throw new LeaseholdError("unavailable", "the ledger was replaced; issue the token again");
    return { token, ...table.describeToken(record) };
  }

  async list(query: unknown = {}): Promise<TokenPage> {
    const { tenantId, after, limit = DEFAULT_PAGE_ENTRIES } = parseWithSchema(tokenQuery, query);
    if (!/^\d{1,15}$/.test(after ?? "0")) throw toError(INVALID_PAGE_CURSOR);
    const afterPosition = Number(after ?? 0);
    await this.#stream.sync();
    const { table } = this.#stream;
    const records = table
      .listRecords(tenantId, Date.now())
      .filter(({ position }) => position > afterPosition)
      .take(limit + 1)
      .toArray();
    return {
      entries: records.slice(0, limit).map((record) => table.describeToken(record)),
      next: records.length > limit ? String(records[limit - 1]!.position) : null,
    };
  }

  async revoke(revocation: unknown): Promise<RevocationResult> {
    const { tokenId, tenantId } = parseWithSchema(tokenRevocation, revocation);
    let revokedCount = 0;
    await this.#stream.appendEvent(this.#actor, (table) => {
      if (tenantId !== undefined) {
        const records = table.listRecords(tenantId, Date.now()).toArray();
        revokedCount = records.filter(({ claims }) => table.findRevocation(claims) === undefined).length;
        return { type: "TenantTokensRevoked", data: { tenantId } };
      }
      const claims = table.getRecord(tokenId!)?.claims;
      if (claims === undefined) {
        throw new LeaseholdError("not_found", `tokenId: no unexpired token has the id ${quoteValue(tokenId!)}`);
      }
      revokedCount = table.findRevocation(claims) === undefined ? 1 : 0;
      return revokedCount === 0 ? undefined : { type: "TokenRevoked", data: { tokenId: claims.tokenId } };
    });
    await setTimeout(MAX_STALENESS_MS + REVOCATION_MARGIN_MS);
    return { revokedCount };
  }
}
