import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { SeekableReplica } from "../../../src/server/dashboard/seekable-replica.ts";
import { readExecutionHistory } from "../../../src/server/dashboard/execution-history.ts";
import { TimelineReader } from "../../../src/server/dashboard/timeline.ts";
import { computePastViews } from "../../../src/server/dashboard/past-views.ts";
import { readEventAt } from "../../../src/storage/ledger/lookups.ts";
import { openLedger } from "../../../src/storage/open-ledger.ts";
import { startHttpServer } from "../http/http-server.ts";
import { SERVER_STORES } from "../../support/server-stores.ts";
import { runCli } from "../../support/processes.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";
import { readLedgerUrl } from "../../support/test-ledger.ts";

test("seeking in any order returns the same views as a sequential replay", async () => {
  const { pool, startMember, dataDir } = await startRig();
  const refs = await Promise.all(
    Array.from({ length: 1_600 }, (_, index) => pool.submit({ tenantId: `t${index % 7}`, pipeline: "p" })),
  );
  await startMember({ slots: 16, work: () => {} });
  await Promise.all(refs.map((ref) => pool.result(ref)));
  const ledger = await openLedger(readLedgerUrl(dataDir) ?? join(dataDir, "ledger.db"), { isReadOnly: true });
  onTestFinished(() => ledger.close());
  const { position: head } = await ledger.readHead("etl");
  const readViewsAt = (seeker: SeekableReplica, position: number, { signal } = new AbortController()) =>
    seeker.runAt({ pool: "etl", position, needsHistory: false, signal }, async (replica) => {
      replica.save();
      const source = { ledger, pool: "etl", replica, findStored: () => undefined };
      return structuredClone(await computePastViews(source, { status: "completed" }));
    });

  const positions = [head, head - 20, head - 150, 2_500, 2_499, 1, 900, 3_333, 2_450, head - 1];
  const sequential = new SeekableReplica(ledger);
  const expected = new Map();
  for (const at of positions.toSorted((a, b) => a - b)) expected.set(at, await readViewsAt(sequential, at));
  sequential.close();

  const replica = new SeekableReplica(ledger);
  await expect(readViewsAt(replica, head, { signal: AbortSignal.abort() })).rejects.toThrow("aborted");
  for (const at of positions) {
    expect(expected.get(at).info.position).toBe(at);
    expect(await readViewsAt(replica, at)).toEqual(expected.get(at));
  }
  replica.close();

  const grants = await readAllEvents(pool, { types: ["LeaseGranted"] });
  const timelines = new TimelineReader(ledger);
  for (const at of [2_500, 3_333, 2_450, head]) {
    const { bars, isCut } = await timelines.readTimeline(
      "etl",
      (await readEventAt(ledger, "etl", at))!,
      Date.now(),
      3_600_000,
    );
    const grantCount = grants.filter(({ position }) => position <= at).length;
    expect({ bars: bars.length, isCut }).toEqual({ bars: Math.min(grantCount, 1_500), isCut: grantCount > 1_500 });
    expect(bars.filter(({ end }) => end === null)).toHaveLength(expected.get(at).info.counts.leased);
  }
});

test.for(SERVER_STORES)("a standby on %s serves the present, the past and a history", async ([, createUrl]) => {
  const { pool, addController } = await startHttpServer({ LEASEHOLD_LEDGER: await createUrl() });
  const standby = await addController();
  const ref = await pool.submit({ tenantId: "a", executionId: "e", pipeline: "p" });
  await pool.cancel(ref);
  const getBody = async (path: string) => (await standby.get(`/dashboard/pools/etl/${path}`)).body;

  const snapshot = await getBody("snapshot?storyTenantId=a&storyExecutionId=e");
  expect(snapshot).toMatchObject({ isPast: false, execution: { status: "cancelled" }, rotation: { inRing: 0 } });
  const { submittedAtUtc: since, finishedAtUtc: until } = snapshot.execution;
  const { steps } = await getBody(`story?tenantId=a&executionId=e&since=${since}&until=${until}&at=${snapshot.head}`);
  expect(steps).toMatchObject([{ type: "ExecutionQueued" }, { type: "ExecutionCancelled" }]);
  expect(await getBody(`snapshot?at=${steps[0].position}`)).toMatchObject({ isPast: true, rotation: { inRing: 1 } });
  expect((await getBody(`position?time=${Date.parse(until)}`)).at).toBeGreaterThanOrEqual(steps[1].position);
  expect(await getBody("position?time=0")).toEqual({ at: 1 });
  expect(await getBody("snapshot?at=999")).toMatchObject({ error: { code: "not_found" } });
});

