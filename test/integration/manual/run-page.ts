// Runs a page of the manual in one Bash session, in a project that depends on the package. CONTRIBUTING.md describes the
// conventions of such a page.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { createServer } from "node:net";
import type { AddressInfo } from "node:net";
import { delimiter, join } from "node:path";
import { createInterface } from "node:readline";
import { expect, onTestFinished } from "vitest";
import { getBrokerSearchPath } from "../../../src/cli/broker/program.ts";
import { listCodeBlocks, readPage, ROOT } from "../../support/markdown.ts";
import { CLI, createChildEnv } from "../../support/processes.ts";
import { createTempDir } from "../../support/temp-dir.ts";

const PORT = /(?<=127\.0\.0\.1:|port )\d{4}\b/g;
/** Bash reports a killed job during a later command. */
const JOB_NOTICE = /^bash: line \d+: +\d+ (?:Killed|Terminated).*\n/gm;

export function createProject() {
  const directory = createTempDir();
  mkdirSync(join(directory, "node_modules/.bin"), { recursive: true });
  symlinkSync(ROOT, join(directory, "node_modules/leasehold"));
  symlinkSync(join(ROOT, "examples"), join(directory, "examples"));
  // npm would double the duration of each command. `.ci/check-package` uses the real `npx`.
  for (const [name, command] of Object.entries({ npx: "", leasehold: `node '${CLI}'` }))
    writeFileSync(join(directory, "node_modules/.bin", name), `#!/bin/sh\nexec ${command} "$@"\n`, { mode: 0o755 });
  return directory;
}

async function replacePorts(markdown: string) {
  await using servers = new AsyncDisposableStack();
  const freePorts = new Map<string, number>();
  for (const port of new Set(markdown.match(PORT))) {
    const server = servers.use(createServer().listen(0, "127.0.0.1"));
    await once(server, "listening");
    freePorts.set(port, (server.address() as AddressInfo).port);
  }
  return markdown.replace(PORT, (port) => String(freePorts.get(port)));
}

/** A line that is only `…` matches any number of lines. Column widths are not compared. */
function createOutputPattern(lines: string[]) {
  const toPattern = (line: string) =>
    line
      .split(/ +/)
      .map((word) => word.split("…").map(RegExp.escape).join(".*"))
      .join(" +");
  return new RegExp(`^${lines.map((line) => (line === "…" ? "(?:.*\n)*" : `${toPattern(line)}\n`)).join("")}$`);
}

/** Returns a function that runs a command, and checks its exit code and its output. */
function startShell(cwd: string) {
  const PATH = [join(cwd, "node_modules/.bin"), getBrokerSearchPath()].join(delimiter);
  const shell = spawn("bash", { cwd, env: createChildEnv({ PATH, LEASEHOLD_HTTP_PORT: "0" }), detached: true });
  onTestFinished(() => void process.kill(-shell.pid!, "SIGKILL"));
  const exitCodes = createInterface({ input: shell.stdout })[Symbol.asyncIterator]();
  const outputDirectory = createTempDir();
  let commandCount = 0;

  return async (command: string, expectedLines: string[]) => {
    const outputFile = join(outputDirectory, String(++commandCount));
    shell.stdin.write(`{ ${command}\n} < /dev/null > '${outputFile}' 2>&1; echo $?\n`);
    const exitCode = (await exitCodes.next()).value;
    const readOutput = () =>
      readFileSync(outputFile, "utf8")
        .replace(JOB_NOTICE, "")
        .replace(/(?<=.)$/, "\n");
    expect(exitCode, `${command}\n${readOutput()}`).toBe(/# exits with (\d+)$/.exec(command)?.[1] ?? "0");
    const message = [command, ...expectedLines].join("\n");
    if (!command.endsWith("&")) expect(readOutput(), message).toMatch(createOutputPattern(expectedLines));
    else await expect.poll(readOutput, { message }).toMatch(createOutputPattern([...expectedLines, "…"]));
  };
}

export async function runPage(markdown: string) {
  const cwd = createProject();
  const runCommand = startShell(cwd);
  const blocks = listCodeBlocks(await replacePorts(markdown));
  expect(blocks.map(({ language }) => language)).toContain("console");
  for (const { language, code, fileName } of blocks) {
    if (language === "console") {
      for (const step of code.split(/^\$ /m).slice(1)) {
        const [command, ...expectedLines] = step.trimEnd().split(/(?<!\\)\n/);
        await runCommand(command!, expectedLines);
      }
    } else if (fileName === undefined) {
      throw new Error(`this block is neither a console session nor a named file:\n${code}`);
    } else if (existsSync(join(ROOT, fileName))) {
      expect(readPage(fileName)).toContain(code.slice(code.indexOf("\n")));
    } else {
      writeFileSync(join(cwd, fileName), code);
    }
  }
}
