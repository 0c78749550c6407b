// A real broker and a real ledger, with the controller, a client and any members in the test's process. The SDK is
// imported from the build, as users import it, because its heartbeat thread is a separate file.
import { connect } from "leasehold";
import type { EventOptions, EventType, Pool, PoolConfig } from "leasehold";
import { startMember, startWorker } from "leasehold/member";
import type { MemberOptions, WorkerOptions } from "leasehold/member";
import { pino } from "pino";
import { onTestFinished } from "vitest";
import { startServer } from "../../src/server/main.ts";
import { startTestBroker } from "./broker.ts";
import { createTempDir } from "./temp-dir.ts";
import { resolveLedgerUrl } from "./test-ledger.ts";

export const testLog = pino({ level: process.env.LEASEHOLD_TEST_LOG ?? "silent" });

export async function readAllEvents<Type extends EventType>(pool: Pool, options: EventOptions<Type> = {}) {
  const events = [];
  for await (const event of pool.events(options)) events.push(event);
  return events;
}

/** Resolves when the signal aborts. */
export function waitForAbort(signal: AbortSignal) {
  return new Promise<void>((resolve) =>
    signal.aborted ? resolve() : signal.addEventListener("abort", () => resolve()),
  );
}

export async function startRig(config: PoolConfig = {}) {
  const broker = await startTestBroker();
  const { connection } = broker;
  const dataDir = createTempDir();
  const startController = () => startServer({ connection, dataDir, ledger: resolveLedgerUrl(dataDir), log: testLog });
  let server = await startController();
  onTestFinished(() => server.close());
  const client = await connect(connection);
  onTestFinished(() => client.close());
  const pool = client.pool("etl");
  await pool.configure(config);

  return {
    broker,
    connection,
    dataDir,
    client,
    pool,
    stopController: () => server.close(),
    async startController() {
      server = await startController();
    },
    async startMember<Input = any>(options: Omit<MemberOptions<Input>, "pool">) {
      const member = await startMember<Input>({ ...connection, pool: pool.name, closeGraceMs: 1_000, ...options });
      onTestFinished(() => member.close());
      return member;
    },
    async startWorker<Metadata = any>(options: Omit<WorkerOptions<Metadata>, "pool">) {
      const worker = await startWorker<Metadata>({ ...connection, pool: pool.name, closeGraceMs: 1_000, ...options });
      onTestFinished(() => worker.close());
      return worker;
    },
  };
}
