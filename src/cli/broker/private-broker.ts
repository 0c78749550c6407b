// A private `nats-server` on loopback with token authentication, for development and tests.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { getBrokerSearchPath, INSTALL_HINT } from "./program.ts";

/**
 * The broker allocates a buffer for each large message, and its live heap is a few megabytes. At Go's default of 100 it
 * would collect garbage after every few messages of 100 KB.
 */
const BROKER_GC_PERCENT = "400";

export interface BrokerOptions {
  /** A configuration file, which keeps the token out of the process's arguments. */
  readonly configFile: string;
  /** 0 selects a free port. */
  readonly port: number;
}

export interface Broker {
  readonly url: string;
  readonly port: number;
  readonly pid: number;
  readonly exited: Promise<unknown>;
  stop(signal?: NodeJS.Signals): Promise<void>;
}

/**
 * Kills `pid` when this process exits, even by SIGKILL: a shell waits for its stdin pipe to close. The returned
 * function stops that shell, and must be called once `pid` has exited, before the id can be reused.
 */
function killOnParentExit(pid: number): () => void {
  const shell = spawn("/bin/sh", ["-c", 'read line || kill -9 "$0"', String(pid)], {
    stdio: ["pipe", "ignore", "ignore"],
    detached: true,
  });
  return () => shell.kill("SIGKILL");
}

export async function startBroker({ configFile, port }: BrokerOptions): Promise<Broker> {
  const child = spawn("nats-server", ["-c", configFile, "-a", "127.0.0.1", "-p", String(port || -1)], {
    env: { PATH: getBrokerSearchPath(), GOGC: BROKER_GC_PERCENT },
    stdio: ["ignore", "ignore", "pipe"],
    // A separate process group, so that Ctrl-C does not stop the broker while members are still reporting.
    detached: true,
  });
  try {
    await once(child, "spawn");
  } catch (cause) {
    throw new Error(`nats-server cannot be started; ${INSTALL_HINT}`, { cause });
  }
  const release = killOnParentExit(child.pid!);
  const exited = once(child, "exit").finally(release);
  const stop = async (signal: NodeJS.Signals = "SIGTERM"): Promise<void> => {
    child.kill(signal);
    await exited;
  };

  let boundPort = 0;
  let lastLine = "";
  for await (const line of createInterface({ input: child.stderr })) {
    boundPort ||= Number(/client connections on .*:(\d+)$/.exec(line)?.[1] ?? 0);
    if (boundPort !== 0 && /Server is ready/.test(line + lastLine)) break;
    lastLine = line;
  }
  if (boundPort === 0) throw new Error(`nats-server did not start: ${lastLine.replace(/^.*\[\w+\] /, "")}`);
  child.stderr.resume();
  return { url: `nats://127.0.0.1:${boundPort}`, port: boundPort, pid: child.pid!, exited, stop };
}
