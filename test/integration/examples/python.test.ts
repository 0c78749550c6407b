import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { expect, onTestFinished, test } from "vitest";
import { CLI, runCli } from "../../support/processes.ts";
import { startRig } from "../../support/rig.ts";

const ROOT = new URL("../../../", import.meta.url);
const readExampleFile = (name: string) => readFileSync(new URL(`examples/python/${name}`, ROOT), "utf8");

test("the commands of the Python example's README work", async () => {
  expect(readExampleFile("worker.py").split("\n").length).toBeLessThan(50);
  const { broker, dataDir } = await startRig();
  const options = { cwd: fileURLToPath(ROOT), env: { ...process.env, ...broker.env } };
  const [runCommand, ...clientCommands] = readExampleFile("README.md")
    .match(/(?<=^npx leasehold ).*/gm)!
    .map((args) => ["-c", `exec "${process.execPath}" "${CLI}" ${args}`]);

  const supervisor = spawn("sh", runCommand!, options);
  onTestFinished(() => void supervisor.kill("SIGKILL"));
  let log = "";
  supervisor.stderr.on("data", (chunk) => (log += chunk));
  await expect.poll(() => log).toContain('"msg":"ready"');

  const outputs = [];
  for (const command of clientCommands) outputs.push((await promisify(execFile)("sh", command, options)).stdout);
  expect(outputs.slice(0, 2).map((output) => JSON.parse(output))).toEqual([
    { wordCount: 3, change: 3 },
    { wordCount: 5, change: 2 },
  ]);
  expect(outputs[2]).toMatch(/counted.*wordCount/);

  supervisor.kill("SIGTERM");
  expect(await once(supervisor, "close")).toEqual([0, null]);
  expect(log.match(/process is ready/g)).toHaveLength(2);
  expect(await runCli(["audit", "verify", "--data", dataDir])).toMatchObject({ code: 0 });
});
