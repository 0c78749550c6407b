// Checks a request's token and its scope. The controller decides which data the caller may access, from the subject.
import type { FastifyInstance, FastifyRequest } from "fastify";
import { LeaseholdError, quoteValue } from "../../protocol/errors.ts";
import { validatePoolName } from "../../protocol/ids.ts";
import { operations } from "../../protocol/operations.ts";
import type { OperationName } from "../../protocol/operations.ts";
import type { Access } from "../tokens/signer.ts";
import type { Reservation } from "./admission.ts";
import type { HttpContext } from "./context.ts";

declare module "fastify" {
  interface FastifyRequest {
    access: Access;
    reservation: Reservation;
  }
}

export const METRICS_PATH = "/metrics";
/** Each scope includes the operations of those before it. */
const SCOPE_ORDER: readonly Access["scope"][] = ["read", "submit", "manage", "operator"];

/** Authenticates and admits every request of `scope`, before its body is read. */
export function requireToken(scope: FastifyInstance, { authenticator, admission }: HttpContext): void {
  scope.decorateRequest("access");
  scope.decorateRequest("reservation");
  scope.addHook("onRequest", async (request, reply) => {
    const access = (request.access = await authenticator.verifyHeader(request.headers.authorization));
    // Before the ledger read, so that the requests which wait for it are bounded too.
    request.reservation = admission.admitRequest(access, reply.raw);
    await authenticator.checkAccess(access);
    if (access.scope === "metrics" && request.routeOptions.url !== METRICS_PATH) {
      throw new LeaseholdError("forbidden", `a token with scope metrics allows only ${METRICS_PATH}`);
    }
  });
}

export function checkOperator({ access }: FastifyRequest): void {
  if (access.scope !== "operator") throw new LeaseholdError("forbidden", "this route requires an operator's token");
}

export function checkScope({ access: { scope } }: FastifyRequest, name: OperationName): void {
  if (SCOPE_ORDER.indexOf(scope) >= SCOPE_ORDER.indexOf(operations[name].scope)) return;
  throw new LeaseholdError("forbidden", `a token with scope ${scope} does not allow ${name}`);
}

/** Returns the pool in the path, or throws `forbidden` if the token is limited to another. */
export function getAuthorizedPool({ access, params }: FastifyRequest): string {
  const pool = validatePoolName((params as { pool: string }).pool);
  if ((access.pool ?? pool) === pool) return pool;
  throw new LeaseholdError("forbidden", `pool: this token is limited to pool ${quoteValue(access.pool!)}`);
}
