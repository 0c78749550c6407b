// `fixtures/first-release` is what the first release wrote, and `answers.json` is that release's query results for it.
// Never regenerate it with a later release. Its clock was set to 2099, and a pool's time never decreases, so nothing in it
// expires or becomes due.
import { cpSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { startMember } from "leasehold/member";
import { expect, onTestFinished, test } from "vitest";
import { runCli } from "../../support/processes.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { projectionOptions, readResults } from "./read-results.ts";
import { serveData } from "./serve-data.ts";

const FIXTURE = join(import.meta.dirname, "../../fixtures/first-release");
const {
  cursor,
  issuedToken,
  verdict: auditResult,
  answers: expected,
} = JSON.parse(readFileSync(join(FIXTURE, "answers.json"), "utf8"));
const notedHead = `${auditResult.head.position}:${auditResult.head.hash}`;

function copyFixture() {
  const directory = createTempDir();
  cpSync(FIXTURE, directory, { recursive: true });
  return { directory, data: join(directory, "data") };
}

/** The first release's results, after this release has also appended `FormatUpgraded` and the like. */
function expectAfter(eventCount: number) {
  return { ...expected, info: { ...expected.info, position: expected.info.position + eventCount } };
}

test("its data directory gives the same results, and its tokens, cursor, head and client checkpoint stay valid", async () => {
  const { directory, data } = copyFixture();
  const verifyHead = async () =>
    JSON.parse((await runCli(["audit", "verify", "--data", data, "--head", notedHead, "--json"])).stdout);
  expect(await verifyHead()).toMatchObject({ ok: true, pools: [auditResult] });
  const { pool, connection, httpUrl } = await serveData(data);
  expect(await readResults(pool, cursor, auditResult.head.position)).toMatchObject(expectAfter(1));

  const listExecutions = async (token: string) => {
    const response = await fetch(`${httpUrl}/v1/pools/etl/executions`, {
      headers: { authorization: `Bearer ${token}` },
    });
    return ((await response.json()) as any).entries;
  };
  expect(await listExecutions(readFileSync(join(data, "http-token"), "utf8").trim())).toMatchObject(
    expected.executions,
  );
  const ownIds = expected.executions
    .filter(({ tenantId }: any) => tenantId === "acme")
    .map(({ executionId }: any) => ({ executionId }));
  expect(await listExecutions(issuedToken)).toMatchObject(ownIds);

  const initial = () => expect.unreachable("the client's checkpoint was not used");
  const checkpoint = join(directory, "client-checkpoint");
  const projected = await Array.fromAsync(pool.project({ ...projectionOptions, initial, checkpoint }));
  expect(Object.fromEntries(projected.at(-1)!.state)).toEqual({ acme: 6, zeta: 5 });

  const member = await startMember({ ...connection, pool: "etl", work: ({ input }) => input });
  onTestFinished(() => member.close());
  expect(await pool.result({ tenantId: "acme", executionId: "queued-1" })).toMatchObject({ output: [1, null] });
  expect(await verifyHead()).toMatchObject({ ok: true });
});

test.each([
  ["export imports", (directory: string) => ["import", join(directory, "export.jsonl"), "--pool", "etl"]],
  ["ledger file restores", (directory: string) => ["restore", join(directory, "data", "ledger.db")]],
])("its %s with the same results", async (_, getArguments) => {
  const data = createTempDir();
  expect(await runCli(["ledger", ...getArguments(copyFixture().directory), "--data", data])).toMatchObject({ code: 0 });
  const { pool } = await serveData(data);
  expect(await readResults(pool, cursor, auditResult.head.position)).toMatchObject(expectAfter(2));
});
