import * as fc from "fast-check";
import { expect, test } from "vitest";
import { parsePositionOrTime } from "../../../src/cli/common/pool-view.ts";
import { withPoolAt } from "../../../src/audit/time-travel.ts";
import type { PastPool } from "../../../src/audit/time-travel.ts";
import { SERVER_STORES } from "../../support/server-stores.ts";
import { runSteps, arbitrarySteps } from "../../support/histories.ts";
import { createLedgerFile, createSmallPool, writeHistory } from "../../support/audit-fixtures.ts";

const { history } = createSmallPool();

function readAt<Result>(ledger: string, positionOrTime: string | number, read: (pool: PastPool) => Promise<Result>) {
  return withPoolAt({ data: "", ledger }, parsePositionOrTime(String(positionOrTime)), read);
}

test("a query at a past position returns what the live pool returned at that position", async () => {
  const stateQuery = { tenantId: "a", instance: "x" };
  const property = fc.property(arbitrarySteps(30), async (steps) => {
    const expectedByPosition = new Map<number, unknown>();
    const { driver } = runSteps(steps, (live) => {
      const members = live
        .sendRequest("members", {})
        .entries.map((member) => ({ ...member, lastHeartbeatAtUtc: null }));
      expectedByPosition.set(live.head.position, [
        live.sendRequest("queue", {}),
        members,
        live.sendRequest("state", stateQuery).entries,
      ]);
    });
    const ledger = await createLedgerFile(driver.history);
    for (const [position, expected] of expectedByPosition) {
      const actual = readAt(ledger, position, (pool) =>
        Promise.all([pool.queue(), pool.members(), pool.state(stateQuery)]),
      );
      expect(await actual).toEqual(expected);
    }
  });
  await fc.assert(property, { seed: 2, numRuns: 12 });
});

test.each([
  ["SQLite", () => createLedgerFile(history)],
  ...SERVER_STORES.map(([name, createUrl]) => [name, async () => writeHistory(await createUrl(), history)] as const),
])(
  "in %s, every position can be read, also inside a commit, and a time resolves to the last event up to it",
  async (_, createLedger) => {
    const ledger = await createLedger();
    const readViews = async (pool: PastPool) => [
      pool.position,
      await pool.queue(),
      await pool.members(),
      await pool.containers(),
    ];
    for (const { position } of history) expect((await readAt(ledger, position, readViews))[0]).toBe(position);

    const readState = (pool: PastPool) => pool.state({ tenantId: "acme", instance: "shop" });
    expect(await readAt(ledger, "2027-01-01T00:00:00.999Z", readState)).toEqual([]);
    expect(await readAt(ledger, "2027-01-01T01:00:01+01:00", readState)).toEqual([
      { name: "cursor", value: "acme-cursor" },
    ]);
    expect(await readAt(ledger, "2030-01-01", (pool) => pool.containers())).toMatchObject([{ workerId: "w1" }]);
  },
);

test("a position or time outside the history, or a time without a zone, is rejected", async () => {
  const ledger = await createLedgerFile(history);
  await expect(readAt(ledger, 999, (pool) => pool.members())).rejects.toThrow(`ends at position ${history.length}`);
  await expect(readAt(ledger, "2020-01-01", (pool) => pool.members())).rejects.toThrow(/created later, at 2027-01-01/);
  for (const argument of ["0", "-1", "1.5", "yesterday", "2027-01-01T09:00:00"])
    expect(() => parsePositionOrTime(argument)).toThrow();
});
