// A pool with short retention periods, in which tenants are erased one after another, and pools that are deleted. It
// shares the controllers, the ledger and the broker with the run.
import { setTimeout as sleep } from "node:timers/promises";
import { connect } from "leasehold";
import { startMember } from "leasehold/member";
import { onTestFinished } from "vitest";
import { findFilesContaining } from "../support/markers.ts";

const POOL = "removals";
const KEPT = { tenantId: "kept", instance: "shop" };
const KEPT_TEXT = "content that must stay";
const REMOVED_PREFIX = "content-that-must-go-";
/** Longer than any fault, so that every call is acknowledged. */
const REQUEST_TIMEOUT_MS = 120_000;

export async function startRemovals(connection: { servers: string; token: string }) {
  const options = { ...connection, requestTimeoutMs: REQUEST_TIMEOUT_MS };
  const client = await connect(options);
  onTestFinished(() => client.close());
  const pool = client.pool(POOL);
  await pool.configure({ retentionMs: 4_000, contentRetentionMs: 2_000, maxLostLeases: 100 });
  await pool.setState({ ...KEPT, name: "cursor", value: KEPT_TEXT });
  const delayed = await pool.submit({ ...KEPT, pipeline: "echo", input: KEPT_TEXT, delayMs: 24 * 3_600_000 });
  const member = await startMember({
    ...options,
    pool: POOL,
    slots: 4,
    async work(lease) {
      if (lease.instance !== null) await lease.state.set("copy", lease.input);
      return lease.input;
    },
  });
  onTestFinished(() => member.close());

  async function eraseTenant(index: number) {
    const [tenantId, input] = [`tenant-${index}`, `${REMOVED_PREFIX}${index}`];
    await pool.ensureSchedule({ tenantId, scheduleId: "s", everyMs: 200, submit: { pipeline: "echo", input } });
    for (const instance of ["a", "a", undefined]) await pool.submit({ tenantId, pipeline: "echo", input, instance });
    await pool.submit({ tenantId: KEPT.tenantId, pipeline: "echo", input: index });
    await sleep(300);
    await pool.eraseTenant({ tenantId });
  }

  async function deletePool(index: number) {
    const temporary = client.pool(`temporary-${index}`);
    await temporary.configure();
    await temporary.submit({ tenantId: "a", pipeline: "echo", input: `${REMOVED_PREFIX}pool-${index}` });
    await temporary.delete();
  }

  let isStopped = false;
  onTestFinished(() => void (isStopped = true));
  const counts = { erasures: 0, deletions: 0 };
  const loops = Promise.all(
    (
      [
        ["erasures", eraseTenant],
        ["deletions", deletePool],
      ] as const
    ).map(async ([name, remove]) => {
      for (; !isStopped; await sleep(500)) await remove(counts[name]++);
    }),
  );
  // It is awaited in `finish`.
  loops.catch(() => {});

  return {
    counts,
    /** Call it after the faults have ended. Resolves with the violated guarantees. */
    async finish() {
      isStopped = true;
      await loops;
      await pool.configure({ retentionMs: 1 });
      const { trimmedThrough } = await pool.compact();
      await pool.configure({ retentionMs: null, contentRetentionMs: null });
      await pool.compact();
      await member.close();
      const [[state], { input }, pools] = await Promise.all([
        pool.state(KEPT),
        pool.execution(delayed),
        client.pools(),
      ]);
      return [
        ...(trimmedThrough === 0 ? ["no history was trimmed"] : []),
        ...(state?.value === KEPT_TEXT && input === KEPT_TEXT ? [] : ["retention removed current content"]),
        ...pools.filter((name) => name.startsWith("temporary-")).map((name) => `pool ${name} was not deleted`),
      ];
    },
    findRemainingContent: (dataDir: string) =>
      findFilesContaining(dataDir, REMOVED_PREFIX).map((file) => `${file} has removed content`),
  };
}
