import { readFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

export const ROOT = fileURLToPath(new URL("../..", import.meta.url));
export const CODE_BLOCK = /^```(\w*)\n([^]*?)^```$/gm;

/** `path` is relative to the repository's root. */
export const readPage = (path: string) => readFileSync(join(ROOT, path), "utf8");

/** `fileName` is set where the block's first line is a comment that has only a file name. */
export function listCodeBlocks(markdown: string) {
  return [...markdown.matchAll(CODE_BLOCK)].map(([, language, code]) => ({
    language: language!,
    code: code!,
    fileName: /^(?:\/\/|#) ([\w/-]+\.\w+)\n/.exec(code!)?.[1],
  }));
}
