// A user's program. It imports every entry point, and is compiled with their declarations checked too.
import assert from "node:assert/strict";
import { connect } from "leasehold";
import * as events from "leasehold/events";
import { currentLease } from "leasehold/member";
import push from "leasehold/schemas/push.json" with { type: "json" };
import { poolKey } from "leasehold/supervisor";
import { startTestPool } from "leasehold/testing";

const testPool = await startTestPool();
await testPool.member<number>({ work: ({ input }) => `${currentLease().tenantId} ${input.toFixed(1)}` });
const { pool } = testPool;
assert.equal((await pool.result(await pool.submit({ tenantId: "acme", pipeline: "p", input: 1 }))).output, "acme 1.0");
// @ts-expect-error The declarations are not `any`: `tenantId` is required.
await assert.rejects(pool.submit({ pipeline: "p" }), { code: "invalid_request" });
await testPool.close();

assert.match(await poolKey({ adapterId: "etl", module: "none.js", startupValues: { a: 1 } }), /^[0-9a-f]+$/);
assert.ok("$schema" in push);
assert.equal(typeof connect, "function");
assert.notDeepEqual(Object.keys(events), []);
