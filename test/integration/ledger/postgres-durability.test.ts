// Server settings, replicas and promotions, under which a commit could be acknowledged or read before it is durable.
import { describe, expect, test } from "vitest";
import { EMPTY_HEAD, LedgerConflictError, toHead } from "../../../src/storage/ledger/ledger.ts";
import { openPostgresLedger } from "../../support/postgres-ledger.ts";
import { formatPostgresUrl, getSchema, HAS_POSTGRES, startPostgres } from "../../support/postgres-server.ts";
import { appendCommits, buildCommit, readCommits } from "./conformance.ts";

const WAITING = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'";

describe.runIf(HAS_POSTGRES)("on PostgreSQL", () => {
  test("an acknowledged commit survives a crash despite synchronous_commit = off, and fsync = off is rejected", async () => {
    const server = await startPostgres(["synchronous_commit = off", "wal_writer_delay = 10s"]);
    const url = server.createUrl();
    const ledger = await openPostgresLedger(url);
    const commits = await appendCommits(ledger, "p", [1], [2], [3]);
    await server.crash();
    const reading = readCommits(ledger, "p");
    await server.start();
    expect(await reading).toEqual(commits);

    await server.changeSetting("fsync", "off");
    await expect(appendCommits(ledger, "p", [4])).rejects.toThrow("fsync is off");
    await expect(openPostgresLedger(server.createUrl())).rejects.toThrow("fsync is off");
    expect(await readCommits(await openPostgresLedger(url, { isReadOnly: true }), "p")).toEqual(commits);
  });

  test("a commit is neither acknowledged nor read until the synchronous replica has it", async () => {
    const primary = await startPostgres(["synchronous_commit = local", "client_min_messages = error"]);
    const [replica, url] = [await startPostgres([], primary), primary.createUrl()];
    const schema = getSchema(url);
    const ledger = await openPostgresLedger(formatPostgresUrl([replica.port, primary.port], schema), {
      callTimeoutMs: 60_000,
      retryTimeoutMs: 60_000,
    });
    const withoutRetries = await openPostgresLedger(`${url}&application_name=cancelled`, {
      callTimeoutMs: 60_000,
      retryTimeoutMs: 0,
    });
    await expect(openPostgresLedger(formatPostgresUrl([replica.port], schema), { retryTimeoutMs: 0 })).rejects.toThrow(
      "hot standby",
    );
    await primary.changeSetting("synchronous_standby_names", "*");
    await expect.poll(() => primary.query("SELECT FROM pg_stat_replication WHERE sync_state = 'sync'")).toHaveLength(1);
    const commits = await appendCommits(ledger, "p", [1]);
    await replica.crash();

    const commit = buildCommit(commits[0]!, 2);
    const cancelWait = () =>
      primary.query(`SELECT pg_cancel_backend(pid) ${WAITING} AND application_name = 'cancelled'`);
    // The first call makes the commit visible on the primary. The second is its retry, which writes nothing.
    for (const call of [
      () => withoutRetries.append("p", commit),
      () => withoutRetries.append("p", commit),
      () => withoutRetries.readHead("p"),
      () => readCommits(withoutRetries, "p"),
    ]) {
      const outcome = call().catch((error) => error.message);
      await expect.poll(cancelWait).toHaveLength(1);
      expect(await outcome).toMatch(/did not confirm a commit/);
    }
    expect(await primary.query(`SELECT FROM ${schema}.segment_1`)).toHaveLength(2);

    const appending = ledger.append("p", commit);
    await expect.poll(() => primary.query(`SELECT ${WAITING} AND query ~ 'append_commits'`)).toHaveLength(1);
    await replica.start();
    await appending;
    await primary.crash();
    await replica.query("ALTER SYSTEM RESET synchronous_standby_names");
    await replica.query("SELECT pg_promote()");
    commits.push(commit, ...(await appendCommits(ledger, "p", [3])));
    expect(await readCommits(ledger, "p")).toEqual(commits);
  });

  test("a former primary answers nothing, keeps no abandoned call, and is left for the promoted replica", async () => {
    const primary = await startPostgres();
    const schema = getSchema(primary.createUrl());
    await openPostgresLedger(formatPostgresUrl([primary.port], schema));
    const replica = await startPostgres([], primary);
    const [both, oldUrl] = [[primary.port, replica.port], [primary.port]].map((each) =>
      formatPostgresUrl(each, schema),
    );
    const ledger = await openPostgresLedger(both!, { callTimeoutMs: 500 });
    const oldLedger = await openPostgresLedger(oldUrl!, { callTimeoutMs: 60_000 });
    await replica.query("SELECT pg_promote()");
    // The replica was asynchronous, so it lacks this commit.
    const [lost] = await appendCommits(oldLedger, "p", ["lost"]);
    await primary.changeSetting("synchronous_standby_names", "*");
    // A removal has a long timeout, so it must not wait for that.
    const deleting = ledger.deleteStream("other");
    await expect.poll(() => ledger.readHead("p")).toEqual(EMPTY_HEAD);
    await deleting;
    await expect.poll(() => primary.query(`SELECT ${WAITING}`)).toEqual([]);

    await appendCommits(ledger, "p", ["kept"]);
    await expect(ledger.append("p", buildCommit(lost!, 2))).rejects.toThrow(
      new LedgerConflictError("p", toHead(lost!)),
    );
  });
});
