// `leasehold dev --demo`: three member processes, and three tenants with uneven backlogs.
import { once } from "node:events";
import { readdirSync } from "node:fs";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import type { Logger } from "pino";
import type { Pool } from "../../sdk/client/pool.ts";
import { startSupervisor } from "../../sdk/supervisor/index.ts";
import type { ConnectionOptions } from "../../platform/nats/nats.ts";
import { printLine } from "../common/output.ts";
import { PACKAGE_DIR, PAUSE_MS } from "./hasher.ts";

const POOL = "demo";
const MEMBER_COUNT = 3;
/** In submit order, so that FIFO scheduling would run the small backlogs last. */
const BACKLOGS = Object.entries({ acme: 24, globex: 8, initech: 3 });
const TENANT_IDS = BACKLOGS.map(([tenantId]) => tenantId);
const PRINTED_GRANT_COUNT = 15;
const REFILL_BELOW = 12;
const REFILL_CHECK_MS = 500;
/** Keeps an unattended demo from filling the disk. */
const REFILL_MINUTES = 30;

export interface DemoOptions {
  readonly connection: ConnectionOptions;
  readonly log: Logger;
  /** Stops the demo. */
  readonly signal: AbortSignal;
  /** Formats a command line as this user must type it. */
  readonly formatCommand: (args: string) => string;
  /** Printed again at the end, because the grants scroll the first link off a small screen. */
  readonly dashboardLink?: string;
}

function* cycleFileNames(): Generator<string, never> {
  const names = readdirSync(join(PACKAGE_DIR, "dist"), { recursive: true, encoding: "utf8" });
  for (;;) yield* names.filter((name) => name.endsWith(".js")).map((name) => join("dist", name));
}

/** Submits executions until each tenant's queue has its size in `BACKLOGS`. */
async function fillBacklogs(pool: Pool, files: Iterator<string, never>): Promise<void> {
  const queues = await Promise.all(BACKLOGS.map(([tenantId, limit]) => pool.queue({ tenantId, limit })));
  const submits = BACKLOGS.flatMap(([tenantId, size], index) =>
    Array.from({ length: size - queues[index]!.entries.length }, () =>
      pool.submit({ tenantId, pipeline: "hash", input: { file: files.next().value } }),
    ),
  );
  await Promise.all(submits);
}

async function printFirstGrants(pool: Pool, files: Iterator<string, never>, signal: AbortSignal): Promise<void> {
  const grants = pool.events({ after: "now", types: ["LeaseGranted"], follow: true, signal });
  // Pause, or the first tenant would lease every member before the others have submitted.
  await pool.pause({ reason: "the demo is filling the backlogs" });
  await fillBacklogs(pool, files);
  await pool.resume();
  printLine(
    `Pool ${POOL} has ${MEMBER_COUNT} member processes. Each execution hashes a file and holds its lease for ${PAUSE_MS} ms.`,
  );
  printLine(`The backlogs, in the order of their submits: ${BACKLOGS.map((backlog) => backlog.join(" ")).join(", ")}.`);
  printLine("");
  const printRow = (turn: string, cells: string[], member: string): void =>
    printLine(`${turn.padStart(4)}  ${cells.map((cell) => cell.padEnd(9)).join("")}${member}`);
  printRow("TURN", TENANT_IDS, "MEMBER");
  let turn = 0;
  for await (const { data } of grants) {
    const cells = TENANT_IDS.map((tenantId) => (tenantId === data.tenantId ? tenantId : "."));
    printRow(String(++turn), cells, data.memberId);
    if (turn === PRINTED_GRANT_COUNT) return;
  }
}

function printSuggestions({ formatCommand, dashboardLink }: DemoOptions): void {
  printLine("");
  printLine("No tenant waits behind another's backlog. The work goes on, so try these in a second terminal:");
  printLine("");
  const submit = `submit --tenant you --pipeline hash --input '{"file":"package.json"}' --wait`;
  const commands = [
    "queue",
    "members",
    submit,
    "usage",
    "audit verify",
    "queue --watch",
    "events --after now --follow",
  ];
  for (const args of commands) printLine(`  ${formatCommand(`${args} --pool ${POOL}`)}`);
  printLine("");
  if (dashboardLink !== undefined) printLine(`Or watch the turns at ${dashboardLink}`);
  printLine("Ctrl-C stops everything. The next start finds the history.");
}

async function refillBacklogs(pool: Pool, files: Iterator<string, never>, signal: AbortSignal): Promise<void> {
  const endsAt = performance.now() + REFILL_MINUTES * 60_000;
  while (performance.now() < endsAt) {
    await setTimeout(REFILL_CHECK_MS, undefined, { signal });
    if ((await pool.info()).counts.queued < REFILL_BELOW) await fillBacklogs(pool, files);
  }
  printLine(`After ${REFILL_MINUTES} minutes the demo adds no more work. Its members still take yours.`);
}

export async function runDemo(options: DemoOptions): Promise<void> {
  const { connection, log, signal } = options;
  const supervisor = await startSupervisor({ ...connection, log });
  const stopped = signal.aborted ? Promise.resolve() : once(signal, "abort");
  const run = async (): Promise<void> => {
    const module = new URL("hasher.js", import.meta.url);
    const pool = await supervisor.run({ pool: POOL, module }, { min: MEMBER_COUNT, max: MEMBER_COUNT });
    const files = cycleFileNames();
    await printFirstGrants(pool, files, signal);
    signal.throwIfAborted();
    printSuggestions(options);
    await refillBacklogs(pool, files, signal);
    await stopped;
  };
  try {
    await Promise.race([stopped, run()]);
  } finally {
    await supervisor.close();
  }
}
