// A step of the build: it writes the protocol's JSON Schemas to `dist/schemas`, which the package ships.
import { mkdirSync, rmSync, writeFileSync } from "node:fs";
import { eventTypes } from "../events/catalog.ts";
import { poolEvent } from "../events/envelope.ts";
import { getRequestSchema, getResultSchema, toJsonSchema } from "./json-schema.ts";
import type { JsonSchema } from "./json-schema.ts";
import { listOperations } from "./operations.ts";
import { push, rejection } from "./results.ts";

const DIALECT = "https://json-schema.org/draft/2020-12/schema";
const root = new URL("../../schemas/", import.meta.url);

function writeSchema(name: string, title: string, schema: JsonSchema): void {
  const file = new URL(`${name}.json`, root);
  mkdirSync(new URL(".", file), { recursive: true });
  writeFileSync(file, `${JSON.stringify({ $schema: DIALECT, title, ...schema }, null, 2)}\n`);
}

rmSync(root, { recursive: true, force: true });
for (const name of listOperations(() => true)) {
  // Code generators name their types after the titles.
  const title = name[0]!.toUpperCase() + name.slice(1);
  writeSchema(`requests/${name}`, `${title}Request`, getRequestSchema(name));
  writeSchema(`results/${name}`, `${title}Result`, getResultSchema(name));
}
const eventSchemas = toJsonSchema(poolEvent).anyOf!;
for (const [index, type] of eventTypes.entries()) writeSchema(`events/${type}`, type, eventSchemas[index]!);
writeSchema("push", "Push", toJsonSchema(push));
writeSchema("error", "Refusal", toJsonSchema(rejection));
