import { rmSync } from "node:fs";
import { join } from "node:path";
import type { ExecutionLease } from "leasehold/member";
import { expect, test } from "vitest";
import { createContainerRef, getErrorCode, startIdleWorker, readInstanceState } from "../../support/containers.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";

async function appendToCursor({ state }: ExecutionLease) {
  const before = await state.get("cursor");
  await state.set("cursor", `${before ?? ""}x`);
  return before;
}

test("instances and tenants never see each other's cursor, and it is independent of member, pipeline and pool key", async () => {
  const { pool, startMember } = await startRig();
  const runExecution = async (tenantId: string, instance: string, overrides = {}) =>
    (await pool.result(await pool.submit({ tenantId, instance, pipeline: "sync", ...overrides }))).output;
  await startMember({ work: appendToCursor });
  await startMember({ work: appendToCursor, poolKey: "new-password" });
  const pairs = [
    ["acme", "shop"],
    ["acme", "shop2"],
    ["zeta", "shop"],
    ["a", "b.c"],
    ["a.b", "c"],
    ["*", ">"],
  ] as const;

  for (const [tenantId, instance] of pairs) expect(await runExecution(tenantId, instance)).toBeNull();
  expect(await runExecution("acme", "shop", { pipeline: "other", poolKey: "new-password" })).toBe("x");
  const states = await Promise.all(
    pairs.map(([tenantId, instance]) => readInstanceState({ pool }, instance, tenantId)),
  );
  expect(states).toEqual([{ cursor: "xx" }, ...pairs.slice(1).map(() => ({ cursor: "x" }))]);
});

test("an instance runs one execution at a time, so no update is lost", async () => {
  const { pool, startMember } = await startRig();
  await startMember({ work: appendToCursor, slots: 4 });
  const submitWork = () => pool.submit({ tenantId: "acme", instance: "shop", pipeline: "sync" });
  await Promise.all(Array.from({ length: 20 }, async () => pool.result(await submitWork())));
  expect(await readInstanceState({ pool }, "shop")).toEqual({ cursor: "x".repeat(20) });
});

test("a value is read back unchanged, null deletes, and every write is an event with its value in the payload", async () => {
  const rig = await startRig();
  await rig.pool.ensureContainer(createContainerRef("c"));
  const { state, token } = await (await startIdleWorker(rig, "w")).waitForLease("c");
  const values = ["", "null", "9007199254740993", 'a\0b\r\n"\\', "\ud800 é 😀", null];

  expect(await state.get("name")).toBeNull();
  for (const value of values) {
    await state.set("name", value);
    expect(await readInstanceState(rig, "c")).toEqual(value === null ? {} : { name: value });
    expect(await state.get("name")).toBe(value);
  }
  const events = await readAllEvents(rig.pool, { types: ["StateWritten"], payloads: true });
  expect(events.map(({ payload }) => payload?.value ?? null)).toEqual(values);
  expect(events.at(-1)!.data).toMatchObject({ tenantId: "acme", instance: "c", name: "name", token, isDeleted: true });
});

test("calls that are not awaited keep their order, and the release waits for them", async () => {
  const { pool, startMember } = await startRig();
  await startMember({
    async work({ state }) {
      const reads = Array.from({ length: 10 }, (_, index) => {
        void state.set("n", String(index));
        return state.get("n");
      });
      const values = await Promise.all(reads);
      void state.set("n", "last");
      return values.join("");
    },
  });
  const result = await pool.result(await pool.submit({ tenantId: "acme", instance: "shop", pipeline: "sync" }));
  expect(result.output).toBe("0123456789");
  expect(await readInstanceState({ pool }, "shop")).toEqual({ n: "last" });
});

test("a lease without an instance has no state, and one that has ended can do nothing", async () => {
  const { pool, startMember } = await startRig();
  let endedLease!: ExecutionLease;
  const tryStateCalls = ({ state, commit }: ExecutionLease) =>
    Promise.all(
      [state.get("a"), state.set("a", "1"), commit({ submit: [{ pipeline: "p" }], state: { a: "1" } })].map(
        getErrorCode,
      ),
    );
  await startMember({ work: (lease) => tryStateCalls((endedLease = lease)) });
  const result = await pool.result(await pool.submit({ tenantId: "acme", pipeline: "sync" }));

  expect(result.output).toEqual(["no_instance", "no_instance", "no_instance"]);
  expect(await tryStateCalls(endedLease)).toEqual(["lease_lost", "lease_lost", "lease_lost"]);
  expect((await pool.executions()).entries).toHaveLength(1);
});

test.each(["a checkpoint", "the ledger alone", "a reclaim"])(
  "__proto__ is an ordinary id and state name after a restart from %s",
  async (source) => {
    const rig = await startRig({ heartbeatMs: 100 });
    const id = "__proto__";
    const metadata = JSON.parse('{"__proto__":{"a":1}}');
    await rig.pool.ensureContainer({ tenantId: id, containerId: id, metadata });
    const lease = await (await startIdleWorker(rig, id)).waitForLease(id, id);
    expect(await lease.state.get("constructor")).toBeNull();
    await lease.state.set(id, "1");
    await rig.stopController();
    if (source !== "a checkpoint")
      rmSync(source === "a reclaim" ? rig.dataDir : join(rig.dataDir, "projections"), { recursive: true });
    await rig.startController();

    expect(await lease.state.get(id)).toBe("1");
    expect(await rig.pool.state({ tenantId: id, instance: id })).toEqual([{ name: id, value: "1" }]);
    const [container] = await rig.pool.containers();
    expect(container).toMatchObject({ tenantId: id, containerId: id, workerId: id });
    expect(JSON.stringify([container!.metadata, lease.metadata])).toBe(JSON.stringify([metadata, metadata]));
    await lease.state.set(id, null);
    expect(await lease.state.get(id)).toBeNull();
  },
);

test("an execution cannot use a container's id as its instance, and vice versa", async () => {
  const { pool } = await startRig();
  await pool.ensureContainer(createContainerRef("c"));
  const waiting = await pool.submit({ tenantId: "acme", pipeline: "sync", instance: "shop" });

  expect(await getErrorCode(pool.submit({ tenantId: "acme", pipeline: "sync", instance: "c" }))).toBe(
    "instance_conflict",
  );
  expect(await getErrorCode(pool.submit({ tenantId: "zeta", pipeline: "sync", instance: "c" }))).toBe("ok");
  expect(await getErrorCode(pool.ensureContainer(createContainerRef("shop")))).toBe("instance_conflict");
  await pool.cancel(waiting);
  expect(await getErrorCode(pool.ensureContainer(createContainerRef("shop")))).toBe("ok");
});
