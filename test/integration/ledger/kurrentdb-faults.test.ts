import { describe, expect, onTestFinished, test } from "vitest";
import type { KurrentDbTiming } from "../../../src/storage/ledger/kurrentdb/kurrentdb-connection.ts";
import { readCommitAt } from "../../../src/storage/ledger/lookups.ts";
import { toHead, LedgerConflictError } from "../../../src/storage/ledger/ledger.ts";
import type { Commit, Ledger } from "../../../src/storage/ledger/ledger.ts";
import { openKurrentDbLedger, startFakeCluster, startFakeKurrentServer } from "../../support/kurrentdb-server.ts";
import type { AppendFault, FakeKurrentServer, ReadFault } from "../../support/fake-kurrentdb-server.ts";
import { appendCommits, buildCommit, readCommits } from "./conformance.ts";

const SHORT_TIMEOUT = { callTimeoutMs: 500 };

const openOnServer = (server: FakeKurrentServer, timing?: KurrentDbTiming) => openKurrentDbLedger(server.url, timing);

/** Starts a server whose pool "p" has one commit. */
async function setUpPool(timing?: KurrentDbTiming) {
  const server = await startFakeKurrentServer();
  const ledger = openOnServer(server, timing);
  const [first] = await appendCommits(ledger, "p", [1]);
  return { server, ledger, first: first!, head: toHead(first!) };
}

function startFollower(ledger: Ledger, after: number) {
  const abortController = new AbortController();
  const commits: Commit[] = [];
  const ended = (async () => {
    for await (const commit of ledger.follow("p", after, abortController.signal)) commits.push(commit);
  })();
  onTestFinished(() => abortController.abort());
  return { commits, abortController, ended };
}

describe("an append", () => {
  test.each<AppendFault>(["lose_reply", "drop_after_write", "time_out_after_write", "hang"])(
    "is written once despite the fault %s",
    async (fault) => {
      const { server, ledger, first } = await setUpPool(SHORT_TIMEOUT);
      server.faults.appends.push(fault);
      const later = await appendCommits(ledger, "p", [2, 3], [4]);
      expect(server.faults.appends).toEqual([]);
      expect(await readCommits(ledger, "p")).toEqual([first, ...later]);
    },
  );

  test("whose reply is lost conflicts if another controller has appended since", async () => {
    const { server, ledger, head } = await setUpPool();
    server.faults.appends.push("drop_after_write");
    server.onWrite = () => {
      server.onWrite = undefined;
      return appendCommits(openOnServer(server), "p", [3]);
    };
    await expect(ledger.append("p", buildCommit(head, 2))).rejects.toThrow(LedgerConflictError);
    expect(await readCommits(ledger, "p")).toHaveLength(3);
  });

  test("survives the failure of another pool's append on the same connection", async () => {
    const { server, ledger } = await setUpPool();
    await appendCommits(ledger, "q", [1]);
    server.faults.appends.push("hang", "drop_after_write");
    const written = await Promise.all(["p", "q"].map((pool) => appendCommits(ledger, pool, [2])));
    expect([await readCommits(ledger, "p", 1), await readCommits(ledger, "q", 1)]).toEqual(written);
  });

  test("fails while the server stays down, and succeeds after its restart", async () => {
    const { server, ledger, first, head } = await setUpPool({ retryTimeoutMs: 1_000 });
    const commit = buildCommit(head, 2);
    server.stop();
    await expect(ledger.append("p", commit)).rejects.toMatchObject({ code: "ledger_unavailable" });
    await server.start();
    await ledger.append("p", commit);
    expect(await readCommits(ledger, "p")).toEqual([first, commit]);
  });

  test("that hangs ends when the ledger is closed", async () => {
    const { server, ledger, head } = await setUpPool({ callTimeoutMs: 3_600_000 });
    server.faults.appends.push("hang");
    const outcome = ledger.append("p", buildCommit(head, 2)).catch((error) => error.message);
    await expect.poll(() => server.faults.appends).toEqual([]);
    await ledger.close();
    expect(await outcome).toMatch(/was closed/);
  });

  test("conflicts on a backup that has grown to the same position, even if no call saw the restore", async () => {
    const { server, ledger } = await setUpPool();
    const otherServer = await startFakeKurrentServer();
    otherServer.log = server.log.backUp();
    const [lostCommit] = await appendCommits(ledger, "p", [2]);
    const [divergedCommit] = await appendCommits(openOnServer(otherServer), "p", [2]);
    server.stop();
    await server.start(otherServer.log);
    await expect(ledger.append("p", buildCommit(toHead(lostCommit!), 3))).rejects.toThrow(LedgerConflictError);
    expect(await ledger.readHead("p")).toEqual(toHead(divergedCommit!));
  });

  test("that failed as a pool's first leaves no pool behind", async () => {
    const { server } = await setUpPool();
    const ledger = openOnServer(server, { retryTimeoutMs: 0 });
    server.faults.appends.push("drop_after_write");
    await expect(appendCommits(ledger, "q", [1])).rejects.toMatchObject({ code: "ledger_unavailable" });
    expect(server.log.listRecords("leasehold_pools")).toHaveLength(2);
    expect(await ledger.listPools()).toEqual(["p"]);
    await appendCommits(ledger, "q", [1]);
    expect(await ledger.listPools()).toEqual(["p", "q"]);
  });
});

