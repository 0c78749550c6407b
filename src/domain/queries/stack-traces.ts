// A stack trace shows the paths and the code of the lender's members, so tenant-scoped callers get errors without one.

/** These hold a tenant's own JSON, which is returned unchanged even where it looks like an error. */
const CONTENT_FIELDS: ReadonlySet<string> = new Set(["input", "output", "progress", "metadata", "fields"]);
/** A message has such lines if it quotes another error, as that of a thrown `{ error }` object does. */
const STACK_FRAME = /\n {4,}at [^\n]*/g;

function deleteStacks(value: unknown): void {
  if (typeof value !== "object" || value === null) return;
  if (Array.isArray(value)) return value.forEach(deleteStacks);
  const fields = value as Record<string, unknown>;
  delete fields.stack;
  if (typeof fields.message === "string") fields.message = fields.message.replace(STACK_FRAME, "");
  for (const name in fields) if (!CONTENT_FIELDS.has(name)) deleteStacks(fields[name]);
}

/** Takes the JSON of any reply, so that an operation or an error field that is added later is covered too. */
export function removeStackTraces(json: string): string {
  // Quotation marks inside strings are escaped, so `"stack":` finds every such field.
  if (!json.includes('"stack":') && !json.includes("    at ")) return json;
  const reply: unknown = JSON.parse(json);
  deleteStacks(reply);
  return JSON.stringify(reply);
}
