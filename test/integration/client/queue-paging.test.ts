import { expect, test } from "vitest";
import { startHttpServer } from "../http/http-server.ts";
import { runCli } from "../../support/processes.ts";

test("the SDK, HTTP and the CLI list each entry of a deep queue once while members work", async () => {
  const { pool, addMember, http, broker } = await startHttpServer();
  const [tenantCount, entriesPerTenant] = [5, 3_600];
  await Promise.all(
    Array.from({ length: tenantCount * entriesPerTenant }, (_, index) =>
      pool.submit({ tenantId: `t${index % tenantCount}`, executionId: `e${index}`, pipeline: "p" }),
    ),
  );
  const startedIds = new Set();
  let onStart = () => {};
  const waitForStart = () => new Promise((resolve) => (onStart = resolve));
  await addMember({
    async work({ executionId }) {
      startedIds.add(executionId);
      onStart();
      await new Promise((resolve) => setTimeout(resolve, 5));
    },
  });

  const readPages = async (readPage) => {
    const entries = [];
    let after;
    do {
      const page = await readPage(after);
      entries.push(...page.entries);
      after = page.next;
      await waitForStart();
    } while (after !== null);
    return entries;
  };
  const fromSdk = await readPages((after) => pool.queue({ limit: 2_000, after }));
  const fromHttp = await readPages(
    async (after) => (await http.get(`queue?limit=2000${after ? `&after=${after}` : ""}`)).body,
  );
  const { stdout } = await runCli(["queue", "--limit", "20000", "--json"], { env: broker.env });
  // A lease that was granted during the last page is in `startedIds` once the next execution starts.
  await waitForStart();

  for (const entries of [fromSdk, fromHttp, JSON.parse(stdout).entries]) {
    const ids = new Set(entries.map(({ executionId }) => executionId));
    expect(ids.size).toBe(entries.length);
    expect(ids.union(startedIds).size).toBe(tenantCount * entriesPerTenant);
  }
  expect(startedIds.size).toBeLessThan(tenantCount * entriesPerTenant);
});
