// Stores a projection's checkpoint in one file, in V8's serialization format, which preserves `Map`, `Set`, `Date` and
// `BigInt`.
import { hash, randomUUID } from "node:crypto";
import { mkdir, readFile, rename, rm, writeFile } from "node:fs/promises";
import { dirname } from "node:path";
import { deserialize, serialize } from "node:v8";
import { checkSerializable } from "./checkpoint-state.ts";
import type { ProjectionCheckpoint, Snapshot } from "./projection.ts";
import { createInputError } from "../rpc/arguments.ts";

const FILE_MAGIC = Buffer.from("leasehold projection\n");
const DIGEST_BYTES = 32;

async function readFileOrEmpty(path: string): Promise<Buffer> {
  try {
    return await readFile(path);
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code === "ENOENT") return Buffer.alloc(0);
    throw error;
  }
}

export function createFileCheckpoint<State>(path: string): ProjectionCheckpoint<State> {
  return {
    async load() {
      const bytes = await readFileOrEmpty(path);
      // A corrupt checkpoint is rebuilt, but an unrelated file at a mistyped `path` must not be overwritten.
      if (!bytes.subarray(0, FILE_MAGIC.length).equals(FILE_MAGIC.subarray(0, bytes.length))) {
        throw createInputError(`checkpoint: ${path} is not a checkpoint file; use another path, or delete it`);
      }
      const body = bytes.subarray(FILE_MAGIC.length + DIGEST_BYTES);
      const isIntact = hash("sha256", body, "buffer").equals(
        bytes.subarray(FILE_MAGIC.length, FILE_MAGIC.length + DIGEST_BYTES),
      );
      return isIntact ? (deserialize(body) as Snapshot<State>) : undefined;
    },
    async save(snapshot) {
      checkSerializable(snapshot.state);
      const body = serialize(snapshot);
      const temporaryPath = `${path}.${randomUUID()}`;
      await mkdir(dirname(path), { recursive: true });
      try {
        await writeFile(temporaryPath, [FILE_MAGIC, hash("sha256", body, "buffer"), body], {
          mode: 0o600,
          flush: true,
        });
        await rename(temporaryPath, path);
      } finally {
        await rm(temporaryPath, { force: true });
      }
    },
  };
}
