// A controller's HTTP server. It listens before the controller loads its pools, so that a port conflict is detected
// before any pool changes leader, and liveness checks are served during a long replay.
import type { AddressInfo } from "node:net";
import { fastify } from "fastify";
import type { FastifyInstance } from "fastify";
import type { Logger } from "pino";
import type { Registry } from "@prometheus-io/client";
import type { Controller } from "../controller/controller.ts";
import { ArchiveProcess } from "../dashboard/archive-process.ts";
import type { ArchiveOptions } from "../dashboard/archive-process.ts";
import { addPageRoutes, addDashboardRoutes } from "./dashboard-routes.ts";
import { ACCESS_STREAM } from "../../storage/ledger/ledger.ts";
import type { Ledger } from "../../storage/ledger/ledger.ts";
import { createMetrics } from "../metrics/metrics.ts";
import { LeaseholdError, quoteValue } from "../../protocol/errors.ts";
import { MAX_ID_BYTES } from "../../protocol/limits.ts";
import { waitWithTimeout, systemClock } from "../../platform/clock.ts";
import { createSystemRuntime } from "../../platform/runtime.ts";
import { AccessStream } from "../../storage/tokens/access-stream.ts";
import { TokenSigner } from "../tokens/signer.ts";
import { connectTransport } from "../../platform/nats/nats.ts";
import type { ConnectionOptions } from "../../platform/nats/nats.ts";
import { checkOperator, METRICS_PATH, requireToken } from "./access.ts";
import { addAdapterQueueRoute } from "./adapter-queue.ts";
import { DEFAULT_HOST, DEFAULT_PORT } from "./address.ts";
import type { Address } from "./address.ts";
import { AdmissionController } from "./admission.ts";
import { Authenticator } from "./authenticator.ts";
import { addBodyReader } from "./body.ts";
import { ConnectionLimiter } from "./connections.ts";
import type { HttpContext } from "./context.ts";
import { addControllerRoutes } from "./controller-routes.ts";
import { isStreamRequest, sendStreamRetry } from "./event-stream.ts";
import { toHttpFailure, sendFailure } from "./failures.ts";
import { Gateway } from "./gateway.ts";
import { addHealthRoutes } from "./health.ts";
import { createOpenApiDocument } from "./openapi.ts";
import { addOperationRoutes } from "./operations.ts";
import { JSON_TYPE } from "./response.ts";
import { addTokenRoutes } from "./token-routes.ts";

/** The time limit for receiving a whole request. */
const REQUEST_TIMEOUT_MS = 60_000;
/** How long a stopping server waits for calls to finish, and then again for their responses to be sent. */
const SHUTDOWN_GRACE_MS = 1_000;
const MIN_STRONG_TOKEN_CHARS = 16;

export interface HttpSettings extends Address {
  readonly token: string;
}

export interface HttpOptions extends HttpSettings {
  readonly connection: ConnectionOptions;
  readonly ledger: Ledger;
  /** The locations from which the dashboard reads history. */
  readonly archive: ArchiveOptions;
  readonly log: Logger;
}

export interface HttpServer {
  readonly url: string;
  /** Marks the server as ready. */
  attach(controller: Controller): void;
  close(): Promise<void>;
}

function rejectRouteSchema(): never {
  throw new Error("a route must validate its request with zod, not with a `schema` option");
}

function createApp(log: Logger): FastifyInstance {
  const app = fastify({
    requestTimeout: REQUEST_TIMEOUT_MS,
    exposeHeadRoutes: false,
    return503OnClosing: false,
    routerOptions: { maxParamLength: 3 * MAX_ID_BYTES },
    // The default compilers take over a hundred modules to load.
    schemaController: { compilersFactory: { buildValidator: rejectRouteSchema, buildSerializer: rejectRouteSchema } },
    frameworkErrors: (error, _, reply) => void sendFailure(reply, toHttpFailure(error, log)),
  });
  // Only routes that require a token get a parser, so no body is buffered for an unknown caller.
  app.removeAllContentTypeParsers();
  app.addHook("onRequest", (_, reply, next) => {
    void reply.headers({ "cache-control": "no-store", "x-content-type-options": "nosniff" });
    next();
  });
  app.setErrorHandler((error, request, reply) => {
    const failure = toHttpFailure(error, log);
    return (failure.status === 503 && isStreamRequest(request) ? sendStreamRetry : sendFailure)(reply, failure);
  });
  app.setNotFoundHandler(async ({ method, url }) => {
    const code = url.startsWith("/v1/pools/") ? "unknown_operation" : "not_found";
    throw new LeaseholdError(
      code,
      `there is no ${method} ${quoteValue(url.split("?")[0]!)}; /openapi.json lists the routes`,
    );
  });
  return app;
}

