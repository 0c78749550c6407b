// Several clients of one PostgreSQL server: schema creation, frozen and disconnected clients, and followers.
import type { Socket } from "node:net";
import { describe, expect, onTestFinished, test } from "vitest";
import { systemClock } from "../../../src/platform/clock.ts";
import { EMPTY_HEAD, LedgerConflictError, toHead } from "../../../src/storage/ledger/ledger.ts";
import type { Commit } from "../../../src/storage/ledger/ledger.ts";
import { openPostgresLedger } from "../../support/postgres-ledger.ts";
import {
  formatPostgresUrl,
  getSchema,
  getSharedPostgres,
  HAS_POSTGRES,
  PASSWORD,
} from "../../support/postgres-server.ts";
import { startTcpProxy } from "../../support/tcp-proxy.ts";
import { appendCommits, buildCommit, readCommits } from "./conformance.ts";
import { createRedaction } from "./removal-conformance.ts";

const SYNC_MESSAGE = Buffer.from([0x53, 0, 0, 0, 4]);
/** A frozen client's timers do not fire. */
const FROZEN = { callTimeoutMs: 3_600_000 };

async function createLedger() {
  const server = await getSharedPostgres();
  const [url, proxy] = [server.createUrl(), await startTcpProxy(server.port)];
  const schema = getSchema(url);
  return { server, url, schema, proxy, proxyUrl: formatPostgresUrl([proxy.port], schema) };
}

describe.runIf(HAS_POSTGRES)("the schema", () => {
  test("is created once by concurrent controllers, whatever the role's default isolation level", async () => {
    const { url } = await createLedger();
    const serializable = `${url}&options=-c%20default_transaction_isolation%3Dserializable`;
    const ledgers = await Promise.all([1, 2, 3, 4].map(() => openPostgresLedger(serializable, { retryTimeoutMs: 0 })));
    const results = await Promise.allSettled(ledgers.map((ledger) => ledger.append("p", buildCommit(EMPTY_HEAD, 1))));
    const reasons = results.flatMap((result) => (result.status === "rejected" ? [result.reason] : []));
    expect(reasons).toEqual(Array(3).fill(new LedgerConflictError("p", EMPTY_HEAD)));
  });

  test("needs only a role that owns it, and can be read by one that may not write", async () => {
    const { server, schema } = await createLedger();
    await server.query(`CREATE ROLE owner LOGIN PASSWORD '${PASSWORD}'`);
    await server.query(`CREATE ROLE auditor LOGIN PASSWORD '${PASSWORD}' IN ROLE pg_read_all_data`);
    const [ownerUrl, auditorUrl] = ["owner", "auditor"].map((user) => formatPostgresUrl([server.port], schema, user));
    await expect(openPostgresLedger(ownerUrl!)).rejects.toThrow("permission denied for database app");
    await server.query(`CREATE SCHEMA ${schema} AUTHORIZATION owner`);
    const commits = await appendCommits(await openPostgresLedger(ownerUrl!), "p", [1]);
    expect(await readCommits(await openPostgresLedger(auditorUrl!, { isReadOnly: true }), "p")).toEqual(commits);
  });

  test("is neither created nor written by a read-only handle", async () => {
    const { url } = await createLedger();
    await expect(openPostgresLedger(url, { isReadOnly: true })).rejects.toMatchObject({ code: "ledger_not_found" });
    await openPostgresLedger(url);
    const reader = await openPostgresLedger(url, { isReadOnly: true });
    for (const call of [() => appendCommits(reader, "p", [1]), () => reader.deleteStream("p"), () => reader.purge()])
      await expect(call()).rejects.toThrow("reading only");
  });

  test("is rejected if it is newer, dropped or another application's, also by an open handle", async () => {
    const { server, url, schema } = await createLedger();
    const ledger = await openPostgresLedger(url);
    await server.query(`UPDATE ${schema}.leasehold_settings SET version = version + 1`);
    const isNewer = { code: "ledger_unsupported", message: expect.stringContaining("newer release") };
    await expect(openPostgresLedger(url)).rejects.toMatchObject(isNewer);
    await expect(ledger.append("p", buildCommit(EMPTY_HEAD, 1))).rejects.toMatchObject(isNewer);
    await server.query(`DROP SCHEMA ${schema} CASCADE`);
    await expect(ledger.readHead("p")).rejects.toMatchObject({ code: "ledger_not_found" });
    await server.query(`CREATE SCHEMA ${schema} AUTHORIZATION app CREATE TABLE streams ()`);
    await expect(openPostgresLedger(url)).rejects.toMatchObject({ code: "ledger_unsupported" });
  });

  test("can be renamed, and then shares nothing with a new one of its former name", async () => {
    const { server, url, schema } = await createLedger();
    const commits = await appendCommits(await openPostgresLedger(url), "p", [1]);
    await server.query(`ALTER SCHEMA ${schema} RENAME TO ${schema}_old`);
    const [renamed, created] = [await openPostgresLedger(`${url}_old`), await openPostgresLedger(url)];
    commits.push(...(await appendCommits(renamed, "p", [2])));
    expect([await readCommits(renamed, "p"), await readCommits(created, "p")]).toEqual([commits, []]);
  });

  test("with a deleted row is reported as corrupt at that row", async () => {
    const { server, url, schema } = await createLedger();
    const ledger = await openPostgresLedger(url);
    await appendCommits(ledger, "p", [1], [2], [3]);
    await server.query(`DELETE FROM ${schema}.segment_1 WHERE last = 2`);
    await expect(readCommits(ledger, "p")).rejects.toMatchObject({ code: "ledger_damaged", position: 2 });
  });
});

