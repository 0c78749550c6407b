// Generates the OpenAPI 3.1 document from the operation declarations and their schemas.
import { createRequire } from "node:module";
import { z } from "zod";
import { errorCodes } from "../../protocol/errors.ts";
import { id } from "../../protocol/fields.ts";
import { toJsonSchema, getResultSchema } from "../../protocol/json-schema.ts";
import type { JsonSchema } from "../../protocol/json-schema.ts";
import { MAX_REQUESTS_PER_MESSAGE, POOL_NAME } from "../../protocol/limits.ts";
import { operations } from "../../protocol/operations.ts";
import type { OperationName } from "../../protocol/operations.ts";
import { queueEntry, rejection } from "../../protocol/results.ts";
import * as tokens from "../../protocol/tokens.ts";
import { controllerList } from "./controller-routes.ts";
import {
  acceptsTraceContext,
  getFieldsSchema,
  getKeyField,
  HTTP_OPERATIONS,
  supportsGet,
} from "./operation-schemas.ts";

const STRING_SCHEMA = { type: "string" };
const describePathParameter = (name: string, schema: object): object => ({ name, in: "path", required: true, schema });
const POOL_PARAMETER = describePathParameter("pool", { ...STRING_SCHEMA, pattern: POOL_NAME.source });
const failure = rejection.extend({ code: z.enum([...errorCodes, "unauthorized", "internal"]) });

const createSchemaRef = (name: string): JsonSchema => ({ $ref: `#/components/schemas/${name}` });
const describeJson = (schema: object): object => ({ "application/json": { schema } });
const describeHeader = (name: string, description: string): object => ({
  name,
  in: "header",
  description,
  schema: STRING_SCHEMA,
});
const describeSchema = (schema: z.ZodType): object => describeJson(toJsonSchema(schema));

interface EndpointFields {
  /** Responses in addition to 200 and the default failure. */
  readonly responses?: object;
  readonly [field: string]: unknown;
}

/** `result` is the schema of a JSON response, or the content of the response by media type. */
function describeEndpoint(operationId: string, summary: string, result: object, fields: EndpointFields = {}): object {
  const responses = {
    200: { description: "The result", content: result instanceof z.ZodType ? describeSchema(result) : result },
    ...fields.responses,
    default: { $ref: "#/components/responses/Failure" },
  };
  return { operationId, summary, ...fields, responses };
}

function listQueryParameters({ properties = {}, required = [] }: JsonSchema): object[] {
  return Object.entries(properties)
    .filter(([field]) => field !== "actor")
    .map(([field, schema]) => ({ name: field, in: "query", required: required.includes(field), schema }));
}

function describeBatchResults(result: JsonSchema): object {
  const describeItem = (ok: boolean, field: string, schema: JsonSchema): object => ({
    type: "object",
    properties: { ok: { const: ok }, [field]: schema },
    required: ["ok", field],
  });
  const items = {
    oneOf: [describeItem(true, "result", result), describeItem(false, "error", createSchemaRef("Error"))],
  };
  return { type: "array", items };
}

function describePath(name: OperationName): object {
  const tags = [operations[name].callers.includes("tenant") ? "tenants and operators" : "operators"];
  const [request, result] = [createSchemaRef(`${name}Request`), createSchemaRef(`${name}Result`)];
  const key = getKeyField(name);
  const post = describeEndpoint(name, name, describeJson({ oneOf: [result, describeBatchResults(result)] }), {
    tags,
    parameters: [
      ...(key === undefined ? [] : [describeHeader("Idempotency-Key", `An alias of \`${key}\`.`)]),
      ...(acceptsTraceContext(name) ? ["traceparent", "tracestate"] : []).map((field) =>
        describeHeader(field, "W3C trace context"),
      ),
    ],
    requestBody: {
      required: getFieldsSchema(name).required!.length > 0,
      content: describeJson({
        oneOf: [request, { type: "array", items: request, maxItems: MAX_REQUESTS_PER_MESSAGE }],
      }),
    },
  });
  if (!supportsGet(name)) return { parameters: [POOL_PARAMETER], post };

  const operationId = `get${name[0]!.toUpperCase()}${name.slice(1)}`;
  const parameters = listQueryParameters(getFieldsSchema(name));
  const [content, responses] = [describeJson(result), {}];
  if (name === "events") {
    parameters.push(describeHeader("Last-Event-ID", "The cursor after which a stream resumes; it overrides `after`."));
    Object.assign(content, { "text/event-stream": { schema: STRING_SCHEMA } });
    Object.assign(responses, { 204: { description: "The stream is past `until`, and has no further event" } });
  }
  const get = describeEndpoint(operationId, name, content, { tags, parameters, responses });
  return { parameters: [POOL_PARAMETER], get, post };
}

