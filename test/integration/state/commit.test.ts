import type { PoolConfig } from "leasehold";
import type { WorkerOptions } from "leasehold/member";
import { describe, expect, test } from "vitest";
import { CHILD_SUBMISSION_WINDOW, MAX_COMMIT_ENTRIES, MAX_CONTENT_BYTES } from "../../../src/protocol/limits.ts";
import {
  createContainerRef,
  getErrorCode,
  startIdleWorker,
  createContainerIds,
  FAST_HEARTBEATS,
  readInstanceState,
} from "../../support/containers.ts";
import { startNatsProxy } from "../../support/nats-proxy.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";

async function startWithContainer(config: PoolConfig = {}, options: Partial<WorkerOptions> = {}) {
  const rig = await startRig({ ...FAST_HEARTBEATS, ...config });
  const proxy = await startNatsProxy(rig.broker);
  await rig.pool.ensureContainer({ ...createContainerRef("c"), poolKey: options.poolKey });
  const owner = await startIdleWorker(rig, "w", { ...proxy.connection, ...options });
  const listInputs = async () =>
    (await readAllEvents(rig.pool, { types: ["ExecutionQueued"], payloads: true })).map(
      ({ payload }) => payload?.input,
    );
  return {
    ...rig,
    proxy,
    owner,
    lease: await owner.waitForLease("c"),
    listInputs,
    readStoredState: () => readInstanceState(rig, "c"),
  };
}

const createRow = (input?: unknown) => ({ pipeline: "load", input });
const isChildSubmission = ({ op, state }: any) => op === "commit" && state === undefined;
const isWrite = ({ op, state }: any) => op === "commit" && state !== undefined;
const collectCorrelationIds = (kept: { items: any[] }[]) =>
  new Set(kept.flatMap(({ items }) => items.map((item) => item.correlationId)));

describe("child submissions", () => {
  test("are for the lease's own tenant and pool key", async () => {
    const { pool, lease } = await startWithContainer({}, { poolKey: "k" });
    const child = await lease.submit(createRow(1));
    expect(child).toMatchObject({ tenantId: "acme", duplicate: false });
    expect(await pool.execution(child)).toMatchObject({ poolKey: "k", input: 1, status: "queued" });
    expect(await lease.submit({ ...createRow(1), executionId: child.executionId })).toMatchObject({ duplicate: true });
    expect(await getErrorCode(lease.submit({ ...createRow(), tenantId: "zeta" } as any))).toBe("invalid_request");
  });

  test("wait behind a window of 16, keep their order, and block no state call", async () => {
    const { proxy, lease, listInputs } = await startWithContainer();
    const { kept, stop } = proxy.interceptSent(isChildSubmission);
    const reused = { n: 0 };
    const submissions = Array.from({ length: 40 }, (_, n) => lease.submit(createRow(Object.assign(reused, { n }))));
    await lease.state.set("cursor", "1");
    expect(await lease.state.get("cursor")).toBe("1");
    expect(collectCorrelationIds(kept).size).toBe(CHILD_SUBMISSION_WINDOW);

    stop();
    await Promise.all(submissions);
    expect(await listInputs()).toEqual(submissions.map((_, n) => ({ n })));
  });

  test("of a hundred containers, all with full windows, block no state call or release", async () => {
    const { pool, proxy, owner, lease, listInputs } = await startWithContainer();
    await Promise.all(createContainerIds(100).map((id) => pool.ensureContainer(createContainerRef(id))));
    await expect.poll(() => owner.listRunning()).toHaveLength(101);
    const { kept, stop } = proxy.interceptSent(isChildSubmission);
    const others = owner.listRunning().filter((item) => item !== lease);
    const submissions = others.flatMap(({ submit }) =>
      createContainerIds(CHILD_SUBMISSION_WINDOW + 1).map(() => submit(createRow())),
    );
    await expect.poll(() => collectCorrelationIds(kept).size).toBeGreaterThan(1_000);

    await Promise.all(others.map(({ state }) => state.set("cursor", "1")));
    await pool.removeContainer(createContainerRef("c"));
    await expect.poll(() => readAllEvents(pool, { types: ["LeaseReleased"] })).toHaveLength(1);
    expect(await listInputs()).toEqual([]);
    stop();
    await Promise.all(submissions);
    expect(await listInputs()).toHaveLength(submissions.length);
  });
});

describe("lost, duplicate and late messages", () => {
  test("a commit whose reply is lost is applied once", async () => {
    const { pool, proxy, lease, listInputs } = await startWithContainer();
    const { kept, stop } = proxy.interceptReceived(({ result }) => result?.submitted);
    const committed = lease.commit({ submit: [createRow(1)], state: { cursor: "1" } });
    await expect.poll(() => kept.length).toBeGreaterThan(0);
    stop();

    expect(await committed).toMatchObject([{ duplicate: false }]);
    expect(await listInputs()).toEqual([1]);
    expect(await readAllEvents(pool, { types: ["StateWritten"] })).toHaveLength(1);
  });

  test("a write that threw and arrives after a later one is not applied, nor are its child submissions", async () => {
    const { proxy, lease, listInputs } = await startWithContainer({}, { requestTimeoutMs: 1_500 });
    const { kept, stop } = proxy.interceptSent(isWrite);
    expect(await getErrorCode(lease.commit({ submit: [createRow(1)], state: { cursor: "old" } }))).toBe("unavailable");
    stop();
    await lease.state.set("cursor", "new");
    for (const frame of kept) frame.deliver();

    expect(await lease.state.get("cursor")).toBe("new");
    expect(await listInputs()).toEqual([]);
  });

  test("a write that threw cannot be applied after the next read, so a poller duplicates no row", async () => {
    const { proxy, lease, listInputs } = await startWithContainer({}, { requestTimeoutMs: 1_500 });
    const commitNextRow = (cursor: string | null) =>
      lease.commit({ submit: [createRow(Number(cursor) + 1)], state: { cursor: String(Number(cursor) + 1) } });
    const { kept, stop } = proxy.interceptSent(isWrite);
    expect(await getErrorCode(commitNextRow(null))).toBe("unavailable");
    stop();
    const cursor = await lease.state.get("cursor");
    for (const frame of kept) frame.deliver();
    await commitNextRow(cursor);

    expect(await listInputs()).toEqual([1, 2]);
  });
});

