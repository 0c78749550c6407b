// The content of finished executions is only in the ledger. A restart empties the controller's copies of it.
import { globSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import { removePayloads } from "../../../src/storage/ledger/chain.ts";
import { SqliteLedger } from "../../../src/storage/ledger/sqlite/sqlite-ledger.ts";
import { startFakeKurrentServer } from "../../support/kurrentdb-server.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";
import { keepLedgerInFile } from "../../support/test-ledger.ts";

const getRef = (executionId: string) => ({ tenantId: "acme", executionId });
const getWork = (executionId: string, input: unknown = `secret input of ${executionId}`) => ({
  ...getRef(executionId),
  pipeline: "p",
  input,
});

/** Runs the executions, of which the one with the id `failed` fails its first attempt, and then stops the controller. */
async function finishWork(ids: readonly string[], outputChars = 0) {
  const rig = await startRig();
  const work = ({ executionId, input, attempt, progress }: any) => {
    progress(`secret progress of ${executionId}`);
    if (executionId === "failed" && attempt === 1) throw new Error("secret error");
    return `output for ${input}`.padEnd(outputChars);
  };
  const member = await rig.startMember({ work, slots: 8 });
  await Promise.all(ids.map(async (id) => rig.pool.result(await rig.pool.submit(getWork(id)))));
  await member.close();
  await rig.stopController();
  return { ...rig, work };
}

test("reads, duplicate submits and retries get the content from the ledger, and no projection file has it", async () => {
  const { pool, dataDir, startController, startMember, work } = await finishWork(["done", "failed"]);
  const files = globSync(join(dataDir, "projections/*/*.db*"));
  expect(files.map((path) => readFileSync(path).includes("secret"))).toEqual([false]);
  await startController();

  expect(await pool.execution(getRef("done"))).toMatchObject({
    input: "secret input of done",
    output: "output for secret input of done",
    progress: "secret progress of done",
  });
  expect((await pool.result(getRef("failed"))).error?.message).toBe("secret error");
  expect((await pool.submit(getWork("done"))).duplicate).toBe(true);
  await expect(pool.submit(getWork("done", "other"))).rejects.toMatchObject({ code: "execution_conflict" });
  await startMember({ work });
  await pool.retry(getRef("failed"));
  expect((await pool.result(getRef("failed"))).output).toBe("output for secret input of failed");
  expect(await readAllEvents(pool, { types: ["ExecutionRetried"], payloads: true })).toMatchObject([
    { data: { submit: { pipeline: "p", attempts: 1 } }, payload: { input: "secret input of failed" } },
  ]);
});

test("a command that waits for content is still decided before its sender's next request", async () => {
  const { pool, connection, startController } = await finishWork(["failed"]);
  await startController();
  await pool.info();
  const { requestJson } = await connectPlainClient(connection, "leasehold.inbox.admin");
  const replies = await requestJson(["retry", "cancel"].map((op) => ({ op, correlationId: op, ...getRef("failed") })));
  expect(replies).toMatchObject([{ result: "retried" }, { result: "cancelled" }]);
});

test("pages of large outputs are complete and in order", async () => {
  const ids = Array.from({ length: 24 }, (_, index) => `e${index}`);
  const { pool, startController } = await finishWork(ids, 200_000);
  await startController();
  const expected = ids.map((id) => `output for secret input of ${id}`);
  const listed = [];
  for (let after: string | null | undefined; after !== null;) {
    const page = await pool.executions({ after });
    listed.push(...page.entries);
    after = page.next;
  }
  const results = await Promise.all(ids.map((id) => pool.result(getRef(id))));
  for (const entries of [listed, results]) expect(entries.map(({ output }) => String(output).trim())).toEqual(expected);
});

test("requests for neighbouring executions share their reads", async () => {
  keepLedgerInFile();
  const ids = Array.from({ length: 300 }, (_, index) => `e${index}`);
  const { pool, startController } = await finishWork(ids);
  await startController();
  await pool.info();
  const read = vi.spyOn(SqliteLedger.prototype, "read");
  onTestFinished(() => read.mockRestore());
  expect((await pool.executions({ limit: 300 })).entries.filter(({ output }) => output)).toHaveLength(300);
  const submits = await Promise.all(ids.map((id) => pool.submit(getWork(id))));
  expect(submits.every(({ duplicate }) => duplicate)).toBe(true);
  expect(read.mock.calls.length).toBeLessThan(30);
});

test("a payload that is missing without a record is corruption, and other requests are still served", async () => {
  keepLedgerInFile();
  const { pool, dataDir, startController } = await finishWork(["done", "intact"]);
  const ledger = new SqliteLedger(join(dataDir, "ledger.db"));
  const rewritePayloads = (commit: any) => removePayloads(commit, ({ data }: any) => data.executionId === "done");
  await ledger.redact("etl", { ranges: [[1, (await ledger.readHead("etl")).position]], rewritePayloads });
  await ledger.close();
  await startController();
  for (const call of [() => pool.execution(getRef("done")), () => pool.submit(getWork("done"))])
    await expect(call()).rejects.toMatchObject({ code: "ledger_damaged", message: /payload is missing/ });
  expect((await pool.execution(getRef("intact"))).input).toBe("secret input of intact");
});

test.for(["SQLite", "KurrentDB"])(
  "on %s, the input of work that outlived a trim is read from the snapshot",
  async (store) => {
    keepLedgerInFile();
    if (store === "KurrentDB") vi.stubEnv("LEASEHOLD_TEST_ESDB_URL", (await startFakeKurrentServer()).url);
    const { pool, startMember, stopController, startController } = await startRig();
    const ref = await pool.submit(getWork("outlived"));
    const { position } = await pool.info();
    await pool.configure({ retentionMs: 1_000 });
    await expect.poll(async () => (await pool.compact()).trimmedThrough).toBeGreaterThanOrEqual(position);
    await pool.configure({ retentionMs: null });
    await startMember({ work: () => "output" });
    await pool.result(ref);
    await stopController();
    await startController();
    expect(await pool.execution(ref)).toMatchObject({ input: "secret input of outlived", output: "output" });
    await expect(pool.submit(getWork("outlived", "other"))).rejects.toMatchObject({ code: "execution_conflict" });
  },
);
