// The protocol as JSON Schema (draft 2020-12, which is also OpenAPI 3.1's), made from the schemas that check it.
// No schema here has a `$ref`, so each can be put anywhere in another document.
import { z } from "zod";
import { operations } from "./operations.ts";
import type { OperationName } from "./operations.ts";

export type JsonSchema = z.core.JSONSchema.JSONSchema;

/**
 * Uses zod's input mode, also for results: the output mode would forbid fields that a later version adds. A custom
 * check declares its JSON Schema equivalent in its `writtenAs` metadata.
 */
export function toJsonSchema(schema: z.ZodType): JsonSchema {
  const { $schema: _dialect, ...json } = z.toJSONSchema(schema, {
    io: "input",
    unrepresentable: "any",
    override({ jsonSchema }) {
      const { writtenAs } = jsonSchema;
      delete jsonSchema.writtenAs;
      if (writtenAs instanceof z.ZodType) Object.assign(jsonSchema, toJsonSchema(writtenAs));
      // Omit the default bounds of integers, and the long pattern of each date format, for readability.
      if (jsonSchema.minimum === Number.MIN_SAFE_INTEGER) delete jsonSchema.minimum;
      if (jsonSchema.maximum === Number.MAX_SAFE_INTEGER) delete jsonSchema.maximum;
      if (jsonSchema.format === "date-time" || jsonSchema.format === "date") delete jsonSchema.pattern;
    },
  });
  return json;
}

/** A whole request, with `correlationId`, `op` and `actor`. */
export function getRequestSchema(name: OperationName): JsonSchema {
  return toJsonSchema((operations[name].request as z.ZodObject).extend({ op: z.literal(name) }));
}

/** The `result` of a reply that is `ok`. */
export function getResultSchema(name: OperationName): JsonSchema {
  return toJsonSchema(operations[name].result);
}
