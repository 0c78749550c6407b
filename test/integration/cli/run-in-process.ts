// Runs commands in the test's process, which avoids a Node.js startup for each. Only one may run at a time.
import { onTestFinished, vi } from "vitest";
import type { PoolConfig } from "leasehold";
import { runCommand } from "../../../src/cli/program.ts";
import { startRig } from "../../support/rig.ts";
import { readLedgerUrl } from "../../support/test-ledger.ts";

/** Splits `line` as a shell does. Supports unquoted and fully quoted arguments. */
export const splitArguments = (line: string) =>
  [...line.matchAll(/'([^']*)'|"([^"]*)"|(\S+)/g)].map(([, single, double, unquoted]) => single ?? double ?? unquoted!);

/** `extraArgs` are appended without splitting. */
export async function runInProcess(line: string, ...extraArgs: string[]) {
  const output = { stdout: "", stderr: "" };
  const spies = (["stdout", "stderr"] as const).map((name) =>
    vi.spyOn(process[name], "write").mockImplementation((chunk) => Boolean((output[name] += String(chunk)))),
  );
  await runCommand([...splitArguments(line), ...extraArgs]);
  for (const spy of spies) spy.mockRestore();
  const code = process.exitCode ?? 0;
  process.exitCode = undefined;
  return { code, ...output };
}

async function readStdout(line: string, ...extraArgs: string[]) {
  const { code, stdout, stderr } = await runInProcess(line, ...extraArgs);
  if (code !== 0) throw new Error(`${line} exited with ${code}: ${stderr}`);
  return stdout;
}

export const runForJson = async (line: string, ...extraArgs: string[]) =>
  JSON.parse(await readStdout(line, ...extraArgs, "--json"));

export const runForLines = async (line: string, ...extraArgs: string[]) =>
  (await readStdout(line, ...extraArgs)).trimEnd().split("\n");

/** Parses the command's table into one object for each row, keyed by column heading. */
export async function runForTable(line: string, ...extraArgs: string[]) {
  const [headings, ...rows] = (await runForLines(line, ...extraArgs)).map((row) => row.split(/ {2,}/));
  return rows.map((cells) => Object.fromEntries(headings!.map((heading, column) => [heading, cells[column]])));
}

/** Starts a rig, and sets the environment variables that connect commands to it. */
export async function startCliRig(config?: PoolConfig) {
  const rig = await startRig(config);
  for (const [name, value] of Object.entries(rig.broker.env)) vi.stubEnv(name, value);
  vi.stubEnv("LEASEHOLD_LEDGER", readLedgerUrl(rig.dataDir));
  onTestFinished(() => void vi.unstubAllEnvs());
  return rig;
}
