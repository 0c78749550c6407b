import { writeFileSync } from "node:fs";
import { hostname } from "node:os";
import { join } from "node:path";
import { expect, test } from "vitest";
import { CLI, startNode } from "../../support/processes.ts";
import { readAllEvents } from "../../support/rig.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { runForTable, startCliRig } from "../cli/run-in-process.ts";

const work = () => {};

test("members and workers register with their host name, their process id and their own labels", async () => {
  const { pool, startMember, startWorker } = await startCliRig();
  await startMember({ memberId: "m", work, labels: { version: "1.4" } });
  await startWorker({ workerId: "w", run: work, labels: { hostname: "pod-7", pid: undefined } });
  const expected = [{ hostname: hostname(), pid: String(process.pid), version: "1.4" }, { hostname: "pod-7" }];
  expect((await pool.members()).map(({ labels }) => labels)).toEqual(expected);
  expect((await readAllEvents(pool, { types: ["MemberRegistered"] })).map(({ data }) => data.labels)).toEqual(expected);
  expect((await runForTable("members"))[1]).toMatchObject({ LABELS: "hostname=pod-7" });
});

test("invalid labels are rejected", async () => {
  const { pool, startMember } = await startCliRig();
  const tooMany = Object.fromEntries(Array.from({ length: 31 }, (_, index) => [`label-${index}`, ""]));
  for (const labels of ["a=b", { port: 80 }, { "": "x" }, { long: "x".repeat(257) }, tooMany]) {
    const expected = { code: "invalid_request", message: expect.stringMatching(/^labels/) };
    await expect(startMember({ work, labels: labels as never })).rejects.toMatchObject(expected);
  }
  expect(await pool.members()).toEqual([]);
});

test("`run --label` overrides the module's labels, and the process id is the child's", async () => {
  const { pool, broker } = await startCliRig();
  const modulePath = join(createTempDir(), "work.mjs");
  writeFileSync(modulePath, 'export default { work: () => process.pid, labels: { version: "1", zone: "a" } };');
  const supervisor = startNode([CLI, "run", modulePath, "--pool", "etl", "--label", "zone=b=c"], { env: broker.env });
  const { output } = await pool.result(await pool.submit({ tenantId: "acme", pipeline: "sync" }));
  const [member] = await pool.members();
  expect(member!.labels).toEqual({ hostname: hostname(), pid: String(output), version: "1", zone: "b=c" });
  expect(await supervisor.kill("SIGTERM")).toBe(0);
});
