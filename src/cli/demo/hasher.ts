// The demo's member: it hashes one of this package's files.
import { createHash } from "node:crypto";
import { readFile } from "node:fs/promises";
import { resolve } from "node:path";
import { setTimeout } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import type { ExecutionLease } from "../../sdk/member/lease.ts";

export const PACKAGE_DIR = fileURLToPath(new URL("../../../..", import.meta.url));

/** Hashing alone finishes too quickly for the queue to be observed. */
export const PAUSE_MS = 700;

export default {
  async work({ input, signal }: ExecutionLease<{ file?: unknown } | undefined>): Promise<object> {
    const file = input?.file;
    if (typeof file !== "string") throw new Error('the input must name a file, as in {"file":"package.json"}');
    const content = await readFile(resolve(PACKAGE_DIR, file), { signal });
    await setTimeout(PAUSE_MS, undefined, { signal });
    return { file, bytes: content.length, sha256: createHash("sha256").update(content).digest("hex") };
  },
};
