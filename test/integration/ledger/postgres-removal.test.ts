// What removals leave in a PostgreSQL server's files.
import { join } from "node:path";
import { describe, expect, onTestFinished, test } from "vitest";
import { EMPTY_HEAD } from "../../../src/storage/ledger/ledger.ts";
import type { Commit } from "../../../src/storage/ledger/ledger.ts";
import { searchFiles } from "../../support/markers.ts";
import { openPostgresLedger } from "../../support/postgres-ledger.ts";
import { getSchema, getSharedPostgres, HAS_POSTGRES, startPostgres } from "../../support/postgres-server.ts";
import { createSeededRandom } from "../../support/seeded-random.ts";
import { appendCommits, buildCommits, readCommits } from "./conformance.ts";
import { applyRedaction, createRedaction } from "./removal-conformance.ts";

function findMarkers(directory: string, pattern: RegExp) {
  return [...new Set(Object.values(searchFiles(directory, pattern)).flat())].sort();
}

describe.runIf(HAS_POSTGRES)("on PostgreSQL", () => {
  test("a purge clears the tables, and the write-ahead log only where it may, and says what remains", async () => {
    const server = await startPostgres();
    const [url, pattern] = [server.createUrl(), /(gone|kept)-[a-z]+-marker/];
    const ledger = await openPostgresLedger(url);
    const large = (marker: string) => `${marker} `.repeat(5_000);
    const commits = await appendCommits(
      ledger,
      "p",
      ["gone-trimmed-marker"],
      ["gone-small-marker", "kept-small-marker"],
      [large("gone-large-marker"), large("kept-large-marker")],
    );
    await appendCommits(ledger, "deleted", ["gone-deleted-marker"], ["gone-deleted-marker"]);
    await server.query("ANALYZE");
    // An old snapshot keeps VACUUM from removing any row version.
    const session = await server.connect();
    onTestFinished(() => session.end());
    await session.query("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
    await server.query("CHECKPOINT");
    const [tables, kept] = [join(server.dataDirectory, "base"), ["kept-large-marker", "kept-small-marker"]];
    expect(findMarkers(tables, pattern)).toHaveLength(6);

    await ledger.trim("p", commits[0]!);
    await ledger.redact("p", createRedaction(2, 4));
    await ledger.deleteStream("deleted");
    expect(await ledger.purge()).toMatch(/write-ahead log .* grant pg_checkpoint and pg_monitor/);
    await server.query("CHECKPOINT");
    expect(findMarkers(tables, pattern)).toEqual(kept);
    expect(findMarkers(server.dataDirectory, pattern)).toHaveLength(6);

    await server.query("GRANT pg_checkpoint, pg_monitor TO app");
    await server.query("SELECT pg_create_physical_replication_slot('replica')");
    expect(await ledger.purge()).toMatch(/each replica/);
    await server.query("SELECT pg_drop_replication_slot('replica')");
    await server.changeSetting("wal_keep_size", "1GB");
    expect(await ledger.purge()).toMatch(/wal_keep_size/);
    await server.changeSetting("wal_keep_size", "0");
    expect(await ledger.purge()).toBeUndefined();
    expect(findMarkers(server.dataDirectory, pattern)).toEqual(kept);
    expect(server.log).not.toMatch(pattern);
    expect(await readCommits(ledger, "p", 1)).toEqual(applyRedaction(commits.slice(1), createRedaction(2, 4)));
  });

  test("a purge removes the row of an aborted append from a table that has no removed data", async () => {
    const server = await getSharedPostgres();
    const url = server.createUrl();
    const ledger = await openPostgresLedger(url);
    await appendCommits(ledger, "p", ["kept-aborted-marker"]);
    const row = "(1, 2, 2, '', '', convert_to('gone-aborted-marker', 'UTF8'), NULL)";
    await server.query(`BEGIN; INSERT INTO ${getSchema(url)}.active_rows VALUES ${row}; ROLLBACK`);
    const findInTables = async () => {
      await server.query("CHECKPOINT");
      return findMarkers(join(server.dataDirectory, "base"), /(gone|kept)-aborted-marker/);
    };
    expect(await findInTables()).toHaveLength(2);
    await ledger.purge();
    expect(await findInTables()).toEqual(["kept-aborted-marker"]);
  });

  test.for(["segment_1", "active_rows"])("a purge reports a lock on %s, and appends continue", async (relation) => {
    const server = await getSharedPostgres();
    const url = server.createUrl();
    const [ledger, schema, dump] = [
      await openPostgresLedger(url, { lockWaitMs: 200 }),
      getSchema(url),
      await server.connect(),
    ];
    await appendCommits(ledger, "p", [1]);
    await dump.query(`BEGIN; LOCK ${schema}.${relation}, ${schema}.leasehold_settings IN ACCESS SHARE MODE`);
    await ledger.redact("p", createRedaction(1));
    const [manualStep] = await Promise.all([ledger.purge(), appendCommits(ledger, "p", [2], [3], [4])]);
    expect(manualStep).toContain(`has locked the tables of schema "${schema}"`);
    await dump.end();
    await expect.poll(() => ledger.purgeInBackground({})).toBeUndefined();
    expect(await readCommits(ledger, "p")).toHaveLength(4);
  });

  test("a trim frees whole segments without a purge, and frequent purges do not multiply the tables", async () => {
    const server = await getSharedPostgres();
    const url = server.createUrl();
    const ledger = await openPostgresLedger(url, { segmentBytes: 400_000 });
    const listTables = () =>
      server.query(`SELECT FROM pg_tables WHERE schemaname = '${getSchema(url)}' AND tablename ~ '^segment_'`);
    while ((await listTables()).length < 5) await appendCommits(ledger, "p", ["x".repeat(200_000)]);
    const [{ bytes }, head] = [await ledger.measureDiskUse(), await ledger.readHead("p")];
    await appendCommits(ledger, "p", [1]);
    await ledger.trim("p", head);
    expect((await ledger.measureDiskUse()).bytes).toBeLessThan(bytes / 2);
    for (let count = 0; count < 6; count += 1) {
      const [commit] = await appendCommits(ledger, "p", [count]);
      await ledger.redact("p", createRedaction(commit!.position));
      await ledger.purgeInBackground({});
    }
    expect(await listTables()).toHaveLength(2);
  });

  test("a purge keeps a concurrent append to a stream that is trimmed up to its head", async () => {
    const server = await getSharedPostgres();
    const url = server.createUrl();
    const [ledger, session] = [await openPostgresLedger(url), await server.connect()];
    onTestFinished(() => session.end());
    const [head] = await appendCommits(ledger, "p", [1]);
    await appendCommits(ledger, "q", [1]);
    await ledger.trim("p", head!);
    await ledger.purgeInBackground({});
    await ledger.redact("q", createRedaction(1));

    // The append and then the rewrite queue for the row of p's empty extent, which both update.
    await session.query(`BEGIN; SELECT FROM ${getSchema(url)}.extents FOR UPDATE`);
    const listBlockedCalls = () => server.query("SELECT FROM pg_stat_activity WHERE wait_event_type = 'Lock'");
    const appending = appendCommits(ledger, "p", [2]);
    await expect.poll(listBlockedCalls).toHaveLength(1);
    const purging = ledger.purgeInBackground({});
    await expect.poll(listBlockedCalls).toHaveLength(2);
    await session.query("COMMIT");
    const [commits] = await Promise.all([appending, purging]);
    expect(await readCommits(ledger, "p", head!.position)).toEqual(commits);
  });

  test.for([1, 2])("concurrent appends, removals and purges keep exactly the live content (seed %i)", async (seed) => {
    const server = await getSharedPostgres();
    const url = server.createUrl();
    const pools = ["a", "b", "c"];
    const histories = await Promise.all(
      pools.map(async (pool, index) => {
        const random = createSeededRandom(10 * seed + index);
        const ledger = await openPostgresLedger(url, { segmentBytes: 150_000 });
        let [start, commits, count] = [EMPTY_HEAD, [] as Commit[], 0];
        const createInput = () => `marker-${seed}${pool}${(count += 1)}-`.padEnd(random.pick([0, 20_000]));
        for (let step = 0; step < 50; step += 1) {
          const action = commits.length < 3 ? 0 : random.pick([0, 0, 0, 0, 0, 0, 1, 1, 2, 2, 2, 3, 3, 3, 4]);
          if (action === 0) {
            const added = buildCommits(commits.at(-1) ?? start, [[createInput(), createInput()], [createInput()]]);
            await ledger.append(pool, ...added);
            commits.push(...added);
          } else if (action === 1) {
            start = commits.splice(0, random.pick([1, 2])).at(-1)!;
            await ledger.trim(pool, start);
          } else if (action === 2) {
            const redaction = createRedaction(random.pick(commits).position);
            await ledger.redact(pool, redaction);
            commits = applyRedaction(commits, redaction);
          } else if (action === 3) expect(await ledger.purgeInBackground({})).toBeUndefined();
          else {
            await ledger.deleteStream(pool);
            [start, commits] = [EMPTY_HEAD, []];
          }
          expect(await readCommits(ledger, pool, start.position)).toEqual(commits);
        }
        await ledger.purgeInBackground({});
        return commits;
      }),
    );
    await server.query("CHECKPOINT");
    const pattern = new RegExp(`marker-${seed}[a-c]\\d+-`, "g");
    const expected = JSON.stringify(histories).match(pattern)!.sort();
    expect(findMarkers(join(server.dataDirectory, "base"), pattern)).toEqual(expected);
  });
});
