import { expect, onTestFinished, test } from "vitest";
import { Member } from "../../../src/sdk/member/member.ts";
import { createSystemRuntime } from "../../../src/platform/runtime.ts";
import { connectTransport } from "../../../src/platform/nats/nats.ts";
import { listLossEvents } from "../../support/cluster.ts";
import { createGatedWork, createSubmission } from "../../support/gated-work.ts";
import { startRig } from "../../support/rig.ts";

const MEMBER_COUNT = 200;

test(`after a broker restart, ${MEMBER_COUNT} busy members reconnect in random order and keep every lease`, async () => {
  const { pool, broker, connection } = await startRig();
  const gate = createGatedWork();
  const indexesByStatus: Record<string, number[]> = { disconnected: [], reconnected: [], resumed: [] };
  // Each has a connection of its own, but no heartbeat thread: 200 of those would only slow the test.
  const startMember = async (_: unknown, index: number) => {
    const runtime = createSystemRuntime(await connectTransport(connection));
    const member = await Member.start(runtime, { pool: pool.name, work: gate.work, closeGraceMs: 100 });
    void (async () => {
      for await (const { type } of member.status()) indexesByStatus[type]?.push(index);
    })();
    return member;
  };
  const members = await Promise.all(Array.from({ length: MEMBER_COUNT }, startMember));
  onTestFinished(() => Promise.all(members.map((member) => member.close())).then(() => {}));
  const refs = await Promise.all(
    members.map((_, index) => pool.submit(createSubmission(`e${index}`, `tenant${index % 7}`))),
  );
  await gate.waitForStart(MEMBER_COUNT);

  await broker.kill();
  await expect.poll(() => indexesByStatus.disconnected).toHaveLength(MEMBER_COUNT);
  await broker.start();
  await expect.poll(() => new Set(indexesByStatus.resumed).size).toBe(MEMBER_COUNT);
  for (const run of gate.runs) run.finish();
  const results = await Promise.all(refs.map((ref) => pool.result(ref)));
  expect(results.filter(({ status, attempts }) => status !== "completed" || attempts !== 1)).toEqual([]);
  expect([gate.runs.length, await listLossEvents(pool)]).toEqual([MEMBER_COUNT, []]);

  // Without jitter, members reconnect in disconnect order. With it, about half of the adjacent pairs are inverted.
  const reconnectRanks = indexesByStatus.disconnected!.map((index) => indexesByStatus.reconnected!.indexOf(index));
  expect(reconnectRanks.filter((rank, index) => rank < reconnectRanks[index - 1]!).length).toBeGreaterThan(
    MEMBER_COUNT / 3,
  );
});
