import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import { SqliteAppender } from "../../../src/storage/ledger/sqlite/sqlite-appender.ts";
import { openLedgerFile } from "../../../src/storage/ledger/sqlite/sqlite-file.ts";
import { SqliteWriter } from "../../../src/storage/ledger/sqlite/sqlite-writer.ts";
import { startRig } from "../../support/rig.ts";
import { createTempDir } from "../../support/temp-dir.ts";

const INPUTS = [
  "x".repeat(100_000),
  "small",
  'Grüße, "привет" 注文 📦\n'.repeat(3_000),
  Array.from({ length: 2_000 }, (_, id) => ({ id, price: id / 7, balance: -0, tags: ["a", null] })),
  Object.fromEntries(Array.from({ length: 5_000 }, (_, id) => [id, "\0"])),
  "y".repeat(20_000),
];

test("large inputs and outputs reach the member and the client unchanged, before and after a restart", async () => {
  const { pool, startMember, stopController, startController } = await startRig();
  await startMember({ work: ({ input }) => ({ echo: input }), slots: 4 });
  const submissions = [...INPUTS, ...INPUTS].map((input, index) => ({
    tenantId: `tenant-${index % 3}`,
    executionId: `e${index}`,
    pipeline: "p",
    input,
  }));
  await Promise.all(submissions.map(async (submission) => pool.result(await pool.submit(submission))));

  async function checkExecutions() {
    for (const submission of submissions) {
      const { tenantId, executionId, input } = submission;
      const execution = await pool.execution({ tenantId, executionId });
      expect([execution.input, execution.output]).toEqual([input, { echo: input }]);
      expect((await pool.submit(submission)).duplicate).toBe(true);
      await expect(pool.submit({ ...submission, input: [input] })).rejects.toMatchObject({
        code: "execution_conflict",
      });
    }
  }
  await checkExecutions();
  await stopController();
  await startController();
  await checkExecutions();
});

test("the write-ahead log still restarts while a second thread checkpoints it", async () => {
  const path = join(createTempDir(), "ledger.db");
  const database = openLedgerFile(path, false);
  const appender = new SqliteAppender(path, database);
  onTestFinished(() => appender.close().then(() => database.close()));
  let now = 0;
  vi.spyOn(performance, "now").mockImplementation(() => (now += 5));
  const threadAppend = vi.spyOn(SqliteWriter.prototype, "append");
  const checkpointWal = vi.spyOn(SqliteWriter.prototype, "checkpointWal");
  onTestFinished(() => void vi.restoreAllMocks());
  const events = Buffer.alloc(800_000, "x");
  const countConcurrentCheckpoints = () =>
    checkpointWal.mock.contexts.filter((thread) => thread !== threadAppend.mock.contexts[0]).length;
  let last = 0;
  async function appendRow() {
    const expected = last === 0 ? "" : `h${last}`;
    const row = { pool: "p", first: ++last, last, hash: `h${last}`, events, facts: null, expected };
    expect(await appender.append([row])).toEqual([true]);
  }
  await vi.waitUntil(
    async () => {
      await appendRow();
      return threadAppend.mock.calls.length > 0 && countConcurrentCheckpoints() > 0;
    },
    { timeout: 20_000 },
  );

  // Each restart of the log increments the checkpoint sequence number in its header.
  const readRestartCount = () => readFileSync(`${path}-wal`).readUInt32BE(12);
  const [restartCount, checkpointCount] = [readRestartCount(), countConcurrentCheckpoints()];
  while (countConcurrentCheckpoints() < checkpointCount + 10) await appendRow();
  expect(readRestartCount()).toBeGreaterThan(restartCount);
});