test("the ledger switches from a former leader to the new one, and ignores the stale head", async () => {
  const { server, ledger } = await setUpPool();
  const reader = openOnServer(server);
  await reader.readHead("p");
  const leader = await startFakeKurrentServer();
  leader.log = server.log.backUp();
  server.leader = leader;
  const commits = await appendCommits(ledger, "p", [2]);
  expect(await reader.readHead("p")).toEqual(toHead(commits[0]!));
  const head = toHead(commits[0]!);
  [server.log, server.leader, leader.leader] = [leader.log.backUp(), undefined, server];
  await ledger.append("p", buildCommit(head, 3));
  expect([server, leader].map(({ log }) => log.listRecords("leasehold-p").length)).toEqual([3, 2]);
});

describe("in a cluster of three", () => {
  test("a leader that has not detected its replacement confirms no head", async () => {
    const [oldLeader, next, third] = await startFakeCluster(3);
    const ledger = openOnServer(oldLeader, { retryTimeoutMs: 1_000 });
    await appendCommits(ledger, "p", [1]);
    [next.log, next.leader, third.leader] = [oldLeader.log.backUp(), undefined, next];
    const [commit] = await appendCommits(openOnServer(next), "p", [2]);
    const calls = [ledger.readHead("p"), readCommits(ledger, "p"), ledger.listPools(), ledger.isImporting("p")];
    const failure = { status: "rejected", reason: { code: "ledger_unavailable" } };
    expect(await Promise.allSettled(calls)).toMatchObject(calls.map(() => failure));
    oldLeader.leader = next;
    expect(await ledger.readHead("p")).toEqual(toHead(commit!));
  });

  test("discovery finds the leader, and one follower is enough to confirm it", async () => {
    const [leader, follower, stoppedNode] = await startFakeCluster(3);
    stoppedNode.stop();
    const ledger = openKurrentDbLedger(follower.url.replace("esdb:", "esdb+discover:"));
    const [commit] = await appendCommits(ledger, "p", [1]);
    expect(await ledger.readHead("p")).toEqual(toHead(commit!));
    expect(leader.log.listRecords("leasehold-p")).toHaveLength(1);
  });
});

describe.each<ReadFault["mode"]>(["error", "end", "hang"])("after an %s in the middle of a commit", (how) => {
  test("a read yields each complete commit once", async () => {
    const { server, ledger, first } = await setUpPool(SHORT_TIMEOUT);
    const commits = await appendCommits(ledger, "p", [2, 3, 4], [5]);
    server.faults.reads.push({ mode: how, afterEvents: 2 });
    expect(await readCommits(ledger, "p")).toEqual([first, ...commits]);
    expect(server.faults.reads).toEqual([]);
  });

  test("a follower yields each complete commit once", async () => {
    const { server, ledger } = await setUpPool();
    server.faults.subscriptions.push(...Array(9).fill({ mode: how, afterEvents: 2 }));
    const follower = startFollower(openOnServer(server, SHORT_TIMEOUT), 1);
    await expect.poll(() => server.counts.openSubscriptions).toBe(1);
    const commits = await appendCommits(ledger, "p", [2, 3, 4], [5]);
    await expect.poll(() => follower.commits).toEqual(commits);
    commits.push(...(await appendCommits(ledger, "p", [6, 7, 8])));
    await expect.poll(() => follower.commits).toEqual(commits);
  });
});

