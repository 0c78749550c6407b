import { execFileSync } from "node:child_process";
import { expect, test } from "vitest";
import { CLI } from "../../support/processes.ts";

test("the built command is executable, so a link to it works after a rebuild", () => {
  expect(execFileSync(CLI, ["--version"], { encoding: "utf8" })).toMatch(/^\d+\.\d+\.\d+/);
});
