// What is particular to removals on KurrentDB: archives, markers, crashes between their writes, and scavenges.
import { describe, expect, test } from "vitest";
import { EMPTY_HEAD, getSnapshotStream, LedgerConflictError, toHead } from "../../../src/storage/ledger/ledger.ts";
import type { Commit, Ledger } from "../../../src/storage/ledger/ledger.ts";
import type { FakeKurrentServer } from "../../support/fake-kurrentdb-server.ts";
import {
  createKurrentdbUrl,
  openKurrentDbLedger,
  startFakeCluster,
  startFakeKurrentServer,
} from "../../support/kurrentdb-server.ts";
import { SeededRandom } from "../../simulation/environment/seeded-random.ts";
import { appendCommits, buildCommit, buildCommits, readCommits } from "./conformance.ts";
import { applyRedaction, createRedaction } from "./removal-conformance.ts";

const openWithSmallArchives = (url: string) => openKurrentDbLedger(url, { archiveEvents: 4 });
const readRetained = async (ledger: Ledger) => readCommits(ledger, "p", (await ledger.readStart("p")).position);

/** Appends commits of two events to pool "p". The input at position N is `secret-N`. */
async function appendSecrets(ledger: Ledger, commitCount: number) {
  const { position } = await ledger.readHead("p");
  const createBatch = (_: unknown, index: number) => [1, 2].map((offset) => `secret-${position + 2 * index + offset}`);
  return appendCommits(ledger, "p", ...Array.from({ length: commitCount }, createBatch));
}

/** The positions whose input is in the node's files, once for each copy. */
function listStoredSecrets(server: FakeKurrentServer) {
  const matches = server.readFiles().matchAll(/secret-(\d+)/g);
  return Array.from(matches, ([, position]) => Number(position)).sort((a, b) => a - b);
}

function countArchivedRecords({ log }: FakeKurrentServer) {
  const archives = log.listStreams().filter((stream) => stream.startsWith("leasehold_archive-"));
  return archives.flatMap((stream) => log.listRecords(stream)).filter(({ type }) => type === "ExecutionQueued").length;
}

describe("after a crash at any write", () => {
  const redaction = createRedaction(2, 7, 10);
  test.for([
    {
      operation: "redact",
      remove: (ledger: Ledger) => ledger.redact("p", redaction),
      retainedSecrets: [3, 4, 5, 6, 8, 9],
    },
    {
      operation: "trim",
      remove: (ledger: Ledger, commits: Commit[]) => ledger.trim("p", commits[2]!),
      retainedSecrets: [7, 8, 9, 10],
    },
    {
      operation: "deleteStream",
      remove: (ledger: Ledger, commits: Commit[]) => ledger.deleteStream("p", { head: toHead(commits[4]!) }),
      retainedSecrets: [],
    },
  ])("of $operation, the stream is usable and a second call completes it", async ({ remove, retainedSecrets }) => {
    const setUpServer = await startFakeKurrentServer();
    const setUpLedger = openWithSmallArchives(setUpServer.url);
    const commits = await appendSecrets(setUpLedger, 5);
    await setUpLedger.redact("p", createRedaction(1));
    let writeCount = 0;
    for (let hasCrashed = true; hasCrashed;) {
      const server = await startFakeKurrentServer();
      server.log = setUpServer.log.backUp();
      const [crashing, survivor] = [openWithSmallArchives(server.url), openWithSmallArchives(server.url)];
      await readRetained(survivor);
      let remainingWrites = (writeCount += 1);
      server.onWrite = () => --remainingWrites === 0 && crashing.close();
      await remove(crashing, commits).catch((error) => expect(error.message).toMatch(/was closed/));
      hasCrashed = remainingWrites === 0;
      server.onWrite = undefined;

      const [start, head] = [await survivor.readStart("p"), await survivor.readHead("p")];
      const expected = commits.filter(({ position }) => position > start.position && position <= head.position);
      expect((await readRetained(survivor)).map(toHead)).toEqual(expected.map(toHead));
      // Every second run appends before the removal is resumed.
      const appended = writeCount % 2 === 0 ? await appendCommits(survivor, "p", ["later"]) : [];
      await remove(survivor, commits);
      await survivor.purge();
      expect(listStoredSecrets(server)).toEqual(retainedSecrets);
      expect(await readCommits(survivor, "p", head.position)).toEqual(appended);
    }
    expect(writeCount).toBeGreaterThan(3);
  });
});

test("a redaction survives the loss of the reply to any write", async () => {
  const server = await startFakeKurrentServer();
  const ledger = openWithSmallArchives(server.url);
  const commits = await appendSecrets(ledger, 3);
  const redaction = createRedaction(1, 6);
  for (let writeCount = 0; server.faults.appends.length === 0; writeCount += 1) {
    const pool = `p${writeCount}`;
    await ledger.append(pool, ...commits);
    server.faults.appends.push(...Array(writeCount), "drop_after_write");
    await ledger.redact(pool, redaction);
    expect(await readCommits(ledger, pool)).toEqual(applyRedaction(commits, redaction));
  }
});

