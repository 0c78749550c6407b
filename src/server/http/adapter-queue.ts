// The whole queue as one array: all of it for the pool's lender, and its own entries for a borrower. The array is
// streamed, so a request holds one page at a time.
import type { FastifyInstance, FastifyReply } from "fastify";
import { toError } from "../../protocol/errors.ts";
import { validateId } from "../../protocol/ids.ts";
import { MAX_PAGE_ENTRIES } from "../../protocol/limits.ts";
import { rejectOtherTenant } from "../../protocol/requests.ts";
import { QUEUE_SNAPSHOT } from "../../domain/queries/queue.ts";
import { getAuthorizedPool } from "./access.ts";
import { getAbortSignal } from "./context.ts";
import type { HttpContext } from "./context.ts";
import type { GatewayClient, Route } from "./gateway.ts";
import { JSON_TYPE, serializeResult, startStream, writeChunk } from "./response.ts";
import type { Serialized } from "./response.ts";

/** `text` holds the entries, joined by commas. */
interface SerializedPage extends Serialized {
  readonly next: string | null;
}

async function sendQueue(context: HttpContext, pool: string, tenantId: string, reply: FastifyReply): Promise<unknown> {
  const { reservation, access } = reply.request;
  const signal = getAbortSignal(context, reply);
  const callPool = <Value>(route: Route, call: (client: GatewayClient) => Promise<Value>): Promise<Value> =>
    reservation.scheduler.scheduleCall(pool, () => context.gateway.withClient(route, call));

  const isLender = await callPool({ pool }, async ({ rpcClient }) => {
    const { settings } = await rpcClient.call("pool", {}, { signal });
    return settings.lender === tenantId;
  });
  const readPage = (after: string | null): Promise<SerializedPage> =>
    callPool(isLender ? { pool } : { pool, tenantId }, async ({ rpcClient }) => {
      const { entries, next } = await rpcClient.call("queue", { after, limit: MAX_PAGE_ENTRIES }, { signal });
      return { ...serializeResult(reservation, () => JSON.stringify(entries).slice(1, -1)), next };
    });

  // A queue that fits one page needs no snapshot. A longer one is reread from a snapshot, for a consistent order.
  let page = await readPage(null);
  if (page.next === null) return reply.type(JSON_TYPE).send(`[${page.text}]`);
  reservation.releaseBytes(page.reservedBytes);
  page = await readPage(QUEUE_SNAPSHOT);

  startStream(reply, { "content-type": JSON_TYPE });
  try {
    reply.raw.write("[");
    for (let separator = ""; ; page = await readPage(page.next)) {
      await context.authenticator.checkAccess(access);
      if (page.text !== "") {
        await writeChunk(reply, { ...page, text: separator + page.text }, signal);
        separator = ",";
      }
      if (page.next === null) break;
    }
    reply.raw.end("]");
  } catch (error) {
    if (!signal.aborted) context.log.warn({ err: error, pool }, "an adapterPool response was aborted");
    // The status has been sent. Omitting the final chunk tells the client that the response is incomplete.
    reply.raw.destroy();
  }
  return reply;
}

export function addAdapterQueueRoute(scope: FastifyInstance, context: HttpContext): void {
  scope.get<{ Params: { tenantId: string } }>("/:tenantId/v1/adapterPool/:pool/queue", async (request, reply) => {
    const [pool, tenantId] = [getAuthorizedPool(request), validateId("tenantId", request.params.tenantId)];
    const callerTenantId = request.access.tenantId ?? tenantId;
    if (callerTenantId !== tenantId) throw toError(rejectOtherTenant(callerTenantId));
    return request.reservation.runHandler(() => sendQueue(context, pool, tenantId, reply));
  });
}
