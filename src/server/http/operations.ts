// `/v1/pools/{pool}/{operation}`: the same request fields and results as over NATS.
import type { FastifyInstance, FastifyReply, FastifyRequest } from "fastify";
import type { Submission } from "../../sdk/client/pool.ts";
import type { CallOptions } from "../../sdk/rpc/call.ts";
import { LeaseholdError } from "../../protocol/errors.ts";
import * as fieldSchemas from "../../protocol/fields.ts";
import { isJsonObject } from "../../protocol/json.ts";
import { validateId } from "../../protocol/ids.ts";
import { operations } from "../../protocol/operations.ts";
import type { Fields, OperationName } from "../../protocol/operations.ts";
import { checkOperator, checkScope, getAuthorizedPool } from "./access.ts";
import { parseBody } from "./body.ts";
import type { HttpContext } from "./context.ts";
import { getAbortSignal } from "./context.ts";
import { isStreamRequest, streamEvents } from "./event-stream.ts";
import { toHttpFailure } from "./failures.ts";
import type { GatewayClient } from "./gateway.ts";
import { parseQueryFields } from "./input.ts";
import type { RequestFields } from "./input.ts";
import { CALL_BYTES, JSON_TYPE, serializeResult } from "./response.ts";
import {
  ENVELOPE_FIELDS,
  getFieldsSchema,
  getKeyField,
  HTTP_OPERATIONS,
  acceptsTraceContext,
  supportsGet,
} from "./operation-schemas.ts";

const createInputError = (message: string): LeaseholdError => new LeaseholdError("invalid_request", message);

/** The SDK generates an id, or pins the attempt, before its first try. A value from the caller takes precedence. */
function callOperation(
  client: GatewayClient,
  name: OperationName,
  fields: RequestFields,
  options: CallOptions,
): Promise<unknown> {
  const { pool, rpcClient } = client;
  const hasOnlyRefAnd = (...options: string[]): boolean =>
    Object.keys(fields).every((field) => ["tenantId", "executionId", ...options].includes(field));
  // Requests share callbacks, so this process's active trace context may be that of another tenant's request.
  if (name === "submit") return pool.submit({ traceparent: null, ...fields } as Submission);
  if (name === "interrupt" && hasOnlyRefAnd("requeue")) return pool.interrupt(fields as Fields<"interrupt">, fields);
  if (name === "retry" && hasOnlyRefAnd()) return pool.retry(fields as Fields<"retry">);
  if (name === "eraseTenant") return pool.eraseTenant(fields as Fields<"eraseTenant">, options);
  if (name === "delete") return pool.delete(fields).then((deletion) => ({ ...deletion, progress: null }));
  if (name === "compact" && Object.keys(fields).length === 0) return pool.compact();
  if (name === "setState" && fields.writeId === undefined)
    return pool.setState(fields as Fields<"setState">).then(() => ({}));
  return rpcClient.callUntyped(name, fields, options);
}

function applyHeaders(name: OperationName, fields: RequestFields, { headers }: FastifyRequest): RequestFields {
  const { "idempotency-key": key, traceparent, tracestate } = headers;
  const field = getKeyField(name);
  if (field !== undefined && key !== undefined) {
    // The standard quotes the value, but most clients do not.
    const id = String(key).replace(/^"(.*)"$/, "$1");
    if (!/^[ -~]+$/.test(id)) throw createInputError(`Idempotency-Key: must be ASCII; send any other id as ${field}`);
    if ((fields[field] ??= id) !== id)
      throw createInputError(`Idempotency-Key: differs from ${field}; send one of them`);
  }
  // The standard says to ignore a malformed header. A tracestate header belongs to the traceparent header only.
  const isValid = acceptsTraceContext(name) && fieldSchemas.traceparent.safeParse(traceparent).success;
  if (isValid && (fields.traceparent ?? null) === null) {
    fields.traceparent = traceparent;
    fields.tracestate ??= fieldSchemas.tracestate.safeParse(tracestate).data;
  }
  return fields;
}