describe.runIf(HAS_POSTGRES)("a frozen client", () => {
  test.for([
    ["in the middle of its parameters", 300_000, false],
    ["before the protocol's Sync", SYNC_MESSAGE.length, true],
  ] as const)("that stops %s blocks no other append", async ([, withheldBytes, isCommitted]) => {
    const { url, proxy, proxyUrl } = await createLedger();
    const [frozen, other] = [await openPostgresLedger(proxyUrl, FROZEN), await openPostgresLedger(url)];
    const head = await frozen.readHead("p");
    const [commit, chunks] = [buildCommit(head, "x".repeat(600_000)), [] as Buffer[]];
    const withheld = Promise.withResolvers<() => void>();
    proxy.interceptRequests((chunk, server) => {
      const request = Buffer.concat([...chunks, chunk]);
      chunks.push(chunk);
      if (!request.subarray(-SYNC_MESSAGE.length).equals(SYNC_MESSAGE)) return;
      proxy.interceptRequests();
      const resume = () => server.write(request.subarray(-withheldBytes));
      server.write(request.subarray(0, -withheldBytes), () => withheld.resolve(resume));
    });
    const appending = frozen.append("p", commit).catch((error) => error);
    const resume = await withheld.promise;
    await expect.poll(() => other.readHead("p")).toEqual(isCommitted ? toHead(commit) : head);
    const takeover = await appendCommits(other, "p", ["takeover"]);
    resume();
    expect(await appending).toEqual(isCommitted ? undefined : new LedgerConflictError("p", head));
    expect(await readCommits(other, "p")).toEqual(isCommitted ? [commit, ...takeover] : takeover);
  });

  test("that leaves a large result unread blocks no purge", async () => {
    const { server, url, schema, proxy, proxyUrl } = await createLedger();
    const [ledger, frozen] = [await openPostgresLedger(url), await openPostgresLedger(proxyUrl, FROZEN)];
    await appendCommits(ledger, "p", ["x".repeat(12_000_000)], [2]);
    proxy.interceptRequests((chunk, socket) => socket.unpipe().pause().write(chunk));
    void readCommits(frozen, "p").catch(() => {});
    await expect
      .poll(() => server.query("SELECT FROM pg_stat_activity WHERE wait_event = 'ClientWrite'"))
      .toHaveLength(1);
    proxy.interceptRequests();
    await ledger.redact("p", createRedaction(1));
    expect(await ledger.purgeInBackground({})).toBeUndefined();
    expect(await server.query(`SELECT to_regclass('${schema}.segment_1') AS name`)).toEqual([{ name: null }]);
  });

  test("that stops while it creates the schema blocks no other creation", async () => {
    const { url, proxy, proxyUrl } = await createLedger();
    const stopped = Promise.withResolvers<Socket>();
    proxy.interceptRequests((chunk, server, client) => {
      server.write(chunk);
      if (!chunk.includes("$migration$")) return;
      server.unpipe();
      stopped.resolve(client);
    });
    const opening = openPostgresLedger(proxyUrl, FROZEN);
    const client = await stopped.promise;
    const commits = await appendCommits(await openPostgresLedger(url), "p", [1]);
    proxy.interceptRequests();
    client.destroy();
    expect(await readCommits(await opening, "p")).toEqual(commits);
  });
});

