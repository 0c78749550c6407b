import { setMaxListeners } from "node:events";
import type { FastifyReply } from "fastify";
import type { Logger } from "pino";
import type { Ledger } from "../../storage/ledger/ledger.ts";
import { LeaseholdError } from "../../protocol/errors.ts";
import type { AdmissionController } from "./admission.ts";
import type { Authenticator } from "./authenticator.ts";
import { onResponseEnd } from "./connections.ts";
import { UnauthorizedError } from "./failures.ts";
import type { Gateway } from "./gateway.ts";

/** Dependencies that all routes of one server share. */
export interface HttpContext {
  readonly gateway: Gateway;
  readonly ledger: Ledger;
  readonly log: Logger;
  readonly authenticator: Authenticator;
  readonly admission: AdmissionController;
  /** One callback per long poll or stream. A stopping server aborts these, and lets other requests finish. */
  readonly abortCallbacks: Set<() => void>;
}

const TOKEN_CHECK_INTERVAL_MS = 1_000;
const SERVER_STOPPING = new LeaseholdError("unavailable", "this controller is stopping; send the request again");
const signals = new WeakMap<FastifyReply, AbortSignal>();

function createAbortSignal({ abortCallbacks, authenticator }: HttpContext, reply: FastifyReply): AbortSignal {
  const controller = new AbortController();
  const abort = (reason: Error = SERVER_STOPPING): void => {
    abortCallbacks.delete(abort);
    clearInterval(tokenCheckTimer);
    controller.abort(reason);
  };
  const tokenCheckTimer = setInterval(() => {
    // A ledger outage ends no idle wait: the token is checked again before any result is sent.
    authenticator
      .checkAccess(reply.request.access)
      .catch((error) => error instanceof UnauthorizedError && abort(error));
  }, TOKEN_CHECK_INTERVAL_MS);
  // Each request of an array may add a listener.
  setMaxListeners(0, controller.signal);
  abortCallbacks.add(abort);
  onResponseEnd(reply.raw, abort);
  return controller.signal;
}

/** Aborts when the client disconnects, its token expires or is revoked, or the server stops. */
export function getAbortSignal(context: HttpContext, reply: FastifyReply): AbortSignal {
  return signals.getOrInsertComputed(reply, () => createAbortSignal(context, reply));
}
