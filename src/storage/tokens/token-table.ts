// The fold of the access stream: the unexpired tokens, and their revocations.
import { EMPTY_HEAD } from "../ledger/ledger.ts";
import type { RecordMetadata } from "../ledger/leaderless-stream.ts";
import type { Head } from "../ledger/ledger.ts";
import type { TokenInfo } from "../../protocol/tokens.ts";
import { formatIsoTimeOrNull } from "../../domain/queries/page.ts";
import type { AccessEvent, TokenClaims } from "./events.ts";

/** Expired records are kept this long, so that a wall clock that steps back does not undo a revocation. */
const EXPIRED_RETENTION_MS = 24 * 3_600_000;
const MIN_SWEEP_SIZE = 1_024;

interface Change {
  readonly position: number;
  readonly at: string;
  readonly actorName: string;
}

export interface TokenRecord {
  readonly claims: TokenClaims;
  readonly position: number;
  /** Undefined for a token that was recorded at its first use. */
  readonly issue: Change | undefined;
  revocation?: Change;
}

export function isExpired({ expiresAt = Infinity }: { readonly expiresAt?: number | undefined }, now: number): boolean {
  return now >= expiresAt;
}

export class TokenTable {
  head: Head = EMPTY_HEAD;
  /** In ledger order. */
  readonly #records = new Map<string, TokenRecord>();
  readonly #tenantRevocations = new Map<string | undefined, Change[]>();
  #sweepSize = MIN_SWEEP_SIZE;

  applyEvent({ type, data }: AccessEvent, { position, hash, at, actor }: RecordMetadata): void {
    const change = { position, at, actorName: actor.name ?? actor.subject };
    if (type === "TenantTokensRevoked") {
      this.#tenantRevocations.getOrInsert(data.tenantId, []).push(change);
    } else if (type === "TokenRevoked") {
      const record = this.#records.get(data.tokenId);
      if (record !== undefined) record.revocation ??= change;
    } else {
      this.#records.set(data.tokenId, { claims: data, position, issue: type === "TokenIssued" ? change : undefined });
      if (this.#records.size >= this.#sweepSize) this.#deleteExpired(Date.parse(at) - EXPIRED_RETENTION_MS);
    }
    this.head = { position, hash };
  }

  getRecord(tokenId: string): TokenRecord | undefined {
    return this.#records.get(tokenId);
  }

  /** Without a record the token's issue time is unknown, so every revocation of its tenant applies to it. */
  findRevocation({ tokenId, tenantId }: TokenClaims): Change | undefined {
    const record = this.#records.get(tokenId);
    const issuePosition = record?.issue?.position ?? 0;
    return (
      record?.revocation ?? this.#tenantRevocations.get(tenantId)?.find(({ position }) => position > issuePosition)
    );
  }

  /** The unexpired records of `tenantId`, or of all tokens if it is undefined. */
  listRecords(tenantId: string | undefined, now: number): IteratorObject<TokenRecord> {
    return this.#records
      .values()
      .filter(({ claims }) => !isExpired(claims, now) && (tenantId ?? claims.tenantId) === claims.tenantId);
  }

  describeToken({ claims, issue }: TokenRecord): TokenInfo {
    const revocation = this.findRevocation(claims);
    return {
      tokenId: claims.tokenId,
      scope: claims.scope,
      tenantId: claims.tenantId ?? null,
      pool: claims.pool ?? null,
      issuedAtUtc: issue?.at ?? null,
      issuedBy: issue?.actorName ?? null,
      expiresAtUtc: formatIsoTimeOrNull(claims.expiresAt),
      revokedAtUtc: revocation?.at ?? null,
      revokedBy: revocation?.actorName ?? null,
    };
  }

  #deleteExpired(time: number): void {
    for (const [tokenId, { claims }] of this.#records) if (isExpired(claims, time)) this.#records.delete(tokenId);
    this.#sweepSize = Math.max(MIN_SWEEP_SIZE, 2 * this.#records.size);
  }
}
