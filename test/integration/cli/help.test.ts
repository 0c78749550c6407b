import { readFileSync } from "node:fs";
import type { Command } from "commander";
import { expect, test } from "vitest";
import { createProgram } from "../../../src/cli/program.ts";
import { runInProcess, runForLines, splitArguments } from "./run-in-process.ts";

const listCommandNames = (command: Command): string[] =>
  command.commands.flatMap((subcommand) =>
    subcommand.commands.length === 0
      ? [subcommand.name()]
      : listCommandNames(subcommand).map((name) => `${subcommand.name()} ${name}`),
  );
const COMMANDS = listCommandNames(createProgram());

/** Asserts that `example` parses, without running its action. */
async function expectParses(example: string) {
  const parsed = new Error("parsed");
  const program = createProgram().hook("preAction", () => Promise.reject(parsed));
  const args = splitArguments(example.replace(/ +[>|#] .*/, "")).slice(1);
  await expect(program.parseAsync(args, { from: "user" }), example).rejects.toBe(parsed);
}

test.for(COMMANDS)("the help of %s has examples that it accepts", async (name) => {
  const examples = (await runForLines(`${name} --help`)).filter((line) => line.startsWith(`  leasehold ${name}`));
  expect(examples).not.toEqual([]);
  for (const example of examples) await expectParses(example);
});

test("the manual names every command, and its examples are accepted", async () => {
  const manual = readFileSync(new URL("../../../docs/reference/cli.md", import.meta.url), "utf8");
  expect(COMMANDS.filter((name) => !manual.includes(`\`${name}`))).toEqual([]);
  for (const example of manual.match(/^leasehold .*/gm)!) await expectParses(example);
});

test("help and the version go to stdout, and a missing command is a usage error", async () => {
  expect(await runForLines("--version")).toEqual([expect.stringMatching(/^\d+\.\d+\.\d+/)]);
  expect(await runForLines("help submit")).toEqual(await runForLines("submit --help"));
  expect(await runInProcess("")).toMatchObject({ code: 2, stdout: "", stderr: expect.stringContaining("Usage:") });
});
