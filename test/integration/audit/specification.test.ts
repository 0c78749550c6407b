// Verifies exports with code that follows docs/reference/ledger.md, and imports nothing from the product.
import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";
import { expect, test } from "vitest";
import { createAllEventTypes } from "../../support/all-event-types.ts";
import { formatExportLines } from "../../support/audit-fixtures.ts";
import { createPoolWithRemovals } from "../../support/retained-pool.ts";

const sha256 = (text: string) => createHash("sha256").update(text, "utf8").digest("hex");

function intern(list: string[], value: unknown) {
  const text = JSON.stringify(value);
  if (list.includes(text)) return list.indexOf(text);
  list.push(text);
  return value;
}

function serializeFacts(commit) {
  const [shapes, actors] = [[], []];
  return JSON.stringify(
    commit.flatMap(({ type, at, correlationId, actor, data, requestDigest = null }, index) => [
      intern(shapes, [type, ...Object.keys(data)]),
      Date.parse(at) - (index === 0 ? 0 : Date.parse(commit[index - 1].at)),
      correlationId,
      intern(actors, actor),
      requestDigest,
      ...Object.values(data),
    ]),
  );
}

/** Returns the last hash of the pool's chain, under the key "", and of each snapshot's chain. */
function verifyChains(lines: string[]) {
  const hashes = new Map<string, string>();
  let commit = [];
  for (const line of lines) {
    const { hash, salt, payload, snapshotId = "", ...fields } = JSON.parse(line);
    const { exportHead: _, exportStart, redacted: __, accessRecords: ___, ...event } = fields;
    if (exportStart) hashes.set("", exportStart.split(":")[1]);
    if (payload) expect(sha256(salt + JSON.stringify(payload))).toBe(event.payloadDigest);
    const previousHash = hashes.get(snapshotId) ?? "";
    if (event.format === undefined) {
      expect(sha256(previousHash + JSON.stringify(event))).toBe(hash);
    } else {
      commit.push(event);
      if (!event.endsCommit) continue;
      const facts = serializeFacts(commit);
      const digests = commit.map(({ payloadDigest = "" }) => payloadDigest).join(",");
      expect(sha256([previousHash, commit[0].position, facts, digests].join("\n"))).toBe(hash);
      commit = [];
    }
    hashes.set(snapshotId, hash);
  }
  return Object.fromEntries(hashes);
}

test("an export with every ordinary event type", () => {
  const { history, head } = createAllEventTypes();
  expect(verifyChains(formatExportLines(history))).toEqual({ "": head.hash });
});

test("an export with snapshots and removed payloads", async () => {
  const { pool, trimmed, expired } = await createPoolWithRemovals();
  expect(verifyChains(await pool.exportLines())).toEqual({
    "": pool.driver.head.hash,
    [trimmed.snapshotId]: trimmed.digest,
    [expired.snapshotId]: expired.digest,
  });
});

test("an export of format 1", () => {
  const text = readFileSync(new URL("../../fixtures/first-release/export.jsonl", import.meta.url), "utf8");
  const lines = text.trimEnd().split("\n");
  expect(verifyChains(lines)).toEqual({ "": JSON.parse(lines.at(-1)!).hash });
});