test.for([1, 2, 3])("concurrent removals, appends and reads agree with a model, seed %i", async (seed) => {
  const [random, url] = [new SeededRandom(seed), await createKurrentdbUrl()];
  const [writer, reader, ...removers] = Array.from({ length: 4 }, () => openWithSmallArchives(url));
  const commits = await appendSecrets(writer!, 4);
  const abortController = new AbortController();
  const follower = reader!.follow("p", 8, abortController.signal);
  const removed: number[] = [];
  for (let round = 0; round < 6; round += 1) {
    const next = follower.next();
    const redactions = removers.map(async (remover) => {
      const positions = [random.nextInteger(1, 2 * commits.length - 1), 2 * commits.length - random.nextInteger(0, 1)];
      removed.push(...positions);
      await remover.redact("p", createRedaction(...new Set(positions)));
    });
    const [appended] = await Promise.all([
      appendSecrets(writer!, 1),
      ...redactions,
      round % 2 === 1 && writer!.trim("p", commits[round - 1]!),
    ]);
    commits.push(...appended);
    expect((await next).value).toEqual(appended[0]);
    const start = await reader!.readStart("p");
    const expected = applyRedaction(commits, createRedaction(...removed));
    expect(await readRetained(reader!)).toEqual(expected.slice(start.position / 2));
  }
  abortController.abort();
});

test("a read continues across a redaction of the events that it has not reached", async () => {
  const url = await createKurrentdbUrl();
  const [ledger, reader] = [openKurrentDbLedger(url), openKurrentDbLedger(url)];
  const commits = buildCommits(EMPTY_HEAD, Array(40).fill([1, 2, 3]));
  await ledger.append("p", ...commits);
  const redaction = createRedaction(50, 120);
  const received: Commit[] = [];
  for await (const commit of reader.read("p", 0)) if (received.push(commit) === 1) await ledger.redact("p", redaction);
  expect(received).toEqual(applyRedaction(commits, redaction));
});

test("a redaction copies only the archives that change, and nothing if none does", async () => {
  const server = await startFakeKurrentServer();
  const ledger = openWithSmallArchives(server.url);
  await appendSecrets(ledger, 10);
  const copiedCounts = [];
  for (const position of [12, 12, 6, 16]) {
    await ledger.redact("p", createRedaction(position));
    copiedCounts.push(countArchivedRecords(server));
  }
  expect(copiedCounts).toEqual([12, 12, 16, 20]);
});

test("frequent small redactions are merged into few archives", async () => {
  const server = await startFakeKurrentServer();
  const ledger = openKurrentDbLedger(server.url);
  await ledger.append("p", ...buildCommits(EMPTY_HEAD, Array(16).fill([1])));
  for (let position = 1; position <= 15; position += 1) await ledger.redact("p", createRedaction(position));
  const manifest = JSON.parse(String(Buffer.from(server.log.listRecords("leasehold_manifest-p").at(-1)!.data)));
  expect(manifest.archives.map(({ last }: any) => last)).toEqual([8, 12, 14, 15]);
});

test("a trim is rejected unless it is at the end of a commit of this history, before the head", async () => {
  const ledger = openKurrentDbLedger(await createKurrentdbUrl());
  const commits = await appendSecrets(ledger, 2);
  const [first, last] = commits.map(toHead);
  for (const start of [{ ...first!, position: 1 }, { ...last!, position: 2 }, last!, { ...last!, position: 9 }])
    await expect(ledger.trim("p", start)).rejects.toThrow(LedgerConflictError);
  expect(await readCommits(ledger, "p")).toEqual(commits);
});

test("a removal conflicts on a backup that lacks its record", async () => {
  const server = await startFakeKurrentServer();
  const [ledger, snapshot] = [openKurrentDbLedger(server.url), getSnapshotStream("p", "1")];
  const commits = await appendSecrets(ledger, 2);
  await appendCommits(ledger, snapshot, [1]);
  const backup = server.log.backUp();
  const [record] = await appendSecrets(ledger, 1);
  server.stop();
  await server.start(backup);
  const task = { recordedAt: { pool: "p", head: record! } };
  await expect(ledger.redact("p", createRedaction(1), task)).rejects.toThrow(LedgerConflictError);
  await expect(ledger.trim("p", commits[0]!, task)).rejects.toThrow(LedgerConflictError);
  await expect(ledger.deleteStream(snapshot, task)).rejects.toThrow(LedgerConflictError);
  expect([await readCommits(ledger, "p"), await ledger.listSnapshotIds("p")]).toEqual([commits, ["1"]]);
});

