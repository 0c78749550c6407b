// A supervised pool that runs the isolation adapter, and the servers that its work connects to.
import { once } from "node:events";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { createServer as createHttpServer } from "node:http";
import { createServer } from "node:net";
import type { AddressInfo, Socket } from "node:net";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import type { Pool, PoolConfig } from "leasehold";
import type { SupervisorOptions } from "leasehold/supervisor";
import { expect, onTestFinished } from "vitest";
import { startSupervisedRig } from "./supervised.ts";
import { createTempDir } from "./temp-dir.ts";

export const ISOLATION_ADAPTER = fileURLToPath(
  new URL("../integration/supervisor/isolation-adapter.mjs", import.meta.url),
);

/** One lost lease fails the execution, and the member timeout is too long to end a lease. */
export const STRICT_CONFIG = { memberTimeoutMs: 600_000, maxLostLeases: 1, retries: 0 };

export async function startIsolationRig(options: SupervisorOptions = {}, config: PoolConfig = STRICT_CONFIG) {
  const rig = await startSupervisedRig(options, config);
  await rig.run(ISOLATION_ADAPTER);
  return rig;
}

/** Echoes the message `echo`, and ignores any other. */
export async function startEchoServer() {
  const sockets: Socket[] = [];
  const server = createServer((socket) => {
    sockets.push(socket.on("error", () => {}).on("data", (data) => String(data) === "echo" && socket.write(data)));
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  onTestFinished(() => void server.close());
  return { port: (server.address() as AddressInfo).port, sockets };
}

/** Responds to every path but `/never`. */
export async function startHttpServer() {
  const server = createHttpServer((request, response) => {
    if (request.url !== "/never") response.end("ok");
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  onTestFinished(() => server.close().closeAllConnections());
  return `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
}

/** Resolves once the work is running. It continues until `finish` is called. */
export async function startGatedWork(pool: Pool, tenantId: string, pipeline = "waitForGate", input = {}) {
  const gate = join(createTempDir(), "gate");
  const ref = await pool.submit({ tenantId, pipeline, input: { ...input, gate } });
  await expect.poll(() => existsSync(`${gate}.started`)).toBe(true);
  const finish = () => {
    writeFileSync(gate, "");
    return pool.result(ref);
  };
  return { ref, finish };
}

export async function waitForPidFile(file: string) {
  await expect.poll(() => existsSync(file) && readFileSync(file, "utf8")).toMatch(/\d/);
  return Number(readFileSync(file, "utf8"));
}
