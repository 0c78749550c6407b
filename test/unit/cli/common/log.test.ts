import { expect, onTestFinished, test, vi } from "vitest";
import { createLog } from "../../../../src/cli/common/log.ts";
import { EDGE_CASE_IDS } from "../../../support/edge-case-ids.ts";

test("a user's string in a log adds no line, contains no terminal control character, and parses back unchanged", () => {
  const write = vi.spyOn(process.stderr, "write").mockReturnValue(true);
  onTestFinished(() => write.mockRestore());
  const values = [...EDGE_CASE_IDS, '\n{"level":60,"msg":"forged"}\r', "\u001b[2J\u009b31m\u007f"];
  const log = createLog();
  for (const value of values) log.error({ tenantId: value, err: new Error(value) }, value);

  const lines = write.mock.calls.map(([line]) => String(line));
  expect(lines.filter((line) => /[\p{Cc}\u202e\u2028]/u.test(line.slice(0, -1)))).toEqual([]);
  expect(lines.map((line) => JSON.parse(line))).toMatchObject(
    values.map((value) => ({ tenantId: value, msg: value, err: { message: value } })),
  );
});
