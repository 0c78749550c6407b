import { runInNewContext } from "node:vm";
import { expect, test } from "vitest";
import { toFailure } from "../../../../src/sdk/member/failure.ts";
import { MAX_ERROR_CHARS } from "../../../../src/protocol/limits.ts";

const cyclic = new Error("inner");
cyclic.cause = cyclic;

test.for<[string, unknown, string]>([
  ["a string", "out of paper", "out of paper"],
  ["a cycle", cyclic, "inner"],
  ["an error of another realm", runInNewContext("new Error('inner')"), "inner"],
  ["an object with a message", { code: "E1", message: "inner", password: "hunter2" }, "E1: inner"],
  ["any other object", { status: 429, headers: { authorization: "hunter2" } }, "{ status: 429, headers: [Object] }"],
  ["a suppressed error", new SuppressedError("close", "read", "both"), "both) (caused by close) (caused by read"],
])("a cause that is %s is in the message", ([, cause, expected]) => {
  expect(toFailure(new Error("outer", { cause })).message).toBe(`outer (caused by ${expected})`);
});

test("a long message is truncated after redaction, and does not displace its cause", () => {
  const error = new Error("hunter2".repeat(10_000), { cause: new Error("inner") });
  const { message, stack } = toFailure(error, undefined, (value) => value.replaceAll("hunter2", "[password]"));
  expect(message).toMatch(/^\[password\].*… \(caused by inner\)$/);
  expect([message.length, stack!.length <= MAX_ERROR_CHARS]).toEqual([MAX_ERROR_CHARS, true]);
  expect(message + stack).not.toContain("hunt");
});
