// Calls to the controller. The token is kept in session storage.
import type { Fields, OperationName, Result } from "../../../protocol/operations.ts";

const TOKEN_KEY = "leasehold.token";
const COMMAND_TIMEOUT_MS = 10_000;

export class ApiError extends Error {
  /** The HTTP status, or 0 if there was no response. */
  readonly status: number;
  readonly code: string | undefined;

  constructor(status: number, message: string, code?: string) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

export function getStoredToken(): string | null {
  return sessionStorage.getItem(TOKEN_KEY);
}

export function storeToken(token: string | null): void {
  if (token === null) sessionStorage.removeItem(TOKEN_KEY);
  else sessionStorage.setItem(TOKEN_KEY, token);
}

export function formatQuery(fields: object): string {
  const definedFields = Object.entries(fields).filter(([, value]) => value !== undefined && value !== null);
  return new URLSearchParams(definedFields.map(([name, value]) => [name, String(value)])).toString();
}

function throwNoResponse(): never {
  throw new ApiError(0, "the controller does not respond");
}

/** Paths are relative, so that a proxy may put the page under a prefix. */
async function sendRequest<Body>(path: string, init: RequestInit): Promise<Body> {
  const token = getStoredToken() ?? "";
  if (!/^[!-~]+$/.test(token)) throw new ApiError(401, "that is not a token");
  const headers = { authorization: `Bearer ${token}` };
  // With the cache, a request would wait for an unanswered one that has the same URL.
  const response = await fetch(path, { ...init, headers, cache: "no-store" }).catch(throwNoResponse);
  if (response.ok) return (await response.json().catch(throwNoResponse)) as Body;
  const body = (await response.json().catch(() => undefined)) as
    { error?: { code: string; message: string } } | undefined;
  const message = body?.error?.message ?? `the response had status ${response.status}`;
  throw new ApiError(response.status, message, body?.error?.code);
}

export function getJson<Body>(path: string, fields: object = {}, signal?: AbortSignal): Promise<Body> {
  return sendRequest(`${path}?${formatQuery(fields)}`, { signal });
}

export function postJson<Body>(path: string, body: unknown): Promise<Body> {
  return sendRequest(path, {
    method: "POST",
    body: JSON.stringify(body),
    signal: AbortSignal.timeout(COMMAND_TIMEOUT_MS),
  });
}

export function callOperation<Name extends OperationName>(
  pool: string,
  operation: Name,
  fields: Fields<Name>,
): Promise<Result<Name>> {
  return postJson(`v1/pools/${pool}/${operation}`, { ...fields, actor: "dashboard" });
}