/** Resolves with the result as JSON. */
async function executeRequest(
  context: HttpContext,
  name: OperationName,
  body: unknown,
  reply: FastifyReply,
): Promise<string> {
  const { request } = reply;
  const { access, reservation } = request;
  if (!isJsonObject(body)) throw createInputError("a request must be a JSON object");
  const envelopeField = ENVELOPE_FIELDS.find((field) => field in body);
  if (envelopeField !== undefined) throw createInputError(`${envelopeField}: is not a field over HTTP; omit it`);
  const { actor, ...fields } = body;
  const route = {
    pool: getAuthorizedPool(request),
    tenantId: access.tenantId,
    actor: actor === undefined ? undefined : validateId("actor", actor),
  };
  const send = (options: CallOptions = {}): Promise<string> => {
    reservation.checkCapacity();
    return context.gateway.withClient(route, async (client) => {
      const result = await callOperation(client, name, applyHeaders(name, fields, request), options);
      return serializeResult(reservation, () => JSON.stringify(result)).text;
    });
  };

  const waitMs = fieldSchemas.waitMs.safeParse(fields.waitMs ?? 0).data;
  if (!waitMs && name !== "eraseTenant")
    return operations[name].resultSize === "small" ? send() : reservation.scheduler.scheduleCall(route.pool, send);
  const json = await reservation.runWait(() => send({ waitMs, signal: getAbortSignal(context, reply) }));
  await context.authenticator.checkAccess(access);
  return json;
}

/** Returns an array of replies. One invalid request does not fail the others. */
async function executeRequests(
  context: HttpContext,
  name: OperationName,
  requests: unknown[],
  reply: FastifyReply,
): Promise<string> {
  const { headers, reservation } = reply.request;
  const keyField = getKeyField(name);
  if (keyField !== undefined && headers["idempotency-key"] !== undefined) {
    throw createInputError(`Idempotency-Key: cannot name a whole array; give each request its ${keyField}`);
  }
  reservation.reserveInputBytes(requests.length * CALL_BYTES);
  const results = await Promise.all(
    requests.map((body) =>
      executeRequest(context, name, body, reply).then(
        (json) => `{"ok":true,"result":${json}}`,
        (error: unknown) => JSON.stringify({ ok: false, error: toHttpFailure(error, context.log).error }),
      ),
    ),
  );
  return `[${results.join(",")}]`;
}

/** `handler` starts when the caller is within its CPU share, and resolves with the response's JSON. */
async function sendResult(reply: FastifyReply, handler: () => Promise<string>): Promise<FastifyReply> {
  const { reservation } = reply.request;
  const json = await reservation.runHandler(() => reservation.scheduler.scheduleTask(handler));
  return reply.type(JSON_TYPE).send(json);
}

export function addOperationRoutes(scope: FastifyInstance, context: HttpContext): void {
  scope.get("/v1/pools", async (request) => {
    checkOperator(request);
    return { pools: await context.ledger.listPools() };
  });

  for (const name of HTTP_OPERATIONS) {
    const path = `/v1/pools/:pool/${name}`;
    scope.post(path, async (request, reply) => {
      checkScope(request, name);
      // Ignoring the query string would apply `pause?tenantId=a` to the whole pool.
      if (/\?./.test(request.url))
        throw createInputError("a POST takes its fields in the body, not in the query string");
      // Checked again, because the token may have been revoked while the body arrived.
      await context.authenticator.checkAccess(request.access);
      return sendResult(reply, () => {
        const body = parseBody(request);
        return Array.isArray(body)
          ? executeRequests(context, name, body, reply)
          : executeRequest(context, name, body, reply);
      });
    });
    if (!supportsGet(name)) continue;
    scope.get(path, async (request, reply) => {
      const fields = parseQueryFields(request.url, getFieldsSchema(name));
      if (isStreamRequest(request)) return streamEvents(context, fields, reply);
      return sendResult(reply, () => executeRequest(context, name, fields, reply));
    });
  }
}
