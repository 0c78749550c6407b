// `fixtures/format-2` is a pool in ledger format 2 after a trim, a content expiry and an erasure, so part of its state
// exists only in snapshots. Never regenerate it with a later release. Its clock was set to 2099, so nothing in it is due.
import { readFileSync } from "node:fs";
import { copyFile } from "node:fs/promises";
import { join } from "node:path";
import { expect, test } from "vitest";
import { runCli } from "../../support/processes.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { readResults } from "./read-results.ts";
import { serveData } from "./serve-data.ts";

const FIXTURE = join(import.meta.dirname, "../../fixtures/format-2");
const { cursor, auditResult, answers } = JSON.parse(readFileSync(join(FIXTURE, "answers.json"), "utf8"));
const { head } = auditResult;

test.each([
  ["ledger", (data: string) => copyFile(join(FIXTURE, "ledger.db"), join(data, "ledger.db"))],
  [
    "export",
    (data: string) => runCli(["ledger", "import", join(FIXTURE, "export.jsonl"), "--pool", "etl", "--data", data]),
  ],
])("its %s gives the same results, and its snapshots are recomputed", async (_, install) => {
  const data = createTempDir();
  await install(data);
  const { stdout } = await runCli([
    "audit",
    "verify",
    "--data",
    data,
    "--head",
    `${head.position}:${head.hash}`,
    "--json",
  ]);
  expect(JSON.parse(stdout).pools).toMatchObject([{ ...auditResult, head: expect.anything() }]);

  const { pool } = await serveData(data);
  expect(await readResults(pool, cursor, head.position)).toMatchObject(answers);
});
