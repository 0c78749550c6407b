// Streams events as server-sent events. Each id is a cursor, so `Last-Event-ID` resumes at any controller. The next
// page is requested only when the client has read the current one.
import type { FastifyReply, FastifyRequest } from "fastify";
import type { CallOptions } from "../../sdk/rpc/call.ts";
import type { RpcClient } from "../../sdk/rpc/rpc-client.ts";
import { POLL_WAIT_MS } from "../../sdk/client/result-waiters.ts";
import { CURSOR_PATTERN } from "../../protocol/cursor.ts";
import type { Result } from "../../protocol/operations.ts";
import { getAuthorizedPool } from "./access.ts";
import { getAbortSignal } from "./context.ts";
import type { HttpContext } from "./context.ts";
import { toHttpFailure, UnauthorizedError } from "./failures.ts";
import type { HttpFailure } from "./failures.ts";
import type { RequestFields } from "./input.ts";
import { serializeResult, startStream, writeChunk } from "./response.ts";
import type { Serialized } from "./response.ts";

/** Below the idle timeouts of common proxies. */
const KEEP_ALIVE_MS = 15_000;
/** The response has no headers until the first page, so an outage is reported before a proxy would time out. */
const FIRST_PAGE_TIMEOUT_MS = 5_000;
const RETRY_FIELD = "retry: 1000\n";
/** The one status after which an `EventSource` stops reconnecting without an error of its own. */
const NO_CONTENT = 204;
const STREAM_HEADERS = { "content-type": "text/event-stream", "x-accel-buffering": "no" };

type Page = Result<"events">;

interface SerializedPage extends Serialized, Pick<Page, "cursor" | "isPastUntil"> {
  readonly isEmpty: boolean;
}

function formatPage({ events, cursor }: Page): string {
  const text = events.map((event) => `id: ${event.cursor}\ndata: ${JSON.stringify(event)}\n\n`).join("");
  // An id without data dispatches no event, but advances the client's cursor past the filtered events.
  return events.at(-1)?.cursor === cursor ? text : `${text}id: ${cursor}\n\n`;
}

function formatError({ error }: HttpFailure): string {
  return `event: error\ndata: ${JSON.stringify({ error })}\n\n`;
}

export function isStreamRequest({ method, routeOptions, headers }: FastifyRequest): boolean {
  const isEventsRoute = method === "GET" && routeOptions.url?.endsWith("/events");
  return Boolean(isEventsRoute && headers.accept?.includes("text/event-stream"));
}

/** An `EventSource` never reconnects after a status other than 200, so a temporary failure is a stream that ends. */
export function sendStreamRetry(reply: FastifyReply, failure: HttpFailure): FastifyReply {
  // By the standard, an event without an id at the start of a stream would clear the client's last event id.
  const lastEventId = String(reply.request.headers["last-event-id"]);
  const idField = CURSOR_PATTERN.test(lastEventId) ? `id: ${lastEventId}\n` : "";
  return reply
    .code(200)
    .headers(STREAM_HEADERS)
    .send(RETRY_FIELD + idField + formatError(failure));
}

async function writePages(
  context: HttpContext,
  rpcClient: RpcClient,
  fields: RequestFields,
  reply: FastifyReply,
): Promise<void> {
  const { request, raw: response } = reply;
  const { reservation, access } = request;
  const signal = getAbortSignal(context, reply);
  const readPage = (after: unknown, options: CallOptions): Promise<SerializedPage> =>
    reservation.scheduler.scheduleTask(async () => {
      const query = { ...fields, after, waitMs: options.waitMs };
      const page = await rpcClient.callUntyped<Page>("events", query, { ...options, signal });
      const { cursor, isPastUntil, events } = page;
      return { ...serializeResult(reservation, () => formatPage(page)), cursor, isPastUntil, isEmpty: !events.length };
    });

  // Before the headers, so that a bad filter or a cursor of a replaced ledger gets its status.
  const start = request.headers["last-event-id"] || fields.after;
  let page = await readPage(start, { waitMs: 0, timeoutMs: FIRST_PAGE_TIMEOUT_MS });
  if (page.isPastUntil && page.isEmpty) return void reply.code(NO_CONTENT).send();

  startStream(reply, STREAM_HEADERS);
  response.write(RETRY_FIELD);
  const keepAlive = setInterval(() => response.writableNeedDrain || response.write(":\n\n"), KEEP_ALIVE_MS);
  try {
    await writeChunk(reply, page, signal);
    while (!page.isPastUntil) {
      const { cursor } = page;
      page = await readPage(cursor, { waitMs: POLL_WAIT_MS, timeoutMs: Infinity });
      if (page.cursor === cursor) continue;
      await context.authenticator.checkAccess(access);
      await writeChunk(reply, page, signal);
    }
  } catch (thrown) {
    const error: unknown = signal.aborted ? signal.reason : thrown;
    if (!signal.aborted || error instanceof UnauthorizedError)
      response.write(formatError(toHttpFailure(error, context.log)));
  } finally {
    clearInterval(keepAlive);
    // A client that has stopped reading would otherwise keep its reservation after its token was revoked.
    if (signal.aborted && response.writableNeedDrain) response.destroy();
    else response.end();
  }
}

export async function streamEvents(
  context: HttpContext,
  fields: RequestFields,
  reply: FastifyReply,
): Promise<FastifyReply> {
  const { request } = reply;
  const route = { pool: getAuthorizedPool(request), tenantId: request.access.tenantId };
  await request.reservation.runWait(() =>
    context.gateway.withClient(route, ({ rpcClient }) => writePages(context, rpcClient, fields, reply)),
  );
  return reply;
}
