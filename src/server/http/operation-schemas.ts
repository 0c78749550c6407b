// The operations that HTTP offers: all that an operator or a tenant may call. Members use NATS.
import { getRequestSchema } from "../../protocol/json-schema.ts";
import type { JsonSchema } from "../../protocol/json-schema.ts";
import { listOperations, operations } from "../../protocol/operations.ts";
import type { OperationName } from "../../protocol/operations.ts";

export const HTTP_OPERATIONS = listOperations(({ callers }) => callers.includes("admin"));

/** A query is also served as GET, unless it takes objects, which a query string cannot express. */
export function supportsGet(name: OperationName): boolean {
  if (operations[name].kind !== "query") return false;
  const fieldSchemas = Object.values(getFieldsSchema(name).properties!) as JsonSchema[];
  return fieldSchemas.every((schema) => ((schema.items ?? schema) as JsonSchema).type !== "object");
}

/** Returns the field that the `Idempotency-Key` header sets. */
export function getKeyField(name: OperationName): string | undefined {
  const { idempotency } = operations[name];
  return typeof idempotency === "object" ? idempotency.keyField : undefined;
}

export function acceptsTraceContext(name: OperationName): boolean {
  return "traceparent" in operations[name].request.shape;
}

/** The request fields that the path and the gateway supply. */
export const ENVELOPE_FIELDS = ["op", "correlationId"];

const schemas = new Map<OperationName, JsonSchema>();

export function getFieldsSchema(name: OperationName): JsonSchema {
  return schemas.getOrInsertComputed(name, () => {
    const { properties = {}, required = [], ...rest } = getRequestSchema(name);
    for (const field of ENVELOPE_FIELDS) delete properties[field];
    const isTenantImplied = operations[name].callers.includes("tenant") && required.includes("tenantId");
    if (isTenantImplied)
      Object.assign(properties.tenantId!, { description: "Required with an operator's token; implied by a tenant's." });
    const isRequired = (field: string): boolean => field in properties && !(isTenantImplied && field === "tenantId");
    return { ...rest, properties, required: required.filter(isRequired) };
  });
}