describe.runIf(HAS_POSTGRES)("an append", () => {
  test.for([false, true])("whose response is lost is written once (another append follows: %s)", async (isFollowed) => {
    const { url, proxy, proxyUrl } = await createLedger();
    const [ledger, other] = [await openPostgresLedger(proxyUrl), await openPostgresLedger(url)];
    const [commits, sent] = [[buildCommit(EMPTY_HEAD, 1)], Promise.withResolvers<Socket>()];
    proxy.interceptRequests((chunk, server, client) => {
      server.unpipe().write(chunk);
      sent.resolve(client);
    });
    const appending = ledger.append("p", commits[0]!).catch((error) => error);
    await expect.poll(() => readCommits(other, "p")).toEqual(commits);
    if (isFollowed) commits.push(...(await appendCommits(other, "p", [2])));
    proxy.interceptRequests();
    (await sent.promise).destroy();
    expect(await appending).toEqual(isFollowed ? new LedgerConflictError("p", EMPTY_HEAD) : undefined);
    expect(await readCommits(other, "p")).toEqual(commits);
  });

  test("conflicts with an earlier one to the same stream in its group", async () => {
    const ledger = await openPostgresLedger((await createLedger()).url);
    const [head] = await appendCommits(ledger, "p", [1]);
    const commits = [buildCommit(head!, 2), buildCommit(head!, 2, 3)];
    const appends = [ledger.append("q", head!), ...commits.map((commit) => ledger.append("p", commit))];
    const results = await Promise.allSettled([ledger.append("r", head!), ...appends]);
    expect(results.map(({ status }) => status)).toEqual(["fulfilled", "fulfilled", "fulfilled", "rejected"]);
    expect(await readCommits(ledger, "p")).toEqual([head, commits[0]]);
  });

  test("shares its transaction with those of other pools, and its conflict affects none of them", async () => {
    const { server, url, schema } = await createLedger();
    const ledger = await openPostgresLedger(url);
    const pools = Array.from({ length: 40 }, (_, index) => `p${index}`);
    const stale = { position: 1, hash: "0".repeat(64) };
    const commits = pools.map((pool, index) => buildCommit(index === 7 ? stale : EMPTY_HEAD, pool));
    const results = await Promise.allSettled(pools.map((pool, index) => ledger.append(pool, commits[index]!)));
    expect(pools.filter((_, index) => results[index]!.status === "rejected")).toEqual(["p7"]);
    const stored = await Promise.all(pools.map((pool) => readCommits(ledger, pool)));
    expect(stored.flat()).toEqual(commits.toSpliced(7, 1));
    expect(await server.query(`SELECT DISTINCT xmin::text FROM ${schema}.segment_1`)).toHaveLength(2);
  });
});

test.runIf(HAS_POSTGRES)(
  "idle followers share one periodic query, and a notification wakes one without it",
  async () => {
    const { url, proxy, proxyUrl } = await createLedger();
    const checks = new Set<() => void>();
    const setTimer = (delayMs: number, callback: () => void) =>
      delayMs === 1_000
        ? (checks.add(callback), () => checks.delete(callback))
        : systemClock.setTimer(delayMs, callback);
    // Their hosts differ, so the handles do not signal each other within this process.
    const [writer, reader] = [
      await openPostgresLedger(url),
      await openPostgresLedger(proxyUrl, { clock: { ...systemClock, setTimer } }),
    ];
    const [calls, received, stop] = [[] as string[], [] as Commit[], new AbortController()];
    onTestFinished(() => stop.abort());
    proxy.interceptRequests((chunk, server) => {
      calls.push(...(/(?<=CALL "\w+"\.)\w+/.exec(chunk.toString()) ?? []));
      server.write(chunk);
    });
    const pools = Array.from({ length: 20 }, (_, index) => `p${index}`);
    for (const pool of pools) await appendCommits(writer, pool, [1]);
    for (const pool of pools)
      void (async () => {
        for await (const commit of reader.follow(pool, 0, stop.signal)) received.push(commit);
      })();
    await expect.poll(() => received).toHaveLength(pools.length);
    calls.length = received.length = 0;

    const commits = [...(await appendCommits(writer, "p3", [2])), ...(await appendCommits(writer, "p4", [2]))];
    reader.notifyAppend("p2", 1);
    reader.notifyAppend("p3", 2);
    await expect.poll(() => received).toEqual(commits.slice(0, 1));
    await expect.poll(() => checks.size).toBe(1);
    [...checks][0]!();
    await expect.poll(() => received).toEqual(commits);
    expect(calls).toEqual(["read_batch", "read_heads", "read_batch"]);
  },
);