test("a slow deletion or redaction does not affect a pool that was created again meanwhile", async () => {
  const server = await startFakeKurrentServer();
  const [slow, ledger] = [openKurrentDbLedger(server.url), openKurrentDbLedger(server.url)];
  for (const remove of [() => slow.deleteStream("p"), () => slow.redact("p", createRedaction(1))]) {
    const [oldCommit] = await appendSecrets(ledger, 1);
    let recreated: Commit[] = [];
    server.onWrite = async () => {
      server.onWrite = undefined;
      await ledger.deleteStream("p");
      recreated = await appendSecrets(ledger, 3);
    };
    await remove();
    expect([await readCommits(slow, "p"), await slow.listPools()]).toEqual([recreated, ["p"]]);
    await expect(slow.append("p", buildCommit(oldCommit!, 1))).rejects.toThrow(LedgerConflictError);
  }
});

test("the list of snapshots does not grow with the number that were deleted", async () => {
  const server = await startFakeKurrentServer();
  const ledger = openKurrentDbLedger(server.url);
  for (let index = 0; index < 10; index += 1) {
    await appendCommits(ledger, getSnapshotStream("p", String(index)), [1]);
    if (index >= 2) await ledger.deleteStream(getSnapshotStream("p", String(index - 2)));
  }
  const list = "leasehold_snapshots-p";
  expect(await ledger.listSnapshotIds("p")).toEqual(["8", "9"]);
  expect(server.log.listRecords(list).length - server.log.getFirstRevision(list)).toBe(4);
  expect(server.log.listRecords("leasehold_pools")).toEqual([]);
});

describe("a purge", () => {
  async function startSharedCluster() {
    const nodes = await startFakeCluster(3);
    for (const node of nodes) node.log = nodes[0].log;
    const ledger = openKurrentDbLedger(nodes[0].url);
    await appendSecrets(ledger, 1);
    return { nodes, ledger };
  }

  test("removes the bytes from every node, although each has an interrupted scavenge and an old point", async () => {
    const { nodes, ledger } = await startSharedCluster();
    for (const { scavenger, log } of nodes) {
      scavenger.results.push("Stopped");
      scavenger.start(log);
    }
    nodes[0].log.addScavengePoint();
    await ledger.redact("p", createRedaction(2));
    expect(await ledger.purge()).toBeUndefined();
    expect(nodes.map(listStoredSecrets)).toEqual([[1], [1], [1]]);
  });

  test("retries a scavenge that failed, and names a node whose scavenge was stopped", async () => {
    const { nodes, ledger } = await startSharedCluster();
    await ledger.redact("p", createRedaction(2));
    nodes[0].scavenger.results.push("Failed");
    nodes[1].scavenger.results.push("Stopped");
    expect(await ledger.purge()).toMatch(`the scavenge of 127.0.0.1:${nodes[1].port} ended as Stopped;`);
    expect(nodes.map(listStoredSecrets)).toEqual([[1], [1, 1, 2], [1, 1, 2]]);
  });

  test("scavenges no node while one is down, also if gossip no longer lists it", async () => {
    const { nodes, ledger } = await startSharedCluster();
    nodes[2].stop();
    expect(await ledger.purge()).toMatch(`127.0.0.1:${nodes[2].port} is down or catching up;`);
    nodes[0].peers = [nodes[1]];
    const instruction = await openKurrentDbLedger(`${nodes[0].url}&clusterSize=3`).purge();
    expect(instruction).toMatch(/lists only 2 of the cluster's 3 nodes;.* three times on each node/);
    expect(nodes.map(({ scavenger }) => scavenger.runCount)).toEqual([0, 0, 0]);
  });

  test("ends if a node stops during its scavenge", async () => {
    const { nodes, ledger } = await startSharedCluster();
    nodes[1].scavenger.completion = new Promise(() => {});
    const instruction = ledger.purge();
    await expect.poll(() => nodes[1].scavenger.runCount).toBe(1);
    nodes[1].stop();
    expect(await instruction).toMatch(new RegExp(`127.0.0.1:${nodes[1].port} (is down|did not respond)`));
  });

  test("waits for a running scavenge, is shared by the calls that wait, and can be aborted", async () => {
    const server = await startFakeKurrentServer();
    const ledger = openKurrentDbLedger(server.url);
    const completion = Promise.withResolvers<void>();
    server.scavenger.completion = completion.promise;
    await appendSecrets(ledger, 1);
    const abortController = new AbortController();
    const aborted = ledger.purge({ signal: abortController.signal });
    await expect.poll(() => server.scavenger.runCount).toBe(1);
    await ledger.deleteStream("p");
    const purges = [ledger.purge(), ledger.purge(), ledger.purge()];
    abortController.abort(new Error("aborted"));
    await expect(aborted).rejects.toThrow("aborted");
    completion.resolve();
    expect(await Promise.all(purges)).toEqual([undefined, undefined, undefined]);
    expect([listStoredSecrets(server), server.scavenger.runCount]).toEqual([[], 3]);
  });
});
