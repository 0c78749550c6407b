// docs/reference/protocol.md is the only specification for the author of a member in another language.
import { readFileSync } from "node:fs";
import { expect, test } from "vitest";
import { errorCodes } from "../../../src/protocol/errors.ts";
import { operations } from "../../../src/protocol/operations.ts";
import { executionGrant } from "../../../src/protocol/results.ts";
import { encodeToken } from "../../../src/protocol/subjects.ts";

const page = readFileSync(new URL("../../../docs/reference/protocol.md", import.meta.url), "utf8");

test("the page names every operation and every error code", () => {
  expect([...Object.keys(operations), ...errorCodes].filter((name) => !page.includes(`\`${name}\``))).toEqual([]);
});

test("the page's examples are valid", () => {
  const rows = [.../\| Id .*?\n\n/s.exec(page)![0].matchAll(/\| `(.*?)` +\| `(.*?)`/g)];
  expect(rows).toHaveLength(3);
  for (const [, id, token] of rows) expect(encodeToken(id)).toBe(token);
  const grant = JSON.parse(/```json\n(.*?)```/s.exec(page)![1]);
  expect(executionGrant.parse(grant)).toEqual(grant);
});
