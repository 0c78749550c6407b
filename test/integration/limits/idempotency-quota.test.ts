import { expect, test } from "vitest";
import { PoolState } from "../../../projections/pool-state.ts";
import { IdempotencyCache } from "../../../src/server/controller/requests/idempotency-cache.ts";
import { Quota } from "../../../src/server/controller/resources/quota.ts";
import { Rejection } from "../../../src/protocol/errors.ts";

const LIMIT_BYTES = 40_000;

function createCache() {
  const cache = new IdempotencyCache(new PoolState(), new Quota(LIMIT_BYTES));
  /** Returns whether the rejection came from the cache. */
  return function sendRejected(tenantId: string, correlationId = "c") {
    const requestBatch = {
      sender: tenantId,
      subject: tenantId,
      inbox: "inbox.",
      caller: { kind: "tenant", id: tenantId },
    };
    const command: any = { request: { op: "submit", correlationId }, requestBatch };
    let isCached = true;
    cache.decideOnce({ now: 0 } as any, command, () => {
      isCached = false;
      return new Rejection("queue_full", "full");
    });
    return isCached;
  };
}

test("cached rejections stay within their quota however many tenants have one, and the newest are kept", () => {
  const sendRejected = createCache();
  const tenantIds = Array.from({ length: 1_000 }, (_, index) => `t${index}`);
  for (const tenantId of tenantIds) sendRejected(tenantId);

  const cachedCount = tenantIds.toReversed().findIndex((tenantId) => !sendRejected(tenantId));
  expect(cachedCount).toBeGreaterThan(50);
  expect(cachedCount).toBeLessThanOrEqual(150);
});

test("one tenant's rejections evict no other tenant's", () => {
  const sendRejected = createCache();
  sendRejected("quiet");
  for (let index = 0; index < 1_000; index += 1) sendRejected("heavy", `c${index}`);
  expect([sendRejected("quiet"), sendRejected("heavy", "c999"), sendRejected("heavy", "c0")]).toEqual([
    true,
    true,
    false,
  ]);
});
