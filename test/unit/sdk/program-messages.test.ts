import { expect, test } from "vitest";
import { MessageParser } from "../../../src/sdk/program/messages.ts";

function parseChunks(...chunks: (string | Buffer)[]) {
  const parser = new MessageParser();
  return chunks.flatMap((chunk) => [...parser.parseChunk(Buffer.from(chunk))]);
}

test("messages are the same wherever the stream is split", () => {
  const bytes = Buffer.from(
    '\ufeff{"type":"ready","labels":null}\r\n\n{"type":"complete","token":1,"output":"é😀"}\n{"ty',
  );
  for (let index = 0; index <= bytes.length; index += 1) {
    expect(parseChunks(bytes.subarray(0, index), bytes.subarray(index))).toEqual([
      { type: "ready" },
      { type: "complete", token: 1, output: "é😀" },
    ]);
  }
});

test("a long line that arrives byte by byte is complete", () => {
  const message = { type: "complete", token: 1, output: "0123456789".repeat(1_000) };
  expect(parseChunks(...`${JSON.stringify(message)}\n`.split(""))).toEqual([message]);
});

test("only number literals are replaced", () => {
  const line = String.raw`{"type":"complete","token":1,"output":["\"NaN",NaN,-1.5e3,9007199254740993,9007199254740991]}`;
  expect(parseChunks(`${line}\n`)).toMatchObject([{ output: ['"NaN', Infinity, -1500, Infinity, 2 ** 53 - 1] }]);
});

test.for([
  ["{'type': 'ready'}", "not JSON"],
  [`"${'\\"'.repeat(1_000_000)}`, "not JSON"],
  ['{"type":"complete","token":1,"output":"\xe9"}', "not UTF-8"],
  ["[]", '"type" is not one of ready, complete'],
  ['{"type":"constructor"}', '"type" is not one of'],
  ['{"type":"complete"}', 'invalid field "token", which must be a JSON number'],
  ['{"type":"complete","token":1,"ouput":1}', 'unknown field "ouput"; its fields are token, output'],
  ['{"type":"retryAfter","token":1,"delayMs":"5"}', 'invalid field "delayMs"'],
])("invalid line %# is rejected", ([line, problem]) => {
  expect(() => parseChunks(Buffer.from(`${line}\n`, "latin1"))).toThrow(problem);
});
