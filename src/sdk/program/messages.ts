// The lines that a supervised program sends, parsed and validated. docs/reference/exec.md specifies them.
import { quoteValue } from "../../protocol/errors.ts";
import { isJsonObject, parseExactly, validateJson } from "../../protocol/json.ts";

const MIB = 1024 * 1024;
/** Enough for the largest output with each character written as a `\u` escape. */
const MAX_LINE_BYTES = 4 * MIB;
/** A line that arrives byte by byte would otherwise take a buffer object for each byte. */
const MAX_PART_COUNT = 4_096;
const LINE_FEED = 0x0a;
/** The closing quote is optional, so that an unterminated string is scanned once. */
const LITERAL = /"[^"\\]*(?:\\.[^"\\]*)*"?|-?Infinity|NaN|-?\d[\d.eE+-]*/gs;

export class ProgramProtocolError extends Error {
  override readonly name = "ProgramProtocolError";
  readonly code = "program_protocol_error";
  /** The offending line. It may contain any tenant's data, so it is not part of the message. */
  readonly line: string | undefined;

  constructor(problem: string, line?: string) {
    super(`the program ${problem}`);
    this.line = line;
  }
}

interface FieldTypes {
  any: unknown;
  array: unknown[];
  boolean: boolean;
  number: number;
  object: Record<string, unknown>;
  string: string;
}

const TOKEN = { token: "number" } as const;
const REQUEST = { ...TOKEN, id: "any?" } as const;

/** The type of each field, by message type. `?` marks an optional field. */
const MESSAGE_FIELDS = {
  ready: {
    pipelines: "array?",
    participants: "array?",
    labels: "object?",
    maxBatchSize: "number?",
    maxBatchMs: "number?",
    allowsThreads: "boolean?",
  },
  complete: { ...TOKEN, output: "any?" },
  fail: {
    ...TOKEN,
    message: "string",
    code: "string?",
    stack: "string?",
    isRetryable: "boolean?",
    isFatal: "boolean?",
  },
  retryAfter: { ...TOKEN, delayMs: "number", message: "string?" },
  yield: TOKEN,
  waitForChildren: TOKEN,
  log: { ...TOKEN, message: "any?", fields: "any?" },
  progress: { ...TOKEN, value: "any?" },
  getState: { ...REQUEST, name: "string" },
  setState: { ...REQUEST, name: "string", value: "any?" },
  submit: { ...REQUEST, work: "object" },
  commit: { ...REQUEST, submit: "array?", state: "object?" },
  listChildren: { ...REQUEST, after: "string?", limit: "number?" },
  extend: { ...REQUEST, ttlMs: "number" },
} as const satisfies Record<string, Record<string, keyof FieldTypes | `${keyof FieldTypes}?`>>;

type MessageFields = typeof MESSAGE_FIELDS;
type FieldValue<Type> = Type extends `${infer Name extends keyof FieldTypes}?`
  ? FieldTypes[Name] | undefined
  : FieldTypes[Type & keyof FieldTypes];

export type ProgramMessage<Type extends keyof MessageFields = keyof MessageFields> = {
  [Each in Type]: { readonly type: Each } & {
    readonly [Name in keyof MessageFields[Each]]: FieldValue<MessageFields[Each][Name]>;
  };
}[Type];

/** Replaces `NaN`, the infinities and each integer that a double would round. Python and others write all three. */
function replaceInexactNumbers(line: string, replace: (literal: string) => string): string {
  return line.replace(LITERAL, (literal) => {
    const isInexact = /^(NaN|-?Infinity)$/.test(literal) || (literal[0] !== '"' && !isFinite(+parseExactly(literal)!));
    return isInexact ? replace(literal) : literal;
  });
}

/** An inexact number becomes `Infinity`, which the SDK rejects with the name of its field. */
function parseJson(line: string): unknown {
  try {
    return parseExactly(line);
  } catch {
    try {
      return JSON.parse(replaceInexactNumbers(line, () => "1e999"));
    } catch {
      throw new ProgramProtocolError("sent a line that is not JSON", line);
    }
  }
}

function hasType(value: unknown, type: string): boolean {
  if (type === "object") return isJsonObject(value);
  return type === "array" ? Array.isArray(value) : type === "any" || typeof value === type;
}

/** Many serializers write null for an absent field, so the two are equivalent. */
function findFieldProblem(message: Record<string, unknown>, fields: Record<string, string>): string | undefined {
  for (const [name, value] of Object.entries(message)) {
    if (value === null) message[name] = undefined;
    else if (name !== "type" && !Object.hasOwn(fields, name))
      return `the unknown field ${quoteValue(name)}; its fields are ${Object.keys(fields).join(", ")}`;
  }
  for (const [name, declaration] of Object.entries(fields)) {
    const type = declaration.replace("?", "");
    const isValid = message[name] === undefined ? type !== declaration : hasType(message[name], type);
    if (!isValid) return `a missing or invalid field "${name}", which must be a JSON ${type}`;
  }
  return undefined;
}

function parseMessage(line: string): ProgramMessage {
  let message = parseJson(line);
  // As in `lease.log`, such a number is recorded as a string.
  if (isJsonObject(message) && message["type"] === "log" && validateJson(message, []) !== undefined)
    message = JSON.parse(replaceInexactNumbers(line, (literal) => `"${literal}"`));
  if (!isJsonObject(message) || typeof message["type"] !== "string" || !Object.hasOwn(MESSAGE_FIELDS, message["type"]))
    throw new ProgramProtocolError(
      `sent a line whose "type" is not one of ${Object.keys(MESSAGE_FIELDS).join(", ")}`,
      line,
    );
  const problem = findFieldProblem(message, MESSAGE_FIELDS[message["type"] as keyof MessageFields]);
  if (problem !== undefined) throw new ProgramProtocolError(`sent "${message["type"]}" with ${problem}`, line);
  return message as ProgramMessage;
}

/** Each call of `decode` removes a byte order mark. */
const decoder = new TextDecoder("utf-8", { fatal: true });

function decodeLine(parts: readonly Buffer[]): string {
  try {
    return decoder.decode(parts.length === 1 ? parts[0] : Buffer.concat(parts)).trim();
  } catch {
    throw new ProgramProtocolError("sent a line that is not UTF-8");
  }
}

/** Splits a byte stream into messages. An unterminated last line is from a crash in mid-write, and is never parsed. */
export class MessageParser {
  #parts: Buffer[] = [];
  #byteCount = 0;

  /** Yields the messages that `chunk` completes. Throws `ProgramProtocolError`. */
  *parseChunk(chunk: Buffer): Generator<ProgramMessage> {
    for (let start = 0; start < chunk.length;) {
      const end = chunk.indexOf(LINE_FEED, start);
      const part = chunk.subarray(start, end === -1 ? undefined : end);
      if ((this.#byteCount += part.length) > MAX_LINE_BYTES)
        throw new ProgramProtocolError(`sent a line that is longer than the limit of ${MAX_LINE_BYTES / MIB} MiB`);
      if (this.#parts.push(part) > MAX_PART_COUNT) this.#parts = [Buffer.concat(this.#parts)];
      if (end === -1) return;
      const line = decodeLine(this.#parts);
      [this.#parts, this.#byteCount, start] = [[], 0, end + 1];
      if (line !== "") yield parseMessage(line);
    }
  }
}