describe("a follower", () => {
  test("continues after a restart of the server, and leaks no subscription", async () => {
    const { server, ledger } = await setUpPool();
    const follower = startFollower(openOnServer(server), 1);
    await expect.poll(() => server.counts.openSubscriptions).toBe(1);
    server.stop();
    await server.start();
    const commits = await appendCommits(ledger, "p", [2, 3]);
    await expect.poll(() => follower.commits).toEqual(commits);
    follower.abortController.abort();
    await follower.ended;
    await expect.poll(() => server.counts.openSubscriptions).toBe(0);
  });

  test("stops on its signal while a read hangs", async () => {
    const { server } = await setUpPool();
    server.faults.reads.push({ mode: "hang", afterEvents: 0 });
    const follower = startFollower(openOnServer(server, { callTimeoutMs: 3_600_000 }), 0);
    await expect.poll(() => server.faults.reads).toEqual([]);
    follower.abortController.abort();
    await follower.ended;
    expect(follower.commits).toEqual([]);
  });

  test("that does not read applies backpressure to the server", async () => {
    const { server, ledger } = await setUpPool();
    const abortController = new AbortController();
    const follower = openOnServer(server, { callTimeoutMs: 3_600_000 }).follow("p", 1, abortController.signal);
    const next = follower.next();
    await expect.poll(() => server.counts.openSubscriptions).toBe(1);
    const commits = await appendCommits(ledger, "p", ...Array(200).fill(["x".repeat(100_000)]));
    expect((await next).value).toEqual(commits[0]);
    expect(server.counts.bytesRead).toBeLessThan(70 * 100_000);
    for (const commit of commits.slice(1)) expect((await follower.next()).value).toEqual(commit);
    await follower.return(undefined);
  });
});

describe("each frequent operation is one small call:", () => {
  test("an append after its own", async () => {
    const { server, ledger, head } = await setUpPool();
    const countsBefore = { ...server.counts };
    await ledger.append("p", buildCommit(head, 2));
    expect(server.counts).toEqual({ ...countsBefore, appends: countsBefore.appends + 1 });
  });

  test("a read of the head, however large the last event", async () => {
    const { server, ledger } = await setUpPool();
    const [commit] = await appendCommits(ledger, "p", ["x".repeat(500_000)]);
    const countsBefore = { ...server.counts };
    expect(await ledger.readHead("p")).toEqual(toHead(commit!));
    expect(server.counts).toEqual({ ...countsBefore, reads: countsBefore.reads + 1 });
  });

  test("a read of one commit from a long history", async () => {
    const { server, ledger } = await setUpPool();
    const commits = await appendCommits(ledger, "p", [2], Array(1_000).fill(1));
    const countsBefore = { ...server.counts };
    expect(await readCommitAt(ledger, "p", 2)).toEqual(commits[0]);
    expect(server.counts.reads).toBe(countsBefore.reads + 1);
    expect(server.counts.bytesRead - countsBefore.bytesRead).toBeLessThan(10_000);
  });

  test("or two, a read that starts anywhere in a large commit", async () => {
    const { server, ledger } = await setUpPool();
    const [commit] = await appendCommits(ledger, "p", Array(200).fill(1), Array(200).fill(1));
    for (const position of [2, 3, 100, 201]) {
      const readCount = server.counts.reads;
      expect(await readCommitAt(ledger, "p", position)).toEqual(commit);
      expect(server.counts.reads).toBe(readCount + 2);
    }
  });

  test("a read of the list of pools", async () => {
    const { server, ledger } = await setUpPool();
    await ledger.listPools();
    const countsBefore = { ...server.counts };
    expect(await ledger.listPools()).toEqual(["p"]);
    expect(server.counts).toEqual({ ...countsBefore, reads: countsBefore.reads + 1 });
  });
});
