import * as fc from "fast-check";
import { expect, test } from "vitest";
import { RankedList } from "../../../../src/platform/collections/ranked-list.ts";

type Item = { key: number };

const arbitraryKind = fc.constantFrom(
  "append",
  "append",
  "insert",
  "shift",
  "shift",
  "delete",
  "replace",
  "lookup",
  "list",
);
const operation = fc.record({
  kind: arbitraryKind,
  index: fc.nat(5_000),
  repeatCount: fc.constantFrom(1, 1, 3, 40, 900),
});

test("a ranked list behaves as a sorted array, across block boundaries", async () => {
  const property = fc.property(fc.array(operation, { maxLength: 40, size: "max" }), (operations) => {
    const list = new RankedList<Item>((a, b) => a.key - b.key);
    const sorted: Item[] = [];
    const checks: boolean[] = [];
    function applyOperation(kind: string, index: number) {
      const rank = index % (sorted.length || 1);
      const item = sorted[kind === "shift" ? 0 : rank];
      if (kind === "append" || item === undefined) {
        sorted.push({ key: (sorted.at(-1)?.key ?? 0) + 1 });
        list.add(sorted.at(-1)!);
      } else if (kind === "insert") {
        const key = (item.key + (sorted[rank - 1]?.key ?? item.key - 1)) / 2;
        if (key === item.key || key === sorted[rank - 1]?.key) return;
        sorted.splice(rank, 0, { key });
        list.add(sorted[rank]!);
      } else if (kind === "shift" || kind === "delete") {
        sorted.splice(sorted.indexOf(item), 1);
        checks.push(list.delete(item));
      } else if (kind === "replace") {
        list.replace(item, (sorted[rank] = { ...item }));
      } else {
        checks.push(list.at(rank) === item, list.find({ ...item }) === item, list.getRank(item) === rank);
        checks.push(!list.delete({ ...item }));
      }
    }
    for (const { kind, index, repeatCount } of operations) {
      for (let count = 0; count < repeatCount; count += 1) applyOperation(kind, index * (count + 1));
      checks.push(list.size === sorted.length, list.first() === sorted[0], list.last() === sorted.at(-1));
      if (kind === "list") checks.push([...list].every((item, rank) => item === sorted[rank]));
    }
    expect(checks).not.toContain(false);
    expect([...list]).toEqual(sorted);
  });
  await fc.assert(property, { seed: 20270105, numRuns: 150 });
});
