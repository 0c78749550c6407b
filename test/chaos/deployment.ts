// Starts the processes of a chaos run on loopback, and defines the faults that each supports.
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { onTestFinished } from "vitest";
import { startTestBroker } from "../support/broker.ts";
import { startNatsProxy } from "../support/nats-proxy.ts";
import { startPostgres } from "../support/postgres-server.ts";
import type { PostgresServer } from "../support/postgres-server.ts";
import { CLI, startNode } from "../support/processes.ts";
import { createTempDir } from "../support/temp-dir.ts";
import { recordLedgerUrl, resolveLedgerUrl } from "../support/test-ledger.ts";

const HOLDER_SCRIPT = fileURLToPath(new URL("./lease-holder.js", import.meta.url));
const READY = /^ready$|"msg":"ready"/;
const RESTART_PAUSE_MS = 300;

/** Injects the fault, and returns a function that reverts it. */
export type Fault = () => Promise<() => unknown> | (() => unknown);

export interface Target {
  readonly kind: "broker" | "database" | "controller" | "member" | "worker" | "client";
  readonly faults: Record<string, Fault>;
}

type Link = Awaited<ReturnType<typeof startNatsProxy>>;

function createLinkFaults(link: Link): Record<string, Fault> {
  const matchAll = () => true;
  return {
    "closed connection"() {
      link.disconnect();
      return link.reconnect;
    },
    "lost requests": () => link.interceptSent(matchAll).stop,
    "lost replies": () => link.interceptReceived(matchAll).stop,
    "delayed and duplicated messages"() {
      const rules = [link.interceptSent(matchAll), link.interceptReceived(matchAll)];
      return () => {
        for (const rule of rules) rule.stop();
        for (const { kept } of rules) for (const frame of [...kept.toReversed(), ...kept]) frame.deliver();
      };
    },
  };
}

function createDatabaseFaults(server: PostgresServer): Record<string, Fault> {
  const signalBackends = (signal: "cancel" | "terminate") => async () => {
    await server.query(`SELECT pg_${signal}_backend(pid) FROM pg_stat_activity WHERE usename = 'app'`);
    return () => {};
  };
  return {
    "kill and recovery": () => server.crash().then(() => () => server.start()),
    "cancelled statements": signalBackends("cancel"),
    "terminated connections": signalBackends("terminate"),
  };
}

/** Restarts a process, as an init system does. Adds failures that no fault explains to `unexpectedErrors`. */
function superviseProcess(args: string[], env: Record<string, string>, unexpectedErrors: string[]) {
  let current: ReturnType<typeof startNode>;
  let isDown = false;
  let isStopped = false;
  const start = () => {
    const started = (current = startNode(args, { env }));
    void started.exited.then(async (code) => {
      const lines = [...started.stdout, ...started.stderr];
      unexpectedErrors.push(...lines.filter((line) => line.includes("the pool is not served")));
      if (started.child.signalCode === "SIGKILL") return;
      // A start fails if the broker or all controllers are unreachable. Any other exit is unexpected.
      const isFailedStart = !lines.some((line) => READY.test(line)) && lines.some((line) => /unavailable/.test(line));
      if (!isFailedStart)
        unexpectedErrors.push(`${args.join(" ")} exited with ${code}:\n${lines.slice(-20).join("\n")}`);
      await sleep(RESTART_PAUSE_MS);
      if (current === started && !isDown && !isStopped) start();
    });
  };
  const stop = () => {
    isStopped = true;
    return current.kill();
  };
  start();
  onTestFinished(() => stop().then(() => {}));
  const faults: Record<string, Fault> = {
    async "kill -9"() {
      isDown = true;
      await current.kill();
      return () => {
        isDown = false;
        if (!isStopped) start();
      };
    },
    SIGSTOP() {
      const stopped = current;
      stopped.sendSignal("SIGSTOP");
      return () => stopped.sendSignal("SIGCONT");
    },
  };
  return { faults, stop };
}

export async function startDeployment(store: string) {
  const broker = await startTestBroker();
  const dataDir = createTempDir();
  const database = store === "PostgreSQL" ? await startPostgres() : undefined;
  if (database) recordLedgerUrl(dataDir, database.createUrl());
  const location = resolveLedgerUrl(dataDir);
  const ledger = location === undefined ? [] : ["--ledger", location];
  const journal = join(dataDir, "journal.jsonl");
  const unexpectedErrors: string[] = [];
  const stopCallbacks: (() => Promise<unknown>)[] = [];
  const targets: Target[] = [];

  async function addProcess(kind: Target["kind"], args: string[]) {
    const link = await startNatsProxy(broker);
    const env = { ...broker.env, LEASEHOLD_NATS_URL: link.connection.servers };
    const { faults, stop } = superviseProcess(args, env, unexpectedErrors);
    stopCallbacks.push(stop);
    targets.push({ kind, faults: { ...faults, ...createLinkFaults(link) } });
  }

  targets.push({
    kind: "broker",
    faults: {
      "kill -9": () => broker.kill().then(() => broker.start),
      SIGSTOP() {
        broker.sendSignal("SIGSTOP");
        return () => broker.sendSignal("SIGCONT");
      },
    },
  });
  if (database) targets.push({ kind: "database", faults: createDatabaseFaults(database) });
  const clientLink = await startNatsProxy(broker);
  targets.push({ kind: "client", faults: createLinkFaults(clientLink) });

  return {
    broker,
    dataDir,
    database,
    journal,
    unexpectedErrors,
    targets,
    /** The clients' connection options. They connect through a proxy that injects faults. */
    connection: clientLink.connection,
    addController: () => addProcess("controller", [CLI, "serve", "--data", dataDir, "--port", "0", ...ledger]),
    addHolder: (role: "member" | "worker", id: string) => addProcess(role, [HOLDER_SCRIPT, role, id, journal]),
    stop: () => Promise.all(stopCallbacks.map((stop) => stop())),
  };
}
