import { connect } from "leasehold";
import { expect, onTestFinished, test } from "vitest";
import { connectPlainClient } from "../../support/plain-nats-client.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";
import { listPositionsUpTo, submitMany } from "./history.ts";

async function connectEventReader(connection) {
  const { requestJson } = await connectPlainClient(connection);
  const readPage = async (fields) => (await requestJson({ correlationId: "1", op: "events", ...fields })).result;
  async function readWholeEvents(filter) {
    const events: any[] = [];
    for (let page; !page || Number(page.cursor.split(":")[1]) < page.head; events.push(...page.events))
      page = await readPage({ ...filter, after: page?.cursor });
    return events;
  }
  return { readPage, readWholeEvents };
}

test("followers of a busy pool get exactly the events that a direct caller gets with their filter", async () => {
  const { pool, startMember, connection } = await startRig();
  const { readWholeEvents } = await connectEventReader(connection);
  await startMember({ slots: 16, work: ({ input }) => input });
  const filters: any[] = [{}, { payloads: true }, { tenantId: "a" }, { tenantId: "b" }, { types: ["LeaseReleased"] }];
  const abortController = new AbortController();
  onTestFinished(() => abortController.abort());
  const followers = [...filters, ...filters].map((filter) => {
    const received: unknown[] = [];
    const ended = (async () => {
      for await (const event of pool.events({ ...filter, follow: true, signal: abortController.signal }))
        received.push(event);
    })();
    return { filter, received, ended };
  });
  for (const tenantId of "ababab") {
    const refs = await submitMany(pool, 150, { tenantId, input: "é".repeat(700) });
    await Promise.all(refs.map((ref) => pool.result(ref)));
  }

  for (const { filter, received } of followers) {
    const expected = await readWholeEvents(filter);
    expect(expected.length).toBeGreaterThanOrEqual(900);
    await expect.poll(() => received.length).toBeGreaterThanOrEqual(expected.length);
    expect(JSON.stringify(received.slice(0, expected.length))).toBe(JSON.stringify(expected));
  }
  abortController.abort();
  await Promise.all(followers.map(({ ended }) => ended));
});

test("a page of whole events is filled up to 96 KiB", async () => {
  const { pool, connection } = await startRig();
  const { readPage } = await connectEventReader(connection);
  await submitMany(pool, 500);
  expect(JSON.stringify((await readPage({})).events).length / 1024).toBeCloseTo(95.7, 0);
});

test("a compact page stays within 96 KiB, and within its limit", async () => {
  const { pool, connection } = await startRig();
  const { readPage } = await connectEventReader(connection);
  const { cursor: after } = await readPage({ after: "now" });
  await submitMany(pool, 32, { input: "€".repeat(4_000) });
  const { runs } = await readPage({ after, encoding: "compact", payloads: true });
  expect(runs).not.toEqual([]);
  expect(Buffer.byteLength(JSON.stringify(runs))).toBeLessThanOrEqual(96 * 1024);
  const { cursor } = await readPage({ encoding: "compact", limit: 7 });
  expect(cursor).toContain(":7:");
});

test("a page that followers shared is not served after its tenant's erasure", async () => {
  const { pool, connection } = await startRig();
  const { readPage } = await connectEventReader(connection);
  const { cursor: after } = await readPage({ after: "now" });
  await submitMany(pool, 1, { input: "secret" });
  const request = { after, payloads: true, waitMs: 1_000 };
  expect((await readPage(request)).events).toMatchObject([{ payload: { input: "secret" } }]);
  await pool.eraseTenant({ tenantId: "acme" });
  const { events } = await readPage(request);
  expect(events[0]).toMatchObject({ type: "ExecutionQueued", isErased: true });
  expect(JSON.stringify(events)).not.toContain("secret");
});

test("a tenant's compact page has no stack trace", async () => {
  const { pool, startMember, connection } = await startRig();
  await startMember({ work: () => Promise.reject(new Error("failed")) });
  const [ref] = await submitMany(pool, 1);
  await pool.result(ref!).catch(() => {});
  const tenant = await connect({ ...connection, tenantId: "acme" });
  onTestFinished(() => tenant.close());
  const readError = async (reader) =>
    (await readAllEvents(reader, { types: ["LeaseReleased"], payloads: true }))[0]!.payload!.error;
  expect(await readError(pool)).toHaveProperty("stack");
  expect(await readError(tenant.pool("etl"))).toEqual({ code: expect.any(String), message: "failed" });
});

test("concurrent calls of next get the events in order, and none follows return or an abort", async () => {
  const { pool } = await startRig();
  await submitMany(pool, 30);
  const iterator = pool.events()[Symbol.asyncIterator]();
  const results = await Promise.all(Array.from({ length: 10 }, () => iterator.next()));
  results.push(await iterator.next());
  expect(results.map(({ value }) => value.position)).toEqual(listPositionsUpTo(11));
  await iterator.return!();
  expect((await iterator.next()).done).toBe(true);

  const abortController = new AbortController();
  const abortable = pool.events({ signal: abortController.signal })[Symbol.asyncIterator]();
  await abortable.next();
  abortController.abort();
  expect((await abortable.next()).done).toBe(true);
});