function describeTokenPost(operationId: string, summary: string, request: z.ZodObject, result: z.ZodType): object {
  const content = describeSchema(request.safeExtend({ actor: id.optional() }));
  return describeEndpoint(operationId, summary, result, { requestBody: { required: true, content } });
}

export function createOpenApiDocument(): object {
  const { version } = createRequire(import.meta.url)("leasehold/package.json") as { version: string };
  const status = z.object({ status: z.literal("ok") });
  const notReady = describeSchema(z.object({ status: z.literal("unavailable"), problem: z.string() }));
  const description =
    `A POST to a pool also takes an array of up to ${MAX_REQUESTS_PER_MESSAGE} requests, ` +
    'and answers each with {"ok":true,"result":…} or {"ok":false,"error":…}.';
  return {
    openapi: "3.1.0",
    info: { title: "Leasehold", version, description },
    security: [{ token: [] }],
    paths: {
      ...Object.fromEntries(HTTP_OPERATIONS.map((name) => [`/v1/pools/{pool}/${name}`, describePath(name)])),
      "/v1/pools": {
        get: describeEndpoint("pools", "The names of all pools", z.object({ pools: z.array(z.string()) })),
      },
      "/v1/controllers": {
        get: describeEndpoint("controllers", "The controllers that reply, with their faults", controllerList),
      },
      "/v1/tokens": {
        get: describeEndpoint("listTokens", "The unexpired tokens", tokens.tokenPage, {
          parameters: listQueryParameters(toJsonSchema(tokens.tokenQuery)),
        }),
        post: describeTokenPost("issueToken", "Issue a token", tokens.tokenRequest, tokens.issuedToken),
      },
      "/v1/tokens/revoke": {
        post: describeTokenPost(
          "revokeTokens",
          "Revoke one token, or all of a tenant's",
          tokens.tokenRevocation,
          tokens.revocationResult,
        ),
      },
      "/{tenantId}/v1/adapterPool/{pool}/queue": {
        parameters: [describePathParameter("tenantId", STRING_SCHEMA), POOL_PARAMETER],
        get: describeEndpoint(
          "adapterPoolQueue",
          "All of the queue for the lender, its own for a borrower",
          z.array(queueEntry),
        ),
      },
      "/metrics": {
        get: describeEndpoint("metrics", "Metrics for Prometheus", { "text/plain": { schema: STRING_SCHEMA } }),
      },
      "/healthz": { get: describeEndpoint("healthz", "The process responds", status, { security: [] }) },
      "/readyz": {
        get: describeEndpoint("readyz", "The broker, the ledger and every pool work", status, {
          security: [],
          parameters: [
            {
              name: "scope",
              in: "query",
              description: "`controller` ignores the faults of single pools",
              schema: { type: "string", enum: ["controller"] },
            },
          ],
          responses: { 503: { description: "The controller is not ready", content: notReady } },
        }),
      },
    },
    components: {
      securitySchemes: { token: { type: "http", scheme: "bearer" } },
      responses: {
        Failure: { description: "A rejection or a fault", content: describeSchema(z.object({ error: failure })) },
      },
      schemas: Object.fromEntries([
        ["Error", toJsonSchema(failure)],
        ...HTTP_OPERATIONS.flatMap((name) => [
          [`${name}Request`, getFieldsSchema(name)],
          [`${name}Result`, getResultSchema(name)],
        ]),
      ]),
    },
  };
}
