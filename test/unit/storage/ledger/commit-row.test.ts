import { expect, test } from "vitest";
import { EMPTY_HEAD } from "../../../../src/storage/ledger/ledger.ts";
import { decodeRows, encodeEvents } from "../../../../src/storage/ledger/commit-row.ts";
import { compressFacts, decompressFacts } from "../../../../src/storage/ledger/facts-compression.ts";

const createCommit = (facts: string, payloads: string[]) =>
  ({ format: 2, previous: EMPTY_HEAD, position: payloads.length, hash: "hash", facts, payloads }) as const;
const decodeColumns = (position: number, events: Uint8Array, facts: Uint8Array) =>
  decodeRows([[1, position, "hash", events, facts]], 0, [EMPTY_HEAD.hash])[0];

// The frame's size field has one, two or four bytes, and follows a window descriptor in a large frame.
test.each([2, 255, 256, 65_791, 65_792, 3_000_000])("facts of %i bytes are restored", (length) => {
  const commit = createCommit("x".repeat(length), [""]);
  expect(decodeColumns(1, encodeEvents(commit), compressFacts(commit.facts))).toEqual(commit);
});

test.each(["", "    "])("payloads are restored before the padding %j", (padding) => {
  const commit = createCommit("[]", ["", 'salt{"input":"größe 😀"}', "", "", "ab".repeat(32), ""]);
  const events = Buffer.concat([encodeEvents(commit), Buffer.from(padding)]);
  expect(decodeColumns(6, events, compressFacts(commit.facts))).toEqual(commit);
});

test("a truncated frame is a broken chain", () => {
  const facts = compressFacts("x".repeat(1_000)).subarray(0, 3);
  expect(() => decodeColumns(1, Buffer.from("\n"), facts)).toThrow("its commit cannot be decompressed");
});

const TEXTS = ["[]", "größe 😀".repeat(40), "y".repeat(70_000), "[4]"];
const createRows = (frames: Uint8Array[]) =>
  frames.map((frame, index): any => [index + 1, index + 1, `h${index}`, Buffer.from("\n"), frame]);
const listFacts = (rows, after = 0) => decodeRows(rows, after, []).map(({ facts }) => facts);

test("the frames of a batch are decompressed together", () => {
  expect(decompressFacts(TEXTS.map(compressFacts))).toEqual(TEXTS);
});

test.each([
  ["is truncated", (frame) => frame.subarray(0, -1)],
  ["is empty", () => new Uint8Array()],
  ["is followed by another", (frame) => Buffer.concat([frame, frame])],
  ["declares 4 GiB", (frame) => Buffer.from(frame).fill(0xff, 5, 9)],
])("a batch ends before a frame that %s, and the next begins with an error", (_, corrupt) => {
  const frames = TEXTS.map(compressFacts);
  const rows = createRows(frames.with(2, corrupt(frames[2])));
  expect(listFacts(rows)).toEqual(TEXTS.slice(0, 2));
  expect(() => listFacts(rows.slice(2), 2)).toThrow(expect.objectContaining({ position: 3 }));
});

test("a batch ends before a missing row", () => {
  const rows = createRows(TEXTS.map(compressFacts)).toSpliced(1, 1);
  expect(listFacts(rows)).toEqual(TEXTS.slice(0, 1));
  expect(() => listFacts(rows.slice(1), 1)).toThrow("the event is missing");
});
