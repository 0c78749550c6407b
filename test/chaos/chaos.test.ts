// Injects real faults into real processes. `npm test` runs it for a few seconds, and `npm run chaos` for ten minutes
// on each store.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { connect } from "leasehold";
import { expect, onTestFinished, test } from "vitest";
import { createSeededRandom } from "../support/seeded-random.ts";
import { HAS_POSTGRES } from "../support/postgres-server.ts";
import { runCli } from "../support/processes.ts";
import { readAllEvents } from "../support/rig.ts";
import { startClients, TENANTS } from "./clients.ts";
import { findViolations } from "./violations.ts";
import type { RunRecord, JournalEntry } from "./violations.ts";
import { startHostileTenant } from "./hostile-tenant.ts";
import { startRemovals } from "./removals.ts";
import { injectFaults } from "./fault-injector.ts";
import { startDeployment } from "./deployment.ts";

const { CHAOS_SECONDS, CHAOS_SEED } = process.env;
const isLongRun = CHAOS_SECONDS !== undefined;
const durationMs = Number(CHAOS_SECONDS ?? 4) * 1_000;
const seed = Number(CHAOS_SEED ?? (isLongRun ? Date.now() : 1));
const STORES = HAS_POSTGRES ? ["SQLite", "PostgreSQL"] : ["SQLite"];
const POLL_OPTIONS = { timeout: 60_000, interval: 100 };

function formatSummary(
  { events, submissions, journalEntries }: RunRecord,
  faultCounts: Record<string, number>,
  removalCounts: object,
) {
  const countEvents = (type: string) => events.filter((event) => event.type === type).length;
  const statistics: Record<string, number> = {
    seed,
    faultCounts: Object.values(faultCounts).reduce((a, b) => a + b),
    ...Object.fromEntries(
      Object.entries(faultCounts)
        .map(([name, count]) => [`  ${name}`, count])
        .sort(([a], [b]) => String(a).localeCompare(String(b))),
    ),
    events: events.length,
    executions: countEvents("ExecutionQueued"),
    "acknowledged submits": submissions.filter(({ isAcknowledged }) => isAcknowledged).length,
    "unacknowledged submits": submissions.filter(({ isAcknowledged }) => !isAcknowledged).length,
    "acknowledged state writes": journalEntries.filter(({ action }) => action === "write").length,
    elections: countEvents("ControllerElected"),
    "processes declared dead": countEvents("MemberDeclaredDead"),
    "leases lost": countEvents("LeaseLost"),
    ...removalCounts,
  };
  return Object.entries(statistics)
    .map(([name, value]) => `${name.padEnd(44)}${value}`)
    .join("\n");
}

test.for(STORES)(
  `on %s, every acknowledged result is in the ledger under random faults (seed ${seed})`,
  { timeout: durationMs + 180_000 },
  async (store) => {
    if (!(durationMs > 0) || !Number.isSafeInteger(seed))
      throw new Error("CHAOS_SECONDS and CHAOS_SEED must be numbers");
    const deployment = await startDeployment(store);
    for (const _ of [1, 2]) await deployment.addController();
    const client = await connect(deployment.connection);
    onTestFinished(() => client.close());
    const pool = client.pool("etl");
    const tenants = { acme: { weight: 2 }, bolt: { maxConcurrent: 1 } };
    await pool.configure({ memberTimeoutMs: 2_000, retries: 1, retryBackoffMs: 100, tenants });
    for (const id of ["m1", "m2", "m3"]) await deployment.addHolder("member", id);
    for (const id of ["w1", "w2"]) await deployment.addHolder("worker", id);
    const pollers = TENANTS.slice(0, 3).map((tenantId) => ({ tenantId, containerId: "poller" }));
    await Promise.all(pollers.map((poller) => pool.ensureContainer(poller)));
    const getCounts = async () => (await pool.info()).counts;
    const clients = await startClients(deployment.connection, pool, seed);
    await expect
      .poll(() => clients.submissions.some(({ outcome }) => outcome?.status === "completed"), POLL_OPTIONS)
      .toBe(true);
    const hostileTenant = await startHostileTenant(deployment.broker, seed);
    const removals = await startRemovals(deployment.broker.connection);

    const faultCounts = await injectFaults(deployment.targets, createSeededRandom(seed), durationMs, isLongRun ? 1 : 5);

    // After all faults are reverted, all work finishes and every container has an owner that makes progress.
    await clients.stopSubmitting();
    const isolationProblems = await hostileTenant.finish();
    const removalProblems = await removals.finish();
    const readPollerStates = () =>
      Promise.all(pollers.map(({ tenantId }) => pool.state({ tenantId, instance: "poller" })));
    for (const [index, before] of (await readPollerStates()).entries()) {
      await expect.poll(async () => (await readPollerStates())[index], POLL_OPTIONS).not.toEqual(before);
    }
    await Promise.all(pollers.map((poller) => pool.removeContainer(poller)));
    const idleCounts = {
      scheduled: 0,
      held: 0,
      queued: 0,
      leased: 0,
      waiting: 0,
      containers: 0,
      members: 3,
      workers: 2,
    };
    await expect.poll(getCounts, POLL_OPTIONS).toEqual(idleCounts);
    const events = await readAllEvents(pool, { payloads: true });
    await expect.poll(() => clients.cursors.length, POLL_OPTIONS).toBeGreaterThanOrEqual(events.length);
    await clients.unsubscribe();
    // A controller that was down during a removal cleans up as it starts.
    await expect.poll(() => removals.findRemainingContent(deployment.dataDir), POLL_OPTIONS).toEqual([]);
    if (deployment.database)
      expect(removals.findRemainingContent(join(deployment.database.dataDirectory, "base"))).toEqual([]);
    // A standby's store is behind the last trim until its next checkpoint.
    const verifyRemovalStores = () =>
      runCli(["projections", "verify", "--pool", "removals", "--data", deployment.dataDir]);
    await expect.poll(verifyRemovalStores, POLL_OPTIONS).toMatchObject({ code: 0 });
    await deployment.stop();

    const journal = readFileSync(deployment.journal, "utf8").trim().split("\n");
    const journalEntries = journal.map((line) => JSON.parse(line) as JournalEntry);
    const runRecord = { events, submissions: clients.submissions, cursors: clients.cursors, journalEntries };
    if (isLongRun) console.log(formatSummary(runRecord, faultCounts, removals.counts));
    expect([
      ...deployment.unexpectedErrors,
      ...findViolations(runRecord),
      ...isolationProblems,
      ...removalProblems,
    ]).toEqual([]);
    for (const command of ["projections", "audit"]) {
      const verified = await runCli([command, "verify", "--data", deployment.dataDir]);
      if (isLongRun) console.log(`${command} verify: ${verified.stdout}`);
      expect(verified.code, verified.stdout + verified.stderr).toBe(0);
    }
  },
);
