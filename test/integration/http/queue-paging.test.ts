import { expect, test } from "vitest";
import type { QueueEntry } from "../../../src/protocol/results.ts";
import { Driver } from "../../support/driver.ts";
import { startHttpServer } from "./http-server.ts";

function createBusyPool() {
  const driver = new Driver();
  for (const tenantId of ["a", "b", "c"]) {
    for (let index = 0; index < 40; index += 1)
      driver.submit(tenantId, `${tenantId}${index}`, { executionClass: index % 2 });
  }
  const member = driver.registerProcess("m");
  const releaseAndReadPage = async (after: string | null, tenantId?: string) => {
    member.release();
    return driver.sendRequest("queue", { tenantId, after, limit: 10 });
  };
  const listRemainingIds = (tenantId?: string) =>
    getExecutionIds(driver.sendRequest("queue", { tenantId, limit: 1_000 }).entries);
  return { driver, releaseAndReadPage, listRemainingIds };
}

const getExecutionIds = (entries: QueueEntry[]) => entries.map(({ executionId }) => executionId);

test("a tenant's pages omit and duplicate no entry while the ring rotates between them", async () => {
  const { releaseAndReadPage, listRemainingIds } = createBusyPool();
  const ids = [];
  for (let page = await releaseAndReadPage(null, "c"); ; page = await releaseAndReadPage(page.next, "c")) {
    ids.push(...getExecutionIds(page.entries));
    if (page.next === null) break;
  }
  expect(ids).toHaveLength(40);
  expect(ids.slice(-listRemainingIds("c").length)).toEqual(listRemainingIds("c"));
});

test("the adapterPool route streams a long queue in order, and lists each remaining entry once", async () => {
  const { http, pool, broker } = await startHttpServer();
  await pool.configure({ lender: "lender" });
  // About 1 KB for each entry makes the response larger than the sockets' buffers.
  const padName = (name: string) => name.padEnd(256, "-");
  const refs = Array.from({ length: 18_000 }, (_, index) => ({
    tenantId: padName(`t${index % 3}`),
    executionId: padName(`e${index}`),
  }));
  await Promise.all(refs.map((ref) => pool.submit({ ...ref, pipeline: padName("p") })));
  const path = "/lender/v1/adapterPool/etl/queue";

  const response = await http.send(path);
  // If the route had read the whole queue before it responded, the last entry would be listed despite this.
  const [first, last] = [refs[0]!, refs.at(-1)!];
  await Promise.all([pool.cancel(first), pool.cancel(last)]);
  const expected = [0, 1, 2]
    .flatMap((tenantIndex) => refs.filter((_, index) => index % 3 === tenantIndex))
    .slice(0, -1);
  expect(getExecutionIds((await response.json()) as QueueEntry[]).join()).toBe(
    expected.map((ref) => ref.executionId).join(),
  );

  const aborted = await http.send(path);
  await broker.kill();
  void http.process.kill("SIGTERM");
  await expect(aborted.text()).rejects.toThrow("terminated");
});

test("pages of the queued executions list each remaining one once while the ring rotates", () => {
  const { driver, releaseAndReadPage, listRemainingIds } = createBusyPool();
  const ids = [];
  let after: string | null = null;
  do {
    void releaseAndReadPage(null);
    const page: any = driver.sendRequest("executions", { status: "queued", after, limit: 10 });
    ids.push(...getExecutionIds(page.entries));
    after = page.next;
  } while (after !== null);
  // The first entry of the queue is the running execution.
  expect(ids).toEqual(expect.arrayContaining(listRemainingIds().slice(1)));
  expect(new Set(ids).size).toBe(ids.length);
});
