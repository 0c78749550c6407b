// Decides whether a bearer token is valid now: by its signature, its expiry, and the ledger's access stream.
import type { Logger } from "pino";
import { LeaseholdError } from "../../protocol/errors.ts";
import { waitWithTimeout, systemClock } from "../../platform/clock.ts";
import type { AccessStream } from "../../storage/tokens/access-stream.ts";
import { FULL_ACCESS } from "../tokens/signer.ts";
import type { Access, TokenSigner } from "../tokens/signer.ts";
import { isExpired } from "../../storage/tokens/token-table.ts";
import { UnauthorizedError } from "./failures.ts";

/** Below Prometheus's default scrape timeout of 10 s. */
const SYNC_TIMEOUT_MS = 5_000;
const UNKNOWN_TOKEN = "this controller does not know the token";
/** It omits the cause, whose message may name the ledger's location. */
const LEDGER_UNAVAILABLE = new LeaseholdError(
  "unavailable",
  "the controller cannot read its ledger to check the token; try again shortly",
);

export class Authenticator {
  readonly #signer: TokenSigner;
  readonly #stream: AccessStream;
  readonly #log: Logger;
  readonly #onReadError: (error: unknown) => void;
  /** Ids of the tokens whose first use is being appended. */
  readonly #recordingIds = new Set<string>();
  #hasSyncFailed = false;

  constructor(signer: TokenSigner, stream: AccessStream, log: Logger, onReadError: (error: unknown) => void) {
    this.#signer = signer;
    this.#stream = stream;
    this.#log = log;
    this.#onReadError = onReadError;
  }

  /** Makes the checks that need no ledger read. `checkAccess` must follow. */
  async verifyHeader(authorization: string | undefined): Promise<Access> {
    const [, token] = /^Bearer +(\S+)$/i.exec(authorization ?? "") ?? [];
    if (token === undefined) throw new UnauthorizedError("send a token, as `Authorization: Bearer <token>`");
    const access = await this.#signer.verifyToken(token);
    if (access === undefined) throw new UnauthorizedError(UNKNOWN_TOKEN);
    this.#checkExpiryAndRevocation(access);
    return access;
  }

  /** Throws `UnauthorizedError` if `access` is no longer valid, and `unavailable` if the ledger cannot tell. */
  async checkAccess(access: Access): Promise<void> {
    if (access === FULL_ACCESS) return;
    const isRecorded = (): boolean => this.#stream.table.getRecord(access.tokenId) !== undefined;
    // Another process may have issued the token since the last sync.
    if (this.#stream.isStale || !isRecorded()) {
      const isSynced = await this.#trySync();
      // Metrics are needed most during an outage, so their token is then checked against the last known state.
      if (!isSynced && !(access.scope === "metrics" && isRecorded())) throw LEDGER_UNAVAILABLE;
    }
    this.#checkExpiryAndRevocation(access);
    if (isRecorded()) return;
    if (access.requiresRecord) throw new UnauthorizedError(UNKNOWN_TOKEN);
    await this.#recordFirstUse(access);
  }

  #checkExpiryAndRevocation(access: Access): void {
    if (isExpired(access, Date.now())) throw new UnauthorizedError("the token has expired");
    if (this.#stream.table.findRevocation(access) !== undefined) throw new UnauthorizedError("the token was revoked");
  }

  async #trySync(): Promise<boolean> {
    try {
      const synced = this.#stream.sync();
      if (!(await waitWithTimeout(systemClock, SYNC_TIMEOUT_MS, synced))) {
        throw new Error(`the ledger did not respond within ${SYNC_TIMEOUT_MS} ms`);
      }
      await synced;
      this.#hasSyncFailed = false;
    } catch (error) {
      if (!this.#hasSyncFailed) this.#log.error({ err: error }, "cannot read the token records in the ledger");
      this.#hasSyncFailed = true;
      this.#onReadError(error);
    }
    return !this.#hasSyncFailed;
  }

  /** The token is valid without this record, so a failed append does not fail the request. Its next use retries. */
  async #recordFirstUse({ tokenId, scope, tenantId, pool, expiresAt }: Access): Promise<void> {
    if (this.#recordingIds.has(tokenId)) return;
    this.#recordingIds.add(tokenId);
    const data = { tokenId, scope, tenantId, pool, expiresAt };
    const appended = this.#stream
      .appendEvent({ subject: "controller" }, (table) =>
        table.getRecord(tokenId) === undefined ? { type: "TokenFirstUsed", data } : undefined,
      )
      .catch((error: unknown) => this.#log.debug({ err: error, tokenId }, "cannot record the first use of a token"))
      .finally(() => this.#recordingIds.delete(tokenId));
    await waitWithTimeout(systemClock, SYNC_TIMEOUT_MS, appended);
  }
}
