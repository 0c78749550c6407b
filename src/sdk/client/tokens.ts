// Token management through a controller's HTTP API. It uses HTTP and not NATS because its credential is the operators'
// HTTP token.
import { LeaseholdError } from "../../protocol/errors.ts";
import type { ErrorCode } from "../../protocol/errors.ts";
import type { IssuedToken, RevocationResult, TokenManager, TokenPage } from "../../protocol/tokens.ts";
import type { TokenQuery, TokenRequest, TokenRevocation } from "../../protocol/tokens.ts";
import { DEFAULT_REQUEST_TIMEOUT_MS } from "../rpc/rpc-client.ts";
import { createInputError } from "../rpc/arguments.ts";

export interface TokenClientOptions {
  /** A controller's HTTP address. Default: `LEASEHOLD_HTTP_URL`. */
  readonly url?: string | undefined;
  /** The operators' token. Default: `LEASEHOLD_HTTP_TOKEN`. */
  readonly token?: string | undefined;
  /** Recorded as the actor in the ledger. */
  readonly actor?: string | undefined;
}

interface ErrorBody {
  readonly error?: { readonly code: ErrorCode | "unauthorized" | "internal"; readonly message: string };
}

export class TokenClient implements TokenManager {
  readonly #url: string;
  readonly #token: string;
  readonly #actor: string | undefined;

  constructor(options: TokenClientOptions = {}) {
    const { url = process.env.LEASEHOLD_HTTP_URL ?? "", token = process.env.LEASEHOLD_HTTP_TOKEN ?? "" } = options;
    if (!/^https?:\/\/[^\s?#@]+$/.test(url)) {
      throw createInputError("url: must be a controller's address, such as http://127.0.0.1:8470");
    }
    if (!/^[!-~]+$/.test(token)) throw createInputError("token: must be the operators' token");
    this.#url = url.replace(/\/+$/, "");
    this.#token = token;
    this.#actor = options.actor;
  }

  issue(request: TokenRequest): Promise<IssuedToken> {
    return this.#sendRequest("", { ...request, actor: this.#actor });
  }

  list(query: TokenQuery = {}): Promise<TokenPage> {
    const entries = Object.entries(query).filter(([, value]) => value !== undefined && value !== null);
    return this.#sendRequest(`?${new URLSearchParams(entries as [string, string][]).toString()}`);
  }

  revoke(revocation: TokenRevocation): Promise<RevocationResult> {
    return this.#sendRequest("/revoke", { ...revocation, actor: this.#actor });
  }

  async #sendRequest<Result>(path: string, fields?: object): Promise<Result> {
    let body: ErrorBody;
    try {
      const response = await fetch(`${this.#url}/v1/tokens${path}`, {
        ...(fields && { method: "POST", body: JSON.stringify(fields) }),
        headers: { authorization: `Bearer ${this.#token}`, "content-type": "application/json" },
        redirect: "error",
        signal: AbortSignal.timeout(DEFAULT_REQUEST_TIMEOUT_MS),
      });
      body = (await response.json()) as ErrorBody;
      if (response.ok) return body as Result;
      if (body.error?.code === undefined) throw new Error(`status ${response.status}`);
    } catch (cause) {
      const message = `no controller responded at ${this.#url}: ${(cause as Error).message}`;
      throw new LeaseholdError("unavailable", message, { cause });
    }
    const { code, message } = body.error;
    throw new LeaseholdError(
      code === "unauthorized" ? "forbidden" : code === "internal" ? "unavailable" : code,
      message,
    );
  }
}