describe("a commit", () => {
  test("is atomic", async () => {
    const { pool, lease, listInputs, readStoredState } = await startWithContainer({
      tenants: { acme: { maxQueued: 3 } },
    });
    await pool.submit({ tenantId: "acme", executionId: "taken", ...createRow(0) });
    const tryCommit = (...submit: any[]) =>
      getErrorCode(lease.commit({ submit: [createRow(1), ...submit], state: { cursor: "1" } }));

    expect(await tryCommit(createRow(2), createRow(3))).toBe("queue_full");
    expect(await tryCommit({ ...createRow(2), executionId: "taken" })).toBe("execution_conflict");
    expect(await tryCommit({ ...createRow(2), instance: "c" })).toBe("instance_conflict");
    expect(await tryCommit({ input: 2 })).toBe("invalid_request");
    expect([await listInputs(), await readStoredState()]).toEqual([[0], {}]);
    expect(await tryCommit(createRow(2))).toBe("ok");
    expect([await listInputs(), await readStoredState()]).toEqual([[0, 1, 2], { cursor: "1" }]);
  });

  test("accepts the maximum entry count and content size together, and rejects more of either", async () => {
    const { lease, listInputs, readStoredState } = await startWithContainer();
    const entryContent = "x".repeat(MAX_CONTENT_BYTES / MAX_COMMIT_ENTRIES);
    const submit = createContainerIds(MAX_COMMIT_ENTRIES - 1).map(() => createRow(entryContent));

    await expect(lease.commit({ submit, state: { a: "", b: "" } })).rejects.toThrow(/257 .* limit of 256/);
    await expect(lease.commit({ submit, state: { a: `${entryContent}x` } })).rejects.toThrow(
      /524289 .* limit of 524288/,
    );
    expect(await getErrorCode(lease.commit({ submit: createContainerIds(100_000).map(createRow) }))).toBe("too_large");
    expect([await listInputs(), await readStoredState()]).toEqual([[], {}]);
    expect(await lease.commit({ submit, state: { a: entryContent } })).toHaveLength(submit.length);
    await lease.commit({
      state: Object.fromEntries(createContainerIds(MAX_COMMIT_ENTRIES).map((name) => [name, entryContent])),
    });
    expect(Object.keys(await readStoredState())).toHaveLength(MAX_COMMIT_ENTRIES + 1);
  });

  test("keeps a value of 512 KiB and a name of 256 bytes, and rejects longer ones", async () => {
    const { lease } = await startWithContainer();
    const [name, value] = ["é".repeat(128), "é".repeat(MAX_CONTENT_BYTES / 2)];
    await lease.state.set(name, value);

    expect(await getErrorCode(lease.state.set(name, `${value}x`))).toBe("too_large");
    expect(await getErrorCode(lease.state.set(name, value.repeat(8)))).toBe("too_large");
    expect(await getErrorCode(lease.state.set(`${name}x`, ""))).toBe("invalid_request");
    expect((await lease.state.get(name)) === value).toBe(true);
  });

  test("rejects values that it cannot store unchanged, and names the field", async () => {
    const { lease, listInputs, readStoredState } = await startWithContainer();
    const { commit, submit, state } = lease as any;
    const calls: [() => Promise<unknown>, RegExp][] = [
      [() => commit(), /^commit:/],
      [() => commit([createRow()]), /^commit:/],
      [() => commit({ submits: [createRow()] }), /^submits:/],
      [() => commit({ submit: createRow() }), /^submit:/],
      [() => commit({ state: null }), /^state:/],
      [() => commit({ state: "42" }), /^state:/],
      [() => commit({ state: new Map([["cursor", "1"]]) }), /^state:/],
      [() => commit({ state: { cursor: 1 } }), /"cursor" must be a string/],
      [() => state.set("cursor"), /"cursor" must be a string/],
      [() => state.set(undefined, "1"), /^name:/],
      [() => state.set("", "1"), /^state/],
      [() => state.get("a\nb"), /^name:/],
      [() => submit(), /^submit\[0\]\.pipeline:/],
      [() => submit(createRow({ id: 1n })), /^submit\[0\]\.input\.id:/],
    ];
    for (const [call, message] of calls) {
      await expect(call()).rejects.toMatchObject({ code: "invalid_request", message: expect.stringMatching(message) });
    }
    expect([await listInputs(), await readStoredState()]).toEqual([[], {}]);
  });
});
