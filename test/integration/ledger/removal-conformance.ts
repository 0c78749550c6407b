// The part of the conformance suite that covers `trim`, `redact`, `deleteStream` and `purge`.
import { describe, expect, test } from "vitest";
import { decodeCommit, removePayloads } from "../../../src/storage/ledger/chain.ts";
import {
  EMPTY_HEAD,
  getSnapshotStream,
  HistoryTrimmedError,
  LedgerConflictError,
  toHead,
} from "../../../src/storage/ledger/ledger.ts";
import type { Commit, Ledger, PositionRange, Redaction, StoreTask } from "../../../src/storage/ledger/ledger.ts";
import { hasHistory } from "../../../src/storage/ledger/lookups.ts";
import { appendCommits, buildCommit, buildCommits, createPoolName, FORMATS, readCommits } from "./conformance.ts";

/** Removes the payloads at `positions`, which are ascending. */
export function createRedaction(...positions: number[]): Redaction {
  return {
    ranges: positions.map((position): PositionRange => [position, position]),
    rewritePayloads: (commit) => removePayloads(commit, ({ position }) => positions.includes(position)),
  };
}

export function applyRedaction(commits: readonly Commit[], { rewritePayloads }: Redaction) {
  return commits.map((commit) => ({ ...commit, payloads: rewritePayloads(commit) ?? commit.payloads }));
}

