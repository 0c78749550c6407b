// Real processes for a test. Each is killed when the test ends.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";
import { onTestFinished } from "vitest";
import { resolveLedgerUrl, readLedgerUrl } from "./test-ledger.ts";

export const CLI = fileURLToPath(new URL("../../dist/bin/leasehold.js", import.meta.url));
/** For a test that patches a module of the command with `--import`. */
export const UNBUNDLED_CLI = fileURLToPath(new URL("../../dist/src/cli/main.js", import.meta.url));

export interface ProcessOptions {
  env?: Record<string, string>;
  cwd?: string;
  input?: string | Uint8Array;
}

/** The test's environment without its `LEASEHOLD_` variables, and then `env`. */
export function createChildEnv(env: ProcessOptions["env"]) {
  const inherited = Object.entries(process.env).filter(([name]) => !name.startsWith("LEASEHOLD_"));
  return { ...Object.fromEntries(inherited), ...env };
}

export function startNode(args: string[], { env, cwd, input }: ProcessOptions = {}) {
  const child = spawn(process.execPath, args, { cwd, env: createChildEnv(env) });
  const exited = once(child, "close").then(([code]) => code as number | null);
  const kill = (signal: NodeJS.Signals = "SIGKILL") => {
    child.kill(signal);
    return exited;
  };
  onTestFinished(() => kill().then(() => {}));
  if (input !== undefined) child.stdin.end(input);

  const output = { stdout: [] as string[], stderr: [] as string[] };
  const readers = (["stdout", "stderr"] as const).map((name) =>
    createInterface({ input: child[name] }).on("line", (line) => output[name].push(line)),
  );

  /** Resolves with the first past or future line of stdout or stderr that matches `pattern`. */
  function waitForLine(pattern: RegExp) {
    return new Promise<string>((resolve, reject) => {
      const earlier = [...output.stdout, ...output.stderr].find((each) => pattern.test(each));
      if (earlier !== undefined) return resolve(earlier);
      for (const reader of readers) reader.on("line", (each) => pattern.test(each) && resolve(each));
      void exited.then((code) =>
        reject(new Error(`exited with ${code} before ${pattern}:\n${output.stderr.join("\n")}`)),
      );
    });
  }

  return {
    child,
    pid: child.pid!,
    ...output,
    exited,
    waitForLine,
    kill,
    sendSignal: (name: NodeJS.Signals) => child.kill(name),
  };
}

const addLedgerVariable = (ledger: string | undefined, env: ProcessOptions["env"]) => ({
  ...(ledger && { LEASEHOLD_LEDGER: ledger }),
  ...env,
});

/** Runs one CLI command until it exits. */
export async function runCli(args: string[], options: ProcessOptions = {}) {
  const dataDir = args.includes("--data") ? args[args.indexOf("--data") + 1] : options.env?.["LEASEHOLD_DATA"];
  const env = addLedgerVariable(dataDir && readLedgerUrl(dataDir), options.env);
  const { exited, stdout, stderr } = startNode([CLI, ...args], { input: "", ...options, env });
  return { code: await exited, stdout: stdout.join("\n"), stderr: stderr.join("\n") };
}

/** Starts `leasehold serve`, and resolves when it is the leader or a standby of each of its pools. */
export async function startServe(env: Record<string, string>, dataDir: string, ...args: string[]) {
  const ledger = env["LEASEHOLD_LEDGER"] || args.includes("--ledger") ? undefined : resolveLedgerUrl(dataDir);
  const server = startNode([CLI, "serve", "--data", dataDir, ...args], { env: addLedgerVariable(ledger, env) });
  const { controllerId } = JSON.parse(await server.waitForLine(/"msg":"ready"/));
  return { ...server, controllerId: controllerId as string };
}
