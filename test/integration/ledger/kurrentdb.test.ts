// Runs on a real server if LEASEHOLD_TEST_ESDB_URL is set, which also checks that the fake server matches it.
import { KurrentDBClient, jsonEvent } from "@kurrent/kurrentdb-client";
import { describe, expect, onTestFinished, test } from "vitest";
import { CommitBuilder } from "../../../src/storage/ledger/commit-builder.ts";
import { toEventRecords } from "../../../src/storage/ledger/event-records.ts";
import { encodeCommit } from "../../../src/storage/ledger/kurrentdb/kurrentdb-event.ts";
import { EMPTY_HEAD, getSnapshotStream, toHead } from "../../../src/storage/ledger/ledger.ts";
import { openLedger } from "../../../src/storage/open-ledger.ts";
import type { OpenLedgerOptions } from "../../../src/storage/open-ledger.ts";
import { systemRandom } from "../../../src/platform/random.ts";
import { createKurrentdbUrl } from "../../support/kurrentdb-server.ts";
import { measureAppend } from "../../support/fake-kurrentdb-log.ts";
import { appendCommits, buildCommit, defineConformanceTests, readCommits } from "./conformance.ts";
import { createRedaction, defineRemovalConformanceTests } from "./removal-conformance.ts";

const CORRUPTION_ERROR = { code: "ledger_damaged" };

async function openHandle(url: string, options?: OpenLedgerOptions) {
  const ledger = await openLedger(url, options);
  onTestFinished(() => ledger.close());
  return ledger;
}

/** Creates pool "p" with events 1 to 5, and an official KurrentDB client for the same server. */
async function createPopulatedPool() {
  const url = await createKurrentdbUrl();
  const [server, prefix] = url.split(/[?&]streamPrefix=/) as [string, string];
  const [ledger, client] = [
    await openHandle(url),
    KurrentDBClient.connectionString(server.replace("esdb", "kurrentdb")),
  ];
  onTestFinished(() => client.dispose());
  const commits = await appendCommits(ledger, "p", [1, undefined], [3], [4, 5]);
  return { url, ledger, client, commits, head: toHead(commits[2]!), stream: `${prefix}-p` };
}

describe("conformance", () => {
  async function setUp() {
    const url = await createKurrentdbUrl();
    return () => openHandle(url);
  }
  defineConformanceTests(setUp);
  defineRemovalConformanceTests(setUp);
});

test("other clients read each event as JSON, with its type and correlation id", async () => {
  const { client, stream, commits } = await createPopulatedPool();
  const readEvents = () => Array.fromAsync(client.readStream(stream), ({ event }) => event);
  // The URL may name a follower, which lags.
  await expect.poll(readEvents).toMatchObject(
    commits.flatMap(toEventRecords).map((event) => ({
      type: "ExecutionQueued",
      isJson: true,
      revision: BigInt(event.position - 1),
      data: { ...JSON.parse(event.body), ...(event.payload && { payload: JSON.parse(event.payload) }) },
      metadata: { $correlationId: "c1", hash: event.hash },
    })),
  );
});

test("ledgers with different prefixes share nothing", async () => {
  const { url, ledger } = await createPopulatedPool();
  const other = await openHandle(`${url}.2`);
  await appendCommits(other, "q", [1]);
  expect([await ledger.listPools(), await other.listPools()]).toEqual([["p"], ["q"]]);
  expect(await other.readHead("p")).toEqual(EMPTY_HEAD);
});

test("a read-only handle rejects writes", async () => {
  const { url, head } = await createPopulatedPool();
  const reader = await openHandle(url, { isReadOnly: true });
  await expect(appendCommits(reader, "p", [6])).rejects.toThrow(/reading only/);
  await expect(reader.deleteStream("p")).rejects.toThrow(/reading only/);
  await expect(reader.purge()).rejects.toThrow(/reading only/);
  await expect(reader.setImporting("p", true)).rejects.toThrow(/reading only/);
  expect(await reader.readHead("p")).toEqual(head);
});

test("a commit over the server's size limit is rejected, and the next one is accepted", async () => {
  const { ledger, head } = await createPopulatedPool();
  const large = ["x".repeat(600_000), "y".repeat(600_000)];
  await expect(appendCommits(ledger, "p", large)).rejects.toThrow(/too large/);
  expect((await appendCommits(ledger, "p", [6]))[0]!.position).toBe(head.position + 1);
});

test("another client's subscription gets each event once across a redaction, and then a marker", async () => {
  const { ledger, client, stream } = await createPopulatedPool();
  const subscription = client.subscribeToStream(stream, { fromRevision: 3n });
  onTestFinished(() => subscription.unsubscribe());
  const received: unknown[] = [];
  subscription.on("data", ({ event }: any) => received.push(event.data.position ?? event.type));
  await expect.poll(() => received).toEqual([5]);
  await ledger.redact("p", createRedaction(3));
  await appendCommits(ledger, "p", [6]);
  await expect.poll(() => received).toEqual([5, 6]);
  await ledger.redact("p", createRedaction(6));
  await appendCommits(ledger, "p", [7]);
  await expect.poll(() => received).toEqual([5, 6, "HeadMarked", 7]);
});

