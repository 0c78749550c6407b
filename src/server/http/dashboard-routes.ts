// The dashboard's routes: its static files, which hold no secret and need no token, and its data endpoints.
import { readFileSync } from "node:fs";
import type { FastifyInstance } from "fastify";
import { z } from "zod";
import { executionStatus } from "../../events/catalog.ts";
import { checkOperator, getAuthorizedPool } from "./access.ts";
import { getAbortSignal } from "./context.ts";
import type { HttpContext } from "./context.ts";
import { parseQueryFields } from "./input.ts";
import { parseWithSchema } from "../../protocol/requests.ts";
import { count, durationMs, id, instant, positive } from "../../protocol/fields.ts";
import { toJsonSchema } from "../../protocol/json-schema.ts";
import type { ArchiveProcess } from "../dashboard/archive-process.ts";
import type { Snapshot, SnapshotQuery } from "../dashboard/types.ts";
import { collectViews, isRequested, POOL_VIEW_NAMES } from "../dashboard/pool-views.ts";

/** Shorter than the page's own timeout, so that the page can show the reason. */
const LIVE_TIMEOUT_MS = 5_000;

const FILES = {
  "/": ["index.html", "text/html"],
  "/dashboard/app.js": ["app.js", "text/javascript"],
  "/dashboard/style.css": ["style.css", "text/css"],
  "/dashboard/icon.svg": ["icon.svg", "image/svg+xml"],
};

/** With no trusted type allowed, the browser rejects any attempt to parse a string as markup. */
const CONTENT_SECURITY_POLICY =
  "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; " +
  "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

const ARCHIVE_VIEW_NAMES = ["timeline", "usage", "lag"] as const;
const MAX_PAGE_SIZE = 500;

const snapshotQuery = z
  .strictObject({
    /** `info` is in every snapshot, so it selects no other view. */
    views: z.array(z.enum(["info", ...POOL_VIEW_NAMES, ...ARCHIVE_VIEW_NAMES])),
    at: positive,
    time: z.int(),
    shouldReplayAll: z.boolean(),
    poolKey: id,
    kindId: id,
    tenantId: id,
    status: executionStatus,
    pipeline: id,
    instance: id,
    parentExecutionId: id,
    order: z.enum(["oldest", "newest"]),
    after: z.string().max(2048),
    limit: positive.max(MAX_PAGE_SIZE),
    spanMs: durationMs,
    storyTenantId: id,
    storyExecutionId: id,
  })
  .partial();
const historyQuery = z.strictObject({
  tenantId: id,
  executionId: id,
  since: instant,
  until: instant.optional(),
  at: positive,
  after: count.optional(),
  grantPosition: positive.optional(),
});

export function addPageRoutes(scope: FastifyInstance): void {
  for (const [path, [name, type]] of Object.entries(FILES)) {
    // One buffer, which all responses share however slowly they are read.
    let file: Buffer | undefined;
    scope.get(path, async (_, reply) => {
      file ??= readFileSync(new URL(`../dashboard/page/${name}`, import.meta.url));
      const headers = { "content-security-policy": CONTENT_SECURITY_POLICY, "referrer-policy": "no-referrer" };
      return reply.headers(headers).type(`${type}; charset=utf-8`).send(file);
    });
  }
}

type AddRoute = <Schema extends z.ZodType>(
  name: string,
  schema: Schema,
  handle: (pool: string, query: z.output<Schema>, signal: AbortSignal) => Promise<object>,
) => void;

/** Returns a function that adds `GET /dashboard/pools/{pool}/{name}`, for operators only. */
export function createRouteAdder(scope: FastifyInstance, context: HttpContext): AddRoute {
  return (name, schema, handle) => {
    scope.get(`/dashboard/pools/:pool/${name}`, async (request, reply) => {
      checkOperator(request);
      return handle(
        getAuthorizedPool(request),
        parseWithSchema(schema, parseQueryFields(request.url, toJsonSchema(schema))),
        getAbortSignal(context, reply),
      );
    });
  };
}

export function addDashboardRoutes(scope: FastifyInstance, context: HttpContext, archive: ArchiveProcess): void {
  const addRoute = createRouteAdder(scope, context);

  async function readPresent(
    pool: string,
    query: SnapshotQuery,
    signal: AbortSignal,
  ): Promise<Pick<Snapshot, "info" | "time">> {
    const views = await context.gateway.withClient({ pool }, ({ rpcClient }) =>
      collectViews((name, fields) => rpcClient.call(name, fields, { timeoutMs: LIVE_TIMEOUT_MS, signal }), query),
    );
    const [at, time] = [views.info.position, Date.now()];
    if (!ARCHIVE_VIEW_NAMES.some((name) => isRequested(query, name))) return { ...views, time };
    return { ...views, ...(await archive.callMethod("readPresent", pool, { ...query, at, time }, signal)), time };
  }

  addRoute("snapshot", snapshotQuery, async (pool, query, signal): Promise<Snapshot> => {
    const isPast = query.at !== undefined;
    const views = await (isPast
      ? archive.callMethod("readPast", pool, query, signal)
      : readPresent(pool, query, signal));
    const [start, head] = [await context.ledger.readStart(pool), await context.ledger.readHead(pool)];
    return { ...views, isPast, start: start.position, head: head.position };
  });
  addRoute("search", z.strictObject({ executionId: id }), (pool, query, signal) =>
    archive.callMethod("searchExecution", pool, query, signal),
  );
  addRoute("story", historyQuery, (pool, query, signal) => archive.callMethod("readHistory", pool, query, signal));
  addRoute("position", z.strictObject({ time: z.int() }), (pool, query, signal) =>
    archive.callMethod("findPosition", pool, query, signal),
  );
}
