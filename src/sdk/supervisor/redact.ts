// Drivers quote their configuration in errors, and errors reach logs and the ledger.
import { unescape } from "node:querystring";
import { formatFieldPath } from "../../protocol/json.ts";

/** A shorter value is replaced only as a whole word, so that "us" does not match in "status". */
const MIN_EMBEDDED_CHARS = 8;
const WORD_CHARACTER = /[\p{L}\p{N}]/u;

export type Redact = (text: string) => string;

function* listStrings(value: unknown, path: PropertyKey[]): Generator<[string, PropertyKey[]]> {
  if (typeof value === "string") yield [value, path];
  if (typeof value !== "object" || value === null) return;
  for (const [key, each] of Array.isArray(value) ? value.entries() : Object.entries(value)) {
    yield* listStrings(each, [...path, key]);
  }
}

function listEncodings(value: string): string[] {
  const urlPassword = URL.canParse(value) ? new URL(value).password : "";
  const escaped = [JSON.stringify(value).slice(1, -1), encodeURIComponent(Buffer.from(value).toString())];
  // `URL` percent-encodes the password, and a driver decodes it.
  return [value, ...escaped, urlPassword, unescape(urlPassword)].filter((encoding) => encoding.trim() !== "");
}

/** Replaces each string of the startup values by its name, such as `[startupValues.db.password]`. */
export function createRedactor(values: unknown): Redact {
  const secrets = [...listStrings(values, ["startupValues"])]
    .flatMap(([value, path]) =>
      listEncodings(value).map((encoding) => ({ encoding, name: `[${formatFieldPath(path)}]` })),
    )
    .sort((a, b) => b.encoding.length - a.encoding.length);
  return (text) => {
    // Mark first and replace afterwards, so that inserted names are not matched and overlapping values are all removed.
    const names = new Map<number, string>();
    const isHidden = new Uint8Array(text.length);
    for (const { encoding, name } of secrets) {
      for (let index = text.indexOf(encoding); index !== -1; index = text.indexOf(encoding, index + encoding.length)) {
        const end = index + encoding.length;
        if (encoding.length < MIN_EMBEDDED_CHARS && WORD_CHARACTER.test(text.charAt(index - 1) + text.charAt(end)))
          continue;
        if (isHidden[index] === 0) names.set(index, name);
        isHidden.fill(1, index, end);
      }
    }
    if (names.size === 0) return text;
    return text
      .split("")
      .map((unit, index) => names.get(index) ?? (isHidden[index] === 1 ? "" : unit))
      .join("");
  };
}
