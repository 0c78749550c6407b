import { z } from "zod";

const compiledSchemas = new Map<z.ZodType, z.ZodType>();

/** Compiles `schema` lazily, because most processes see only a few request or event types. */
export function compileSchema(schema: z.ZodType): z.ZodType {
  return compiledSchemas.getOrInsertComputed(schema, () => z.compile(schema));
}
