import { readFileSync, statSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { CLI, runCli, startNode } from "../../support/processes.ts";
import { isRunning } from "../../support/supervised.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { splitArguments } from "./run-in-process.ts";

const listChildPids = (pid: number) =>
  readFileSync(`/proc/${pid}/task/${pid}/children`, "utf8").split(" ").filter(Boolean).map(Number);

/** As `npm start` runs it, but on a free port. */
const startDev = (cwd: string, ...args: string[]) =>
  startNode([CLI, "dev", "--port", "0", ...args], { cwd, env: { npm_execpath: "npm" } });

test("the demo shows round-robin grants and valid commands; Ctrl-C leaves no process, and a second start finds the history", async () => {
  const cwd = createTempDir();
  const demo = startDev(cwd, "--demo");
  await demo.waitForLine(/Ctrl-C stops everything/);
  const grantedTenants = demo.stdout.flatMap((line) => /^ +\d+ [ .]*(\w+)/.exec(line)?.[1] ?? []);
  expect(grantedTenants.slice(0, 9).join(" ")).toBe("acme globex initech acme globex initech acme globex initech");
  expect(statSync(join(cwd, ".leasehold/env")).mode & 0o777).toBe(0o600);

  const suggestedCommands = demo.stdout.filter((line) => /^ +npx leasehold (?!.*--(watch|follow))/.test(line));
  const results = await Promise.all(suggestedCommands.map((line) => runCli(splitArguments(line).slice(2), { cwd })));
  expect(results.filter(({ code }) => code !== 0)).toEqual([]);
  const output = results.map(({ stdout }) => stdout).join("\n");
  expect(output).toMatch(/"sha256": "[0-9a-f]{64}"/);
  expect(output.match(/ member +(leased|idle) /g)).toHaveLength(3);

  const childPids = listChildPids(demo.pid);
  expect(childPids.length).toBeGreaterThanOrEqual(4);
  expect([await demo.kill("SIGINT"), demo.stderr]).toEqual([0, []]);
  await expect.poll(() => childPids.filter(isRunning)).toEqual([]);

  const restarted = startDev(cwd);
  await restarted.waitForLine(/Found the history of pool demo: \d+ events/);
  await restarted.waitForLine(/Ctrl-C stops everything/);
  expect((await runCli(["execution", "list", "--tenant", "you"], { cwd })).stdout).toMatch(/hash +completed/);
  expect((await runCli(["events", "--type", "LeaseLost,LeaseExpired"], { cwd })).stdout).toBe("");
});

test("a data directory allows one dev process at a time, and even kill -9 leaves no broker", async () => {
  const cwd = createTempDir();
  const dev = startDev(cwd);
  await dev.waitForLine(/Ctrl-C stops everything/);
  const second = startDev(cwd);
  expect([await second.exited, second.stderr]).toEqual([1, [expect.stringContaining("already running")]]);
  const childPids = listChildPids(dev.pid);
  expect(childPids).not.toEqual([]);
  await dev.kill();
  await expect.poll(() => childPids.filter(isRunning)).toEqual([]);
});
