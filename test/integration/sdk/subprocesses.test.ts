import { exec, spawn } from "node:child_process";
import { promisify } from "node:util";
import { expect, onTestFinished, test } from "vitest";
import { startRig } from "../../support/rig.ts";
import { isRunning, submitAndWait } from "../../support/supervised.ts";

test("without a guard, a lease's subprocesses end with it, and the host's do not", async () => {
  const { pool, startMember } = await startRig();
  const hostSubprocess = spawn("sleep", ["600"]);
  onTestFinished(() => void hostSubprocess.kill());
  const pids: number[] = [];
  await startMember({
    async work({ tenantId }) {
      if (tenantId === "b") return pids.map(isRunning);
      const { stdout } = await promisify(exec)("setsid sleep 600 >/dev/null 2>&1 & echo $!");
      pids.push(Number(stdout), spawn("sleep", ["600"]).pid!, hostSubprocess.pid!);
      throw new Error("failed");
    },
  });
  const [, next] = await Promise.all(["a", "b"].map((tenantId) => submitAndWait(pool, "any", { tenantId })));
  expect(next!.output).toEqual([false, false, true]);
});
