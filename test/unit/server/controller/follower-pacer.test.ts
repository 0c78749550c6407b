import { expect, test } from "vitest";
import { FollowerPacer, MAX_ROUND_MS } from "../../../../src/server/controller/reads/follower-pacer.ts";

/** A pool that commits `eventsPerMs` events each millisecond, and has done so for a second. */
function createPool(eventsPerMs) {
  const pool = { now: 0, position: 0, isStopped: false };
  const advanceTime = (ms) => Object.assign(pool, { now: pool.now + ms, position: pool.position + ms * eventsPerMs });
  const pacer = new FollowerPacer({ monotonicMs: () => pool.now } as any, {
    getHead: () => ({ position: pool.position }),
    async waitForCommit() {
      if (!pool.isStopped) advanceTime(1);
    },
  });
  advanceTime(1_000);
  async function measureRoundMs(followerCount) {
    const { now, position } = pool;
    for (let index = 0; index < followerCount; index += 1) expect(pacer.recordRequest(position)).toBe(true);
    await pacer.waitForNextRound();
    return pool.now - now;
  }
  return { pool, pacer, advanceTime, measureRoundMs };
}

test("no follower of a quiet pool waits", () => {
  const { pool, pacer, advanceTime } = createPool(0.25);
  for (let index = 0; index < 100; index += 1) {
    expect(pacer.recordRequest(pool.position)).toBe(false);
    advanceTime(4);
    expect(pacer.getPageEnd(0)).toBe(pool.position);
  }
});

test.each([
  [1, 5],
  [10, 50],
  [1_000, MAX_ROUND_MS],
])("a round of %i followers of a busy pool lasts %i ms", async (followerCount, expectedMs) => {
  const { measureRoundMs } = createPool(10);
  for (let round = 0; round < 2; round += 1) await measureRoundMs(followerCount);
  expect(await measureRoundMs(followerCount)).toBe(expectedMs);
});

test("a follower that is behind does not wait, and its page ends where those of its round do", async () => {
  const { pool, pacer, advanceTime, measureRoundMs } = createPool(10);
  await measureRoundMs(20);
  const roundPosition = pool.position;
  advanceTime(3);
  expect(pacer.recordRequest(roundPosition - 1)).toBe(false);
  expect(pacer.getPageEnd(roundPosition - 1)).toBe(roundPosition);
});

test("a round ends when the leader stops, and rounds end when the pool is quiet again", async () => {
  const { pool, pacer, measureRoundMs } = createPool(10);
  await measureRoundMs(20);
  pool.isStopped = true;
  expect(await measureRoundMs(20)).toBe(0);
  pool.now += 1_000;
  expect(pacer.recordRequest(pool.position)).toBe(false);
});