test.each(["c", "c".repeat(256), "é".repeat(128), '"'.repeat(256)])(
  "a commit's size is at least the size that the server counts, case %#",
  (correlationId) => {
    const builder = new CommitBuilder(EMPTY_HEAD, 0, systemRandom);
    const data = { tenantId: "t", executionId: "e", pipeline: "p", executionClass: 1, status: "queued" } as const;
    const payload = JSON.stringify({ input: "é".repeat(250_000) });
    builder.add({ type: "ExecutionQueued", data, payload }, correlationId, { subject: "test" });
    expect(builder.bytes).toBeGreaterThanOrEqual(measureAppend(encodeCommit(builder.seal())));
  },
);

describe("a stream is reported as corrupt when it is", () => {
  type CorruptStream = (client: KurrentDBClient, stream: string) => Promise<unknown>;
  test.each<[string, CorruptStream]>([
    ["truncated at a commit's start", (client, stream) => client.setStreamMetadata(stream, { truncateBefore: 2 })],
    ["truncated to nothing", (client, stream) => client.setStreamMetadata(stream, { truncateBefore: 5 })],
    ["capped by count", (client, stream) => client.setStreamMetadata(stream, { maxCount: 2 })],
    ["deleted", (client, stream) => client.deleteStream(stream)],
    ["tombstoned", (client, stream) => client.tombstoneStream(stream)],
  ])("%s", async (_, corruptStream) => {
    const { url, ledger: writer, client, stream, head } = await createPopulatedPool();
    await corruptStream(client, stream);
    const fresh = await openHandle(url);
    for (const ledger of [writer, fresh]) {
      await expect(readCommits(ledger, "p")).rejects.toMatchObject(CORRUPTION_ERROR);
      const follower = ledger.follow("p", 0, new AbortController().signal)[Symbol.asyncIterator]();
      await expect(follower.next()).rejects.toMatchObject(CORRUPTION_ERROR);
      expect([head, "ledger_damaged"]).toContainEqual(await ledger.readHead("p").catch((error) => error.code));
    }
    for (const expected of [EMPTY_HEAD, head]) {
      await expect(fresh.append("p", buildCommit(expected, 6))).rejects.toMatchObject(CORRUPTION_ERROR);
    }
    expect(await fresh.listPools()).toEqual(["p"]);
  });

  test("truncated past the start that Leasehold recorded", async () => {
    const { url, ledger, client, stream, commits, head } = await createPopulatedPool();
    await ledger.trim("p", commits[0]!);
    await client.setStreamMetadata(stream, { truncateBefore: 3 });
    const fresh = await openHandle(url);
    expect(await fresh.readStart("p")).toEqual(toHead(commits[0]!));
    await expect(readCommits(fresh, "p", 2)).rejects.toThrow(/position 3: the event is missing/);
    await expect(fresh.append("p", buildCommit(head, 6))).rejects.toMatchObject(CORRUPTION_ERROR);
  });

  test("without the manifest that lists its archives", async () => {
    const { url, ledger, client, stream, head } = await createPopulatedPool();
    await ledger.redact("p", createRedaction(1));
    await client.deleteStream(stream.replace(/-p$/, "_manifest-p"));
    const fresh = await openHandle(url);
    await expect(readCommits(fresh, "p")).rejects.toMatchObject(CORRUPTION_ERROR);
    await expect(fresh.append("p", buildCommit(head, 6))).rejects.toMatchObject(CORRUPTION_ERROR);
  });

  test("appended to by another program", async () => {
    const { ledger, client, stream, head } = await createPopulatedPool();
    await client.appendToStream(stream, jsonEvent({ type: "OrderPlaced", data: {} }));
    await expect(ledger.readHead("p")).rejects.toThrow(/position 6: it was not written by Leasehold/);
    await expect(readCommits(ledger, "p")).rejects.toMatchObject(CORRUPTION_ERROR);
    await expect(ledger.append("p", buildCommit(head, 6))).rejects.toMatchObject(CORRUPTION_ERROR);
  });

  test("the list of a pool's snapshots, and was deleted", async () => {
    const { ledger, client, stream } = await createPopulatedPool();
    await appendCommits(ledger, getSnapshotStream("p", "1"), [1]);
    await client.deleteStream(stream.replace(/-p$/, "_snapshots-p"));
    await expect(ledger.listSnapshotIds("p")).rejects.toMatchObject(CORRUPTION_ERROR);
    await expect(appendCommits(ledger, getSnapshotStream("p", "2"), [1])).rejects.toMatchObject(CORRUPTION_ERROR);
  });

  test("the list of pools, and was deleted", async () => {
    const { url, client, stream } = await createPopulatedPool();
    await client.deleteStream(stream.replace(/-p$/, "_pools"));
    await expect((await openHandle(url)).listPools()).rejects.toMatchObject(CORRUPTION_ERROR);
  });
});
