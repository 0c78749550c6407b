// A controller process whose memory can be measured. Its heap is small, so unbounded growth crashes it.
import { connect } from "leasehold";
import type { PoolConfig } from "leasehold";
import { startMember } from "leasehold/member";
import type { MemberOptions } from "leasehold/member";
import { expect, onTestFinished } from "vitest";
import { Member } from "../../../src/sdk/member/member.ts";
import { createSystemRuntime } from "../../../src/platform/runtime.ts";
import { connectTransport } from "../../../src/platform/nats/nats.ts";
import { startTestBroker } from "../../support/broker.ts";
import { startServe } from "../../support/processes.ts";
import { createTempDir } from "../../support/temp-dir.ts";

const MEMORY_PROBE = new URL("./memory-probe.js", import.meta.url);
const HTTP_TOKEN = "for-the-metrics";

type MemorySample = Record<"liveMib" | "rssMib" | "peakRssMib" | "longestStallMs", number>;

export async function startMeasuredPool(config: PoolConfig = {}, heapMib = 256) {
  const broker = await startTestBroker();
  const dataDir = createTempDir();
  const NODE_OPTIONS = `--expose-gc --max-old-space-size=${heapMib} --import=${MEMORY_PROBE.href}`;
  const startController = () => startServe({ ...broker.env, NODE_OPTIONS, LEASEHOLD_HTTP_TOKEN: HTTP_TOKEN }, dataDir);
  let controller = await startController();
  let sampleCount = 0;
  const client = await connect(broker.connection);
  onTestFinished(() => client.close());
  const pool = client.pool("etl");
  await pool.configure(config);

  async function measureMemory(): Promise<MemorySample> {
    controller.sendSignal("SIGUSR2");
    const { stdout, stderr } = controller;
    sampleCount += 1;
    await expect.poll(() => stdout.length, { message: stderr.slice(-40).join("\n") }).toBe(sampleCount);
    return JSON.parse(stdout.at(-1)!);
  }

  return {
    broker,
    pool,
    async restart() {
      await controller.kill();
      [controller, sampleCount] = [await startController(), 0];
    },
    async startMember(options: Omit<MemberOptions<any>, "pool">) {
      const member = await startMember({ ...broker.connection, pool: pool.name, closeGraceMs: 200, ...options });
      onTestFinished(() => member.close());
      return member;
    },
    /** On a connection of its own, but without the heartbeat thread, so that hundreds fit one process. */
    async startThreadlessMember(work: MemberOptions["work"]) {
      const runtime = createSystemRuntime(await connectTransport(broker.connection));
      const member = await Member.start(runtime, { pool: pool.name, closeGraceMs: 200, work });
      onTestFinished(() => member.close());
    },
    measureMemory,
    async listMetricSeries() {
      const { http } = JSON.parse(await controller.waitForLine(/"msg":"ready"/));
      const response = await fetch(new URL("/metrics", http), { headers: { authorization: `Bearer ${HTTP_TOKEN}` } });
      return (await response.text()).split("\n").filter((line) => line.startsWith("leasehold_"));
    },
    /** Resolves once all work has finished and a checkpoint holds it. */
    async waitUntilIdle(timeout = 60_000) {
      const getCounts = async () => (await pool.info()).counts;
      await expect.poll(getCounts, { timeout, interval: 200 }).toMatchObject({ queued: 0, leased: 0 });
      // A list operation forces a checkpoint. Usage rows stay until the next one, in case they change again.
      for (const _ of [1, 2]) await pool.executions({ limit: 1 });
    },
  };
}

/** Runs `action` for each index below `count`, at most `concurrency` at a time. */
export async function runInParallel(count: number, concurrency: number, action: (index: number) => Promise<unknown>) {
  let nextIndex = 0;
  const runWorker = async () => {
    while (nextIndex < count) await action(nextIndex++);
  };
  await Promise.all(Array.from({ length: concurrency }, runWorker));
}