async function listen(app: FastifyInstance, { host = DEFAULT_HOST, port }: Address, log: Logger): Promise<string> {
  try {
    await app.listen({ host, port: port ?? DEFAULT_PORT });
  } catch (cause) {
    const { code, message } = cause as NodeJS.ErrnoException;
    if (code !== "EADDRINUSE" || port !== undefined) {
      throw new LeaseholdError("unavailable", `cannot serve HTTP (${message}); choose another --host or --port`, {
        cause,
      });
    }
    log.info(`port ${DEFAULT_PORT} is in use, so HTTP is served on a free port`);
    await app.listen({ host, port: 0 });
  }
  const { address, port: boundPort } = app.server.address() as AddressInfo;
  const urlHost = address === "0.0.0.0" || address === "::" ? DEFAULT_HOST : address;
  return `http://${urlHost.includes(":") ? `[${urlHost}]` : urlHost}:${boundPort}`;
}

export async function startHttpServer(options: HttpOptions): Promise<HttpServer> {
  const { ledger, log, token } = options;
  if (token.length < MIN_STRONG_TOKEN_CHARS) log.warn("the HTTP token is short enough to be guessed");
  // A separate connection: the broker disconnects a slow consumer of large replies, which must not be the leader's.
  const transport = await connectTransport(options.connection);
  const app = createApp(log);
  let ready: { controller: Controller; metrics: Registry } | undefined;
  const reportReadError = (stream: string, error: unknown): void =>
    ready?.controller.faults.reportReadError(stream, error);
  const signer = new TokenSigner(token);
  const accessStream = new AccessStream(ledger);
  const runtime = createSystemRuntime(transport);
  const context: HttpContext = {
    gateway: new Gateway(runtime),
    ledger,
    log,
    authenticator: new Authenticator(signer, accessStream, log, (error) => reportReadError(ACCESS_STREAM, error)),
    admission: new AdmissionController(new ConnectionLimiter(app.server)),
    abortCallbacks: new Set(),
  };
  const archive = new ArchiveProcess(options.archive, reportReadError);

  addHealthRoutes(app, () => ready?.controller);
  addPageRoutes(app);
  void app.register(async (scope) => {
    // One buffer, which all responses share however slowly they are read.
    let document: Buffer | undefined;
    requireToken(scope, context);
    addBodyReader(scope);
    addTokenRoutes(scope, accessStream, signer);
    addOperationRoutes(scope, context);
    addControllerRoutes(scope, runtime);
    addAdapterQueueRoute(scope, context);
    addDashboardRoutes(scope, context, archive);
    scope.get(METRICS_PATH, async (request, reply) => {
      if (request.access.scope !== "metrics") checkOperator(request);
      if (ready === undefined) throw new LeaseholdError("unavailable", "the controller is loading its pools");
      return reply.type(ready.metrics.contentType).send(await ready.metrics.metrics());
    });
    scope.get("/openapi.json", async (_, reply) => {
      document ??= Buffer.from(JSON.stringify(createOpenApiDocument()));
      return reply.type(JSON_TYPE).send(document);
    });
  });

  const stop = async (): Promise<void> => {
    const closed = app.close();
    for (const abort of context.abortCallbacks) abort();
    // An idle keep-alive connection would otherwise keep the server open.
    const sweepTimer = setInterval(() => app.server.closeIdleConnections(), 10);
    await waitWithTimeout(systemClock, SHUTDOWN_GRACE_MS, closed);
    context.gateway.close();
    await waitWithTimeout(systemClock, SHUTDOWN_GRACE_MS, closed);
    clearInterval(sweepTimer);
    app.server.closeAllConnections();
    await Promise.all([closed, transport.close(), archive.close()]);
  };
  let stopping: Promise<void> | undefined;
  const close = (): Promise<void> => (stopping ??= stop());
  const attach = (controller: Controller): void => void (ready = { controller, metrics: createMetrics(controller) });
  try {
    return { url: await listen(app, options, log), attach, close };
  } catch (error) {
    await close();
    throw error;
  }
}
