import { copyFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { connect } from "leasehold";
import type { Pool } from "leasehold";
import { poolEvent } from "leasehold/events";
import { describe, expect, onTestFinished, test } from "vitest";
import { startCluster } from "../../support/cluster.ts";
import { createSubmission } from "../../support/gated-work.ts";
import { startNatsProxy } from "../../support/nats-proxy.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";
import { keepLedgerInFile } from "../../support/test-ledger.ts";
import { listPositionsUpTo, submitMany } from "./history.ts";

const listExecutionIds = (events: { data: object }[]) => events.map(({ data }) => (data as any).executionId);
const QUEUED_FILTER = { types: ["ExecutionQueued"] } as const;

/** Reads in the background until the test ends. */
function startFollowing(pool: Pool, options: Parameters<Pool["events"]>[0] = {}) {
  const abortController = new AbortController();
  const received: any[] = [];
  const ended = (async () => {
    for await (const event of pool.events({ ...options, follow: true, signal: abortController.signal }))
      received.push(event);
  })();
  ended.catch(() => {});
  onTestFinished(() => abortController.abort());
  return { received, ended, stop: () => abortController.abort() };
}

describe("reading", () => {
  test("ends at the head that it first read, although its last page has later events", async () => {
    const { pool } = await startRig();
    const submit = () =>
      Promise.all(Array.from({ length: 1_200 }, () => pool.submit({ tenantId: "a", pipeline: "p" })));
    await submit();
    const { position: head } = await pool.info();
    const positions = [];
    for await (const { position } of pool.events()) if (positions.push(position) === 1) await submit();
    expect(positions).toEqual(listPositionsUpTo(head));
  });

  test("filters by type, tenant and time, and gives payloads only when asked", async () => {
    const { pool, startMember, connection } = await startRig();
    await startMember({ work: ({ input }) => input.n * 2 });
    for (const [n, tenantId] of ["a", "b", "a", "a.b"].entries()) {
      await pool.result(await pool.submit({ ...createSubmission(`e${n}`, tenantId), input: { n } }));
    }

    const all = await readAllEvents(pool);
    expect(all.map(({ position }) => position)).toEqual(listPositionsUpTo(all.length));
    expect(all.filter((event) => "payload" in event)).toEqual([]);
    const withPayloads = await readAllEvents(pool, { payloads: true });
    expect(withPayloads.map((event) => poolEvent.parse(event))).toEqual(withPayloads);
    expect(await readAllEvents(pool, { types: ["LeaseReleased"], tenantId: "a", payloads: true })).toMatchObject([
      { data: { executionId: "e0" }, payload: { output: 0 } },
      { data: { executionId: "e2" }, payload: { output: 4 } },
    ]);
    expect(await readAllEvents(pool, { types: [] })).toEqual([]);
    for (const { at } of all) {
      expect(await readAllEvents(pool, { since: at })).toEqual(all.filter((event) => event.at >= at));
      expect(await readAllEvents(pool, { until: new Date(at) })).toEqual(all.filter((event) => event.at < at));
    }
    for (const [index, { cursor }] of all.entries()) {
      expect(await readAllEvents(pool, { after: cursor })).toEqual(all.slice(index + 1));
    }

    const tenant = await connect({ ...connection, tenantId: "a" });
    onTestFinished(() => tenant.close());
    expect(await readAllEvents(tenant.pool("etl"))).toEqual(all.filter(({ data }) => (data as any).tenantId === "a"));
    await expect(readAllEvents(tenant.pool("etl"), { tenantId: "b" })).rejects.toMatchObject({ code: "forbidden" });
  });

  test("continues past pages in which nothing matches, and pages that one event fills", async () => {
    const { pool } = await startRig();
    const input = "x".repeat(500_000);
    await submitMany(pool, 6, { input });
    await pool.submit(createSubmission("last", "rare"));
    expect(listExecutionIds(await readAllEvents(pool, { tenantId: "rare" }))).toEqual(["last"]);
    const large = await readAllEvents(pool, { ...QUEUED_FILTER, tenantId: "acme", payloads: true });
    expect(large.map(({ payload }) => payload!.input === input)).toEqual(Array(6).fill(true));
  });

  test("ends, though the pool grows faster than it is read", async () => {
    const { pool } = await startRig();
    await submitMany(pool, 1_500);
    let count = 0;
    for await (const { position } of pool.events()) {
      if (position % 1_000 === 0) await submitMany(pool, 1_100);
      count += 1;
    }
    expect(count).toBeGreaterThan(1_500);
    expect(count).toBeLessThan((await readAllEvents(pool)).length);
  });

  test("names the invalid option", async () => {
    const { pool, client } = await startRig();
    const invalidOptions = {
      after: "17",
      since: "yesterday",
      until: new Date(NaN),
      types: ["LeaseGrant"],
      tenant: "a",
    };
    for (const [name, value] of Object.entries(invalidOptions)) {
      await expect(readAllEvents(pool, { [name]: value })).rejects.toMatchObject({
        code: "invalid_request",
        message: expect.stringContaining(name),
      });
    }
    await expect(readAllEvents(client.pool("none"), { follow: true })).rejects.toMatchObject({
      code: "pool_not_found",
    });
  });
});

describe("following", () => {
  test('from "now" misses nothing that is sent after the call, even in the same commit', async () => {
    const { pool } = await startRig();
    for (let round = 0; round < 20; round += 1) {
      const events = pool.events({ ...QUEUED_FILTER, after: "now" });
      await pool.submit(createSubmission(`e${round}`));
      const received = [];
      for await (const event of events) received.push(event);
      expect(listExecutionIds(received)).toEqual([`e${round}`]);
    }
  });

  test("ends without an error at its signal, and at `until` in a pool where nothing happens", async () => {
    const { pool } = await startRig();
    const follower = startFollowing(pool, QUEUED_FILTER);
    await pool.submit(createSubmission("one"));
    await expect.poll(() => listExecutionIds(follower.received)).toEqual(["one"]);
    follower.stop();
    await follower.ended;

    const bounded = startFollowing(pool, { ...QUEUED_FILTER, until: new Date(Date.now() + 200) });
    await bounded.ended;
    expect(listExecutionIds(bounded.received)).toEqual(["one"]);
  });

  test("a slow subscriber catches up during appends and a broker restart, a page at a time", async () => {
    const { pool, broker, startMember } = await startRig();
    const proxy = await startNatsProxy(broker);
    const subscriber = await connect(proxy.connection);
    onTestFinished(() => subscriber.close());
    await submitMany(pool, 2_500);
    const iterator = subscriber.pool("etl").events({ follow: true })[Symbol.asyncIterator]();
    const positions: number[] = [];
    const readUpTo = async (last: number) => {
      while (positions.length < last) positions.push((await iterator.next()).value.position);
    };

    // While it consumes its first page it requests no other, and the pool keeps working.
    await readUpTo(10);
    const requests = proxy.interceptSent(() => true);
    await startMember({ slots: 8, work: () => {} });
    await pool.result(await pool.submit(createSubmission("meanwhile", "zeta")));
    await readUpTo(200);
    expect(requests.kept).toEqual([]);
    requests.stop();

    const pages = proxy.interceptReceived((reply) => reply.result?.runs);
    const caughtUp = readUpTo(2_000);
    await expect.poll(() => pages.kept.length).toBeGreaterThan(0);
    expect(JSON.stringify(pages.kept[0]!.items[0].result.runs).length / 1024).toBeLessThanOrEqual(96);
    await broker.kill();
    pages.stop();
    await broker.start();
    const last = pool.submit(createSubmission("last"));
    await caughtUp;
    await pool.result(await last);
    const { length } = await readAllEvents(pool);
    await readUpTo(length);
    expect(positions).toEqual(listPositionsUpTo(length));
  });

  test("continues after the leader is killed", async () => {
    const cluster = await startCluster("SQLite");
    const { pool } = cluster;
    const leader = await cluster.addLeader();
    await cluster.addController();
    const { received } = startFollowing(pool);
    const submitting = submitMany(pool, 2_000);
    await expect.poll(() => received.length).toBeGreaterThan(10);
    await leader.kill();
    await submitting;
    await pool.submit(createSubmission("last"));
    await expect.poll(() => received.at(-1).data.executionId).toBe("last");
    expect(received).toEqual(await readAllEvents(pool));
  });
});

describe("a replaced ledger", () => {
  const expectedError = { code: "ledger_replaced" };

  test("that is an older backup always causes ledger_replaced, and the projections are rebuilt from it", async () => {
    keepLedgerInFile();
    const { pool, dataDir, stopController, startController } = await startRig();
    const [ledger, backup] = [join(dataDir, "ledger.db"), join(dataDir, "backup.db")];
    await pool.submit(createSubmission("kept"));
    const commonCursor = (await readAllEvents(pool)).at(-1)!.cursor;
    await stopController();
    copyFileSync(ledger, backup);
    await startController();
    for (const id of ["lost-1", "lost-2", "lost-3"]) await pool.submit(createSubmission(id));
    const { cursor } = (await readAllEvents(pool)).at(-1)!;
    const follower = startFollowing(pool, QUEUED_FILTER);
    await expect.poll(() => follower.received).toHaveLength(4);

    await stopController();
    copyFileSync(backup, ledger);
    await startController();
    await expect(follower.ended).rejects.toMatchObject(expectedError);
    // With the head before, at and after the cursor's position.
    for (const id of ["new-1", "new-2", "new-3", "new-4"]) {
      await pool.submit(createSubmission(id));
      for (const follow of [false, true]) {
        await expect(readAllEvents(pool, { after: cursor, follow })).rejects.toMatchObject(expectedError);
      }
    }
    const newIds = ["new-1", "new-2", "new-3", "new-4"];
    expect(listExecutionIds(await readAllEvents(pool, { ...QUEUED_FILTER, after: commonCursor }))).toEqual(newIds);
    expect((await pool.executions()).entries.map(({ executionId }) => executionId)).toEqual(["kept", ...newIds]);
  });

  test("that is empty is distinguished from the old one, before and after the pool is recreated", async () => {
    keepLedgerInFile();
    const { pool, dataDir, stopController, startController } = await startRig();
    const { cursor } = (await readAllEvents(pool))[0]!;
    await stopController();
    rmSync(dataDir, { recursive: true });
    await startController();
    await expect(readAllEvents(pool, { after: cursor })).rejects.toMatchObject(expectedError);
    await pool.configure();
    await expect(readAllEvents(pool, { after: cursor })).rejects.toMatchObject(expectedError);
  });
});
