// Bearer tokens are signed with the operators' token, so changing that one invalidates all. There are two formats:
//   lh2.<tokenId>.<claims>.<signature>  is valid only if the access stream records its issue.
//   lh1.<claims>.<signature>            needs no record. Sign-in links have it, and so do tenant tokens of release 0.1.
import { createHmac, hash, randomBytes, scrypt, timingSafeEqual } from "node:crypto";
import { promisify } from "node:util";
import type { TokenClaims } from "../../storage/tokens/events.ts";

const TOKEN = /^(?:lh1|lh2\.([\da-f]+))\.([\w-]+)\.([\w-]+)$/;
const KEY_BYTES = 32;
const TOKEN_ID_BYTES = 8;
const SIGN_IN_MS = 12 * 3_600_000;

/** The permissions of a token. */
export interface Access extends Readonly<TokenClaims> {
  readonly requiresRecord: boolean;
}

/** The access of the operators' own token, which alone can manage others, and which cannot be revoked. */
export const FULL_ACCESS: Access = Object.freeze({ tokenId: "", scope: "operator", requiresRecord: false });

export const createTokenId = (): string => randomBytes(TOKEN_ID_BYTES).toString("hex");

const computeDigest = (text: string): Buffer => hash("sha256", text, "buffer");
const encodeClaims = (claims: object): string => Buffer.from(JSON.stringify(claims)).toString("base64url");

export class TokenSigner {
  readonly #secret: string;
  readonly #digest: Buffer;
  #key: Promise<Buffer> | undefined;

  constructor(secret: string) {
    this.#secret = secret;
    this.#digest = computeDigest(secret);
  }

  async createToken({ tokenId, ...claims }: TokenClaims): Promise<string> {
    const message = `${tokenId}.${encodeClaims(claims)}`;
    return `lh2.${message}.${await this.#signMessage(message)}`;
  }

  /** The token is in the fragment, which a browser sends to no server. It expires soon, as scrollback may keep it. */
  async createSignInLink(url: string): Promise<string> {
    const message = encodeClaims({ expiresAt: Date.now() + SIGN_IN_MS });
    return `${url.replace(/\/+$/, "")}/#token=lh1.${message}.${await this.#signMessage(message)}`;
  }

  /** Returns undefined unless the signature is valid. The caller checks expiry and revocation. */
  async verifyToken(token: string): Promise<Access | undefined> {
    if (timingSafeEqual(computeDigest(token), this.#digest)) return FULL_ACCESS;
    const [, tokenId, encoded, signature] = TOKEN.exec(token) ?? [];
    if (encoded === undefined) return undefined;
    // Only an lh2 message contains a dot, so a signature of one format is never valid in the other.
    const expected = await this.#signMessage(tokenId === undefined ? encoded : `${tokenId}.${encoded}`);
    if (!timingSafeEqual(computeDigest(signature!), computeDigest(expected))) return undefined;
    const claims = JSON.parse(Buffer.from(encoded, "base64url").toString()) as Omit<TokenClaims, "tokenId">;
    if (tokenId !== undefined) return { ...claims, tokenId, requiresRecord: true };
    return {
      ...claims,
      tokenId: computeDigest(token).toString("hex", 0, TOKEN_ID_BYTES),
      scope: claims.tenantId === undefined ? "operator" : "manage",
      requiresRecord: false,
    };
  }

  async #signMessage(message: string): Promise<string> {
    // A token's holder can test guesses of the secret offline, so the key derivation has to be slow.
    this.#key ??= promisify(scrypt)(this.#secret, "leasehold http tokens", KEY_BYTES) as Promise<Buffer>;
    return createHmac("sha256", await this.#key)
      .update(message)
      .digest("base64url");
  }
}