/** `setUp` is that of `defineConformanceTests`. */
export function defineRemovalConformanceTests(setUp: () => Promise<() => Promise<Ledger>>) {
  /** Creates a pool whose commits end at positions 2, 3, 6 and 7, and two handles that have both read it. */
  async function createPool(build = buildCommit) {
    const [open, pool] = [await setUp(), createPoolName()];
    const [ledger, other] = [await open(), await open()];
    const commits = buildCommits(EMPTY_HEAD, [[1, 2], [3], [4, undefined, 6], [7]], build);
    for (const commit of commits) await ledger.append(pool, commit);
    expect(await readCommits(other, pool)).toEqual(commits);
    return { open, ledger, other, pool, commits, heads: commits.map(toHead) };
  }

  describe("trim", () => {
    test.for(FORMATS)("of format $format moves the start for every handle, and keeps the rest", async ({ build }) => {
      const { ledger, other, pool, commits, heads } = await createPool(build);
      await ledger.trim(pool, heads[1]!);
      expect([await other.readStart(pool), await other.readHead(pool)]).toEqual([heads[1], heads[3]]);
      for (const after of [0, 2]) {
        await expect(readCommits(other, pool, after)).rejects.toThrow(new HistoryTrimmedError(pool, heads[1]!));
      }
      commits.push(...(await appendCommits(other, pool, [8])));
      expect(await readCommits(ledger, pool, 3)).toEqual(commits.slice(2));
      expect([await hasHistory(other, pool, heads[0]!), await hasHistory(other, pool, heads[1]!)]).toEqual([
        false,
        true,
      ]);
      expect(await other.listPools()).toEqual([pool]);
    });

    test("is idempotent, and never moves the start backwards", async () => {
      const { ledger, other, pool, commits, heads } = await createPool();
      for (const start of [heads[0]!, heads[2]!, heads[2]!, heads[1]!, EMPTY_HEAD]) await ledger.trim(pool, start);
      expect(await other.readStart(pool)).toEqual(heads[2]);
      expect(await readCommits(other, pool, 6)).toEqual(commits.slice(3));
    });

    test.for(FORMATS)("of an empty stream sets where its first commit of format $format goes", async ({ build }) => {
      const [open, pool] = [await setUp(), createPoolName()];
      const [ledger, other] = [await open(), await open()];
      const start = { position: 5_000, hash: "a".repeat(64) };
      await ledger.trim(pool, start);
      expect([await other.readStart(pool), await other.readHead(pool)]).toEqual([start, start]);
      expect(await readCommits(other, pool, start.position)).toEqual([]);
      await expect(readCommits(other, pool)).rejects.toThrow(HistoryTrimmedError);
      await expect(other.append(pool, build(EMPTY_HEAD, 1))).rejects.toThrow(LedgerConflictError);
      const commit = build(start, 1, 2);
      await other.append(pool, commit);
      expect(await readCommits(ledger, pool, start.position)).toEqual([commit]);
      expect(await ledger.readHead(pool)).toEqual(toHead(commit));
    });

    test("never leaves a gap in a read that it overtakes", async () => {
      const { ledger, other, pool, commits, heads } = await createPool();
      const received: Commit[] = [];
      try {
        for await (const commit of other.read(pool, 0))
          if (received.push(commit) === 1) await ledger.trim(pool, heads[2]!);
        expect(received).toEqual(commits);
      } catch (error) {
        expect(error).toBeInstanceOf(HistoryTrimmedError);
        expect(received).toEqual(commits.slice(0, received.length));
      }
    });

    test("fails a follower that starts before the start", async () => {
      const { ledger, other, pool, heads } = await createPool();
      await ledger.trim(pool, heads[1]!);
      const follower = other.follow(pool, 2, new AbortController().signal);
      await expect(Array.fromAsync(follower)).rejects.toThrow(HistoryTrimmedError);
    });
  });

  describe("redact", () => {
    test.for(FORMATS)("of format $format removes the selected payloads, and changes no hash", async ({ build }) => {
      const { ledger, other, pool, commits, heads } = await createPool(build);
      const redaction = createRedaction(2, 4, 5, 7);
      await ledger.redact(pool, redaction);
      await ledger.redact(pool, redaction);
      const stored = await readCommits(other, pool);
      expect(stored).toEqual(applyRedaction(commits, redaction));
      const erased = stored.flatMap((commit) => decodeCommit(commit)).filter(({ isErased }) => isErased);
      expect(erased.map(({ position }) => position)).toEqual([2, 4, 7]);
      expect(await other.readHead(pool)).toEqual(heads[3]);
      const appended = await appendCommits(other, pool, [8]);
      expect(await readCommits(ledger, pool, 7)).toEqual(appended);
    });

    test("changes only commits that overlap a range, and ignores positions outside the retained history", async () => {
      const { ledger, other, pool, commits, heads } = await createPool();
      await ledger.trim(pool, heads[0]!);
      const rewritePayloads = (commit: Commit) => removePayloads(commit, () => true);
      await ledger.redact(pool, {
        ranges: [
          [1, 2],
          [5, 5],
          [8, 99],
        ],
        rewritePayloads,
      });
      const redacted = { ...commits[2]!, payloads: rewritePayloads(commits[2]!) };
      expect(await readCommits(other, pool, 2)).toEqual([commits[1], redacted, commits[3]]);
      expect(await other.readStart(pool)).toEqual(heads[0]);
    });

    test("of an unknown stream, or with no range, does nothing", async () => {
      const { ledger, pool, commits } = await createPool();
      await ledger.redact("unknown", createRedaction(1));
      await ledger.redact(pool, createRedaction());
      expect([await ledger.listStreams(), await readCommits(ledger, pool)]).toEqual([[pool], commits]);
    });

    test("loses neither a concurrent append nor a concurrent redaction of the same commit", async () => {
      const { open, ledger, other, pool, commits } = await createPool();
      const writer = await open();
      const [appended] = await Promise.all([
        appendCommits(writer, pool, [8], [9], [10]),
        ledger.redact(pool, createRedaction(1, 4)),
        other.redact(pool, createRedaction(2, 7)),
        ledger.redact(pool, createRedaction(6)),
      ]);
      const expected = applyRedaction([...commits, ...appended], createRedaction(1, 2, 4, 6, 7));
      expect(await readCommits(writer, pool)).toEqual(expected);
    });

    test("works on a snapshot's stream", async () => {
      const { ledger, other, pool, commits } = await createPool();
      const stream = getSnapshotStream(pool, "0007-a");
      const snapshot = await appendCommits(ledger, stream, [1, 2], [3]);
      await ledger.redact(stream, createRedaction(2));
      expect(await readCommits(other, stream)).toEqual(applyRedaction(snapshot, createRedaction(2)));
      expect([await other.listSnapshotIds(pool), await readCommits(other, pool)]).toEqual([["0007-a"], commits]);
    });
  });

  describe("deleteStream", () => {
    test("leaves nothing of a trimmed and redacted pool, whose name can be used again", async () => {
      const { ledger, other, pool, heads } = await createPool();
      const kept = await appendCommits(ledger, `${pool}-kept`, [1]);
      await ledger.trim(pool, heads[0]!);
      await ledger.redact(pool, createRedaction(4));
      await ledger.deleteStream(pool);
      await ledger.deleteStream(pool);
      expect([await other.readHead(pool), await other.readStart(pool)]).toEqual([EMPTY_HEAD, EMPTY_HEAD]);
      expect([await readCommits(other, pool), await other.listStreams()]).toEqual([[], [`${pool}-kept`]]);
      expect(await readCommits(other, `${pool}-kept`)).toEqual(kept);

      await expect(other.append(pool, buildCommit(heads[3]!, 8))).rejects.toThrow(LedgerConflictError);
      const commits = await appendCommits(other, pool, ["new"]);
      expect([commits[0]!.position, await readCommits(ledger, pool)]).toEqual([1, commits]);
    });

    test("with a head, deletes only a stream that ends there", async () => {
      const { ledger, other, pool, commits, heads } = await createPool();
      await ledger.deleteStream(pool, { head: heads[2] });
      expect(await readCommits(other, pool)).toEqual(commits);
      await ledger.deleteStream(pool, { head: heads[3] });
      const recreated = await appendCommits(other, pool, ["new"]);
      await ledger.deleteStream(pool, { head: heads[3] });
      expect(await readCommits(other, pool)).toEqual(recreated);
    });

    test("removes one snapshot", async () => {
      const { ledger, other, pool, commits } = await createPool();
      for (const id of ["0003-a", "0007-b"]) await appendCommits(ledger, getSnapshotStream(pool, id), [1], [2]);
      await ledger.deleteStream(getSnapshotStream(pool, "0003-a"));
      expect([await other.listSnapshotIds(pool), await readCommits(other, pool)]).toEqual([["0007-b"], commits]);
    });
  });

  test("a writer and a follower continue across a trim, a redaction and a purge by another handle", async () => {
    const { ledger, other, pool, heads } = await createPool();
    const abortController = new AbortController();
    const follower = other.follow(pool, 7, abortController.signal)[Symbol.asyncIterator]();
    let head = heads[3]!;
    for (const remove of [
      () => ledger.trim(pool, heads[0]!),
      () => ledger.redact(pool, createRedaction(3)),
      () => ledger.purge(),
    ]) {
      const next = follower.next();
      await remove();
      const commit = buildCommit(head, "next");
      await other.append(pool, commit);
      expect((await next).value).toEqual(commit);
      head = commit;
    }
    abortController.abort();
    await follower.return?.();
  });

  test("a purge changes nothing that can be read", async () => {
    const { ledger, other, pool, commits, heads } = await createPool();
    await ledger.trim(pool, heads[0]!);
    await ledger.redact(pool, createRedaction(4));
    await ledger.purge();
    expect(await readCommits(other, pool, 2)).toEqual(applyRedaction(commits.slice(1), createRedaction(4)));
    expect([await other.readStart(pool), await other.readHead(pool)]).toEqual([heads[0], heads[3]]);
  });

  test.for(["trim", "redact", "deleteStream"] as const)(
    "an aborted %s rejects, and the same call completes it and reports its progress",
    async (operation) => {
      const { ledger, other, pool, commits, heads } = await createPool();
      const runTask = (task: StoreTask) =>
        ({
          trim: () => ledger.trim(pool, heads[1]!, task),
          redact: () => ledger.redact(pool, createRedaction(1, 7), task),
          deleteStream: () => ledger.deleteStream(pool, task),
        })[operation]();
      const reason = new Error("aborted");
      await expect(runTask({ signal: AbortSignal.abort(reason) })).rejects.toBe(reason);

      const fractions: number[] = [];
      await runTask({ onProgress: (fraction) => fractions.push(fraction) });
      expect([0, ...fractions]).toEqual([0, ...fractions].sort((a, b) => a - b));
      expect(fractions.at(-1)).toBe(1);
      const expected = {
        trim: commits.slice(2),
        redact: applyRedaction(commits, createRedaction(1, 7)),
        deleteStream: [],
      };
      expect(await readCommits(other, pool, (await other.readStart(pool)).position)).toEqual(expected[operation]);
    },
  );
}
