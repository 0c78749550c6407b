import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { serveHealth } from "leasehold/member";
import { expect, onTestFinished, test } from "vitest";
import { waitForAbort, startRig } from "../../support/rig.ts";
import { writeModuleFile, startRun } from "../../support/supervised.ts";
import { createTempDir } from "../../support/temp-dir.ts";

function createProbe(url: string) {
  const getStatusLine = async (path: string) => {
    const response = await fetch(url + path);
    return `${response.status} ${(await response.text()).trim()}`;
  };
  return () => Promise.all([getStatusLine("/healthz"), getStatusLine("/readyz?verbose")]);
}

test("a process is ready while it is registered and not draining, and live regardless of the controller's state", async () => {
  const rig = await startRig({ heartbeatMs: 100, memberTimeoutMs: 1_000 });
  const health = await serveHealth({ port: 0 });
  onTestFinished(() => health.close());
  const probe = createProbe(health.url);
  expect(health.url).toMatch(/^http:\/\/127\.0\.0\.1:\d+$/);
  expect(await probe()).toEqual(["200 ok", "503 starting"]);

  const [started, gate] = [Promise.withResolvers<void>(), Promise.withResolvers<void>()];
  const member = health.watch(await rig.startMember({ work: () => (started.resolve(), gate.promise) }));
  const worker = health.watch(await rig.startWorker({ run: ({ signal }) => waitForAbort(signal) }));
  await expect.poll(probe).toEqual(["200 ok", "200 ok"]);
  worker.forget();
  await expect.poll(probe).toEqual(["200 ok", "503 not registered"]);
  await worker.register();

  await rig.stopController();
  await expect.poll(probe).toEqual(["200 ok", "503 fenced"]);
  await rig.startController();
  await expect.poll(probe).toEqual(["200 ok", "200 ok"]);

  await rig.pool.submit({ tenantId: "acme", pipeline: "p" });
  await started.promise;
  const drained = member.drain();
  expect(await probe()).toEqual(["200 ok", "503 draining"]);
  gate.resolve();
  await drained;
  expect(await probe()).toEqual(["503 closed", "503 closed"]);
  expect((await fetch(`${health.url}/`)).status).toBe(404);
});

test("`leasehold run` is ready while it can run work, and live until it exits", async () => {
  const { broker, pool } = await startRig();
  const gate = join(createTempDir(), "gate");
  const source = `
    import { existsSync } from "node:fs";
    export default { async work() {
      console.log("work started");
      while (!existsSync(${JSON.stringify(gate)})) await new Promise((resolve) => setTimeout(resolve, 20));
    } };`;
  const module = writeModuleFile(source);
  const run = await startRun(broker.env, ["--health-port", "0"], module);
  const probe = createProbe(JSON.parse(await run.waitForLine(/serving health checks/)).url);
  expect(await probe()).toEqual(["200 ok", "200 ok"]);

  writeModuleFile("throw new Error('a bad deploy');", module);
  await pool.drain((await pool.members())[0].memberId);
  await expect.poll(probe).toEqual(["200 ok", "503 backing_off"]);
  writeModuleFile(source, module);
  await pool.submit({ tenantId: "acme", pipeline: "p" });
  await run.waitForLine(/work started/);
  expect(await probe()).toEqual(["200 ok", "200 ok"]);

  run.sendSignal("SIGTERM");
  await expect.poll(probe).toEqual(["200 ok", "503 draining"]);
  writeFileSync(gate, "");
  expect(await run.exited).toBe(0);
});

test("a port that is in use or invalid is named in the error", async () => {
  const health = await serveHealth({ port: 0 });
  onTestFinished(() => health.close());
  const port = Number(new URL(health.url).port);
  await expect(serveHealth({ port })).rejects.toThrow(new RegExp(`port ${port}: .*EADDRINUSE`));
  await expect(serveHealth({ port: "8080" as any })).rejects.toThrow(/^port: must be/);
  await expect(serveHealth({ port: 0, host: "" })).rejects.toThrow(/^host: must be/);
});
