import { expect, test } from "vitest";
import { systemClock } from "../../../../src/platform/clock.ts";
import { systemRandom } from "../../../../src/platform/random.ts";
import { MAX_COMMIT_BYTES, MAX_CONTENT_BYTES } from "../../../../src/protocol/limits.ts";
import { removePayloads } from "../../../../src/storage/ledger/chain.ts";
import { CommitBuilder } from "../../../../src/storage/ledger/commit-builder.ts";
import { toEventRecords } from "../../../../src/storage/ledger/event-records.ts";
import { EMPTY_HEAD, getSnapshotStream, toHead } from "../../../../src/storage/ledger/ledger.ts";
import { SqliteLedger } from "../../../../src/storage/ledger/sqlite/sqlite-ledger.ts";
import { deleteUnusableSnapshots, findSnapshot, listSnapshots } from "../../../../src/storage/snapshots/find.ts";
import { CorruptSnapshotError } from "../../../../src/storage/snapshots/format.ts";
import { listPayloadPositions, readSnapshot, readSnapshotPayloads } from "../../../../src/storage/snapshots/read.ts";
import { writeSnapshot } from "../../../../src/storage/snapshots/write.ts";

async function createPool() {
  const ledger = new SqliteLedger(":memory:");
  const heads = [EMPTY_HEAD];
  for (let index = 0; index < 5; index++) {
    const builder = new CommitBuilder(heads.at(-1)!, 1_000, systemRandom);
    builder.add({ type: "LeasingResumed", data: { tenantId: null } }, "c", { subject: "controller" });
    const commit = builder.seal();
    await ledger.append("etl", commit);
    heads.push(toHead(commit));
  }
  const options = { ledger, pool: "etl", clock: systemClock, random: systemRandom };
  const write = (head = heads[1]!, content = {}, overrides = {}) => {
    const header = { head, at: 1_000, ledgerId: "L", restores: [{ position: 1, restoreId: "r" }] };
    return writeSnapshot({ ...options, ...overrides }, { header, rows: [], payloads: [], ...content });
  };
  return { ledger, heads, options, write };
}

const rows = Array.from({ length: 3_000 }, (_, index) => ({
  table: index < 2_000 ? "executions" : "usage",
  key: String(index),
  row: { index, padding: "é".repeat(100) },
}));
const payloads = Array.from({ length: 3_000 }, (_, index) => ({
  position: 2 * index + 2,
  tenantId: `tenant-${index % 700}`,
  text:
    index === 2_100
      ? undefined
      : index % 1_000 === 500
        ? `{"input":"${"\\\\".repeat(MAX_CONTENT_BYTES / 2 - 1)}"}`
        : `{"input": [12345678901234567890, "😀,\\"payloads\\":[${index}"]}`,
}));

test("a snapshot returns its rows and its exact payload texts, from commits that every store accepts", async () => {
  const { ledger, write } = await createPool();
  const snapshot = await write(undefined, { rows, payloads });
  const chunks = await Array.fromAsync(readSnapshot(ledger, "etl", snapshot));
  expect(chunks.flatMap((chunk) => chunk.rows)).toEqual(rows);
  expect(chunks.flatMap((chunk) => chunk.payloads)).toEqual(payloads);
  expect(await findSnapshot(ledger, "etl")).toEqual(snapshot);
  for await (const commit of ledger.read(getSnapshotStream("etl", snapshot.snapshotId), 0)) {
    const texts = toEventRecords(commit).map(({ body, hash, payload = "" }) => body + hash + payload);
    expect(Buffer.byteLength(texts.join())).toBeLessThan(0.6 * MAX_COMMIT_BYTES);
  }
});

test("a payload is found by its position until it is redacted, and a redacted snapshot still verifies", async () => {
  const { ledger, write } = await createPool();
  const snapshot = await write(undefined, { rows, payloads });
  const readPayload = async (position: number) => {
    const found = await readSnapshotPayloads(ledger, "etl", snapshot.snapshotId, position);
    return found.find((payload) => payload.position === position)?.text;
  };
  for (const index of [0, 1, 499, 500, 501, 1_400, 2_999])
    expect(await readPayload(payloads[index]!.position)).toBe(payloads[index]!.text);
  for (const position of [1, 3, 1_001, 6_001]) expect(await readPayload(position)).toBeUndefined();

  await ledger.redact(getSnapshotStream("etl", snapshot.snapshotId), {
    ranges: [[1, Number.MAX_SAFE_INTEGER]],
    rewritePayloads: (commit) => removePayloads(commit, ({ data }) => Object(data).tenantId === "tenant-0"),
  });
  expect([await readPayload(2), await readPayload(4)]).toEqual([undefined, payloads[1]!.text]);
  const positions = await Array.fromAsync(listPayloadPositions(ledger, "etl", snapshot));
  expect(positions.flat()).toEqual(payloads.map(({ position }) => position));
});

test("a snapshot with another digest, or with an altered row, is corrupt", async () => {
  const { ledger, write } = await createPool();
  const snapshot = await write(undefined, { rows });
  await expect(Array.fromAsync(readSnapshot(ledger, "etl", { ...snapshot, digest: "0" }))).rejects.toThrow(/digest/);
  async function* read(stream: string, after: number) {
    for await (const commit of ledger.read(stream, after))
      yield { ...commit, facts: commit.facts.replace('"index":1500', '"index":1501') };
  }
  await expect(Array.fromAsync(readSnapshot({ read }, "etl", snapshot))).rejects.toThrow(CorruptSnapshotError);
});

test("incomplete snapshots, and those of another branch or before the start, are skipped and deleted", async () => {
  const { ledger, heads, options, write } = await createPool();
  const [, atStart, latest] = [await write(heads[1]), await write(heads[2]), await write(heads[3])];
  await write({ position: 4, hash: "of a discarded branch" });
  const crashingLedger = { append: ledger.append.bind(ledger), deleteStream: async () => {} };
  function* crash() {
    yield* rows;
    throw new Error("crash");
  }
  await expect(write(heads[5], { rows: crash() }, { ledger: crashingLedger })).rejects.toThrow("crash");
  await ledger.trim("etl", heads[2]!);

  expect(await Array.fromAsync(listSnapshots(ledger, "etl"))).toEqual([latest, atStart]);
  expect(await findSnapshot(ledger, "etl", { maxPosition: 2 })).toEqual(atStart);
  expect(await findSnapshot(ledger, "etl", { isOldestFirst: true })).toEqual(atStart);
  expect(await findSnapshot(ledger, "etl", { maxPosition: 1 })).toBeUndefined();
  expect(await ledger.listSnapshotIds("etl")).toHaveLength(5);
  await deleteUnusableSnapshots(options);
  expect((await ledger.listSnapshotIds("etl")).sort()).toEqual([atStart!.snapshotId, latest!.snapshotId]);
});