test("the past begins at the retained start, and shows no content of an erased tenant", async () => {
  const { pool, http, addMember, dataDir } = await startHttpServer();
  const getBody = async (path: string) => (await http.get(`/dashboard/pools/etl/${path}`)).body;
  const readStateAt = (at: number) =>
    runCli(["state", "get", "cursor", "--tenant", "a", "--instance", "x", "--at", String(at), "--data", dataDir]);
  await pool.setState({ tenantId: "a", instance: "x", name: "cursor", value: "page-1" });
  await pool.submit({ tenantId: "a", executionId: "e", pipeline: "p" });
  await pool.configure({ retentionMs: 1 });
  await expect
    .poll(() => pool.compact().then(() => getBody("snapshot")))
    .toMatchObject({ start: expect.toSatisfy((start) => start >= 4) });
  await pool.configure({ retentionMs: null });
  await pool.compact();
  await addMember({ work: () => "secret" });
  await pool.result({ tenantId: "a", executionId: "e" });
  const { start, head } = await getBody("snapshot");
  const pastPath = `snapshot?at=${head}&storyTenantId=a&storyExecutionId=e`;

  expect(await getBody(pastPath)).toMatchObject({ isPast: true, execution: { output: "secret" } });
  expect(await getBody("position?time=0")).toEqual({ at: start + 1 });
  expect(await getBody(`snapshot?at=${start + 1}`)).toMatchObject({ info: { counts: { queued: 1 } } });
  expect(await getBody("snapshot?at=1")).toMatchObject({ error: { code: "not_found" } });
  expect(await readStateAt(head)).toMatchObject({ code: 0, stdout: expect.stringContaining("page-1") });
  expect((await readStateAt(1)).stderr).toContain(`retains its history only from position ${start + 1}`);

  await getBody(pastPath);
  await pool.eraseTenant({ tenantId: "a" });
  expect(await getBody(pastPath)).toMatchObject({ execution: { output: null, isErased: true } });
  expect((await readStateAt(head)).stdout).not.toContain("page-1");
});

test.each(["m", "m#7"])(
  "an execution's history has the events of %s, whose slots registered before the submit",
  async (memberId) => {
    const { pool, startMember, dataDir } = await startRig();
    const handle = await startMember({ memberId, slots: 2, work: () => void handle.drain("why") });
    const registeredBy = Date.now();
    await expect.poll(() => Date.now()).toBeGreaterThan(registeredBy + 5);
    const ref = await pool.submit({ tenantId: "a", pipeline: "p" });
    const { submittedAtUtc: since } = await pool.result(ref);

    const ledger = await openLedger(join(dataDir, "ledger.db"), { isReadOnly: true });
    onTestFinished(() => ledger.close());
    const { steps } = await readExecutionHistory(
      ledger,
      "etl",
      { ...ref, since, at: 99 },
      new AbortController().signal,
    );
    expect(steps.map(({ type }) => type)).toEqual([
      "ExecutionQueued",
      "LeaseGranted",
      "MemberDrainRequested",
      "LeaseReleased",
    ]);
  },
);

test("a long history is read in bounded steps, which together have every event once", async () => {
  const { pool, http, addMember } = await startHttpServer();
  const member = await addMember({
    async work(lease) {
      await Promise.all(Array.from({ length: 320 }, (_, index) => lease.state.set(`key${index}`, "value")));
      await member.drain("why");
    },
  });
  const ref = await pool.submit({ tenantId: "a", executionId: "e", pipeline: "p", instance: "x" });
  const { submittedAtUtc: since } = await pool.result(ref);
  const path = `/dashboard/pools/etl/story?tenantId=a&executionId=e&since=${since}&at=${(await pool.info()).position}`;
  const { body: first } = await http.get(path);
  expect(first).toMatchObject({ hasMore: true, steps: { length: 300 } });
  const { body: rest } = await http.get(
    `${path}&after=${first.scannedThrough}&grantPosition=${first.steps[1].position}`,
  );
  expect(rest.hasMore).toBe(false);
  expect(rest.steps.map(({ type }: { type: string }) => type)).toEqual([
    ...Array(22).fill("StateWritten"),
    "MemberDrainRequested",
    "LeaseReleased",
  ]);
});
