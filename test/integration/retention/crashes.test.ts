// Each controller is killed one step further into a retention pass, and the next one continues it unasked.
import { join } from "node:path";
import { connect } from "leasehold";
import { expect, onTestFinished, test } from "vitest";
import { getSnapshotStream } from "../../../src/storage/ledger/ledger.ts";
import { getSnapshotPosition } from "../../../src/storage/snapshots/format.ts";
import { UNBUNDLED_CLI, runCli, startNode, startServe } from "../../support/processes.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";
import { keepLedgerInFile } from "../../support/test-ledger.ts";
import { withLedger } from "./ledger-files.ts";

const CRASH_AT = join(import.meta.dirname, "crash-at.mjs");

test.each([
  ["retentionMs", "HistoryTrimmed", "trim"],
  ["contentRetentionMs", "ContentExpired", "redact"],
])("%s survives kill -9 in each phase", async (setting, type, method) => {
  keepLedgerInFile();
  const rig = await startRig();
  const { dataDir, broker } = rig;
  const submit = (executionId: string) =>
    rig.pool.submit({ tenantId: "acme", pipeline: "sync", executionId, input: `${executionId} input` });
  const waiting = await submit("waiting");
  await rig.pool.cancel(await submit("cancelled"));
  const { position } = await rig.pool.info();
  await rig.stopController();

  const pool = await connect({ ...rig.connection, requestTimeoutMs: 100_000 }).then((client) => {
    onTestFinished(() => client.close());
    return client.pool("etl");
  });
  const compacted = pool.configure({ [setting]: 1 }).then(() => pool.compact());
  const phases = ["after SnapshotStarted", "after SnapshotEnded", `after ${type}`, `after ${method}`, "before purge"];
  for (const phase of phases) {
    const env = { ...broker.env, CRASH_AT: phase };
    const { child, exited } = startNode(["--import", CRASH_AT, UNBUNDLED_CLI, "serve", "--data", dataDir], { env });
    await exited;
    expect([phase, child.signalCode]).toEqual([phase, "SIGKILL"]);
  }
  const controller = await startServe(broker.env, dataDir);
  expect((await compacted).contentExpiredThrough).toBeGreaterThanOrEqual(position);

  expect(await pool.execution(waiting)).toMatchObject({ status: "queued", input: "waiting input" });
  await pool.configure({ [setting]: null });
  const { contentExpiredThrough } = await pool.compact();
  expect(JSON.stringify(await readAllEvents(pool, { payloads: true }))).not.toContain("cancelled input");
  await controller.kill("SIGTERM");
  // Background passes may have taken further snapshots. None is unfinished, or keeps the removed content.
  const snapshots = await withLedger(dataDir, async (ledger) =>
    Array.fromAsync(await ledger.listSnapshotIds("etl"), async (id) => ({
      position: getSnapshotPosition(id),
      commits: await Array.fromAsync(ledger.read(getSnapshotStream("etl", id), 0)),
    })),
  );
  expect(snapshots.map(({ position }) => position)).toContain(contentExpiredThrough);
  for (const { position, commits } of snapshots) {
    if (position <= contentExpiredThrough) expect(commits.at(-1)!.facts).toContain("SnapshotEnded");
    expect(JSON.stringify(commits)).not.toContain("cancelled input");
  }
  expect(await runCli(["audit", "verify", "--data", dataDir])).toMatchObject({ code: 0, stderr: "" });
});
