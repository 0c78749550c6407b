import { connect } from "leasehold";
import { expect, onTestFinished, test } from "vitest";
import { createSubmission } from "../../support/gated-work.ts";
import { startRig } from "../../support/rig.ts";

test("ids with NATS subject metacharacters are literal and distinct, for tenants and for members", async () => {
  const names = ["a b", "a.b", "a_b", "a%2Eb", "a", "A", "*", ">", "a.>", "\u00e9", "e\u0301"];
  const { pool, connection, startMember } = await startRig();
  await Promise.all(
    names
      .slice(0, 2)
      .concat("*", ">")
      .map((memberId) => startMember({ memberId, work: (lease) => lease.tenantId })),
  );
  for (const tenantId of names) {
    const client = await connect({ ...connection, tenantId });
    onTestFinished(() => client.close());
    const tenantPool = client.pool(pool.name);
    expect(await tenantPool.submit(createSubmission("same", tenantId))).toMatchObject({ tenantId, duplicate: false });
    expect((await tenantPool.result(createSubmission("same", tenantId))).output).toBe(tenantId);
    expect((await tenantPool.executions()).entries).toMatchObject([{ tenantId, attempts: 1 }]);
  }
  expect((await pool.members()).map(({ memberId }) => memberId).toSorted()).toEqual(["*", ">", "a b", "a.b"]);
});

test.for(["__proto__", "constructor"])("%s is an ordinary id, name and key, also after a restart", async (name) => {
  const rig = await startRig({ tenants: Object.fromEntries([[name, { weight: 3 }]]) });
  const { pool } = rig;
  const input = JSON.parse(`{"${name}":{"isPolluted":true}}`);
  const work = { tenantId: name, executionId: name, pipeline: name, instance: name, poolKey: name, input };
  await rig.startMember({
    memberId: name,
    poolKey: name,
    async work({ state, commit, input }) {
      const before = await state.get(name);
      await commit({ state: Object.fromEntries([[name, `after ${before}`]]) });
      return input;
    },
  });
  await pool.result(await pool.submit(work));
  await rig.stopController();
  await rig.startController();

  expect((await pool.submit(work)).duplicate).toBe(true);
  expect(JSON.stringify((await pool.result(work)).output)).toBe(JSON.stringify(input));
  await pool.result(await pool.submit({ ...work, executionId: "second" }));
  expect(await pool.state({ tenantId: name, instance: name })).toEqual([{ name, value: "after after null" }]);
  expect(await pool.tenants()).toMatchObject([{ tenantId: name, weight: 3 }]);
  expect("isPolluted" in {}).toBe(false);
});
