// Liveness and readiness over HTTP, for an orchestrator's probes. `node:http` is imported lazily, so a member without
// probes does not load it.
import { once } from "node:events";
import type { AddressInfo } from "node:net";
import type { ProcessHandle } from "./handle.ts";
import { createInputError, validateInteger } from "../rpc/arguments.ts";

const METRICS_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8";

export interface HealthOptions {
  /** 0 selects a free port. */
  readonly port: number;
  /** Default: 127.0.0.1. A kubelet probes from outside, and needs 0.0.0.0. */
  readonly host?: string | undefined;
}

/** A problem is a short reason, or undefined if healthy. Everything is served without authentication. */
export interface Probes {
  getLivenessProblem(): string | undefined;
  getReadinessProblem(): string | undefined;
  /** The body of `/metrics`, in Prometheus's text format. */
  getMetrics?(): Promise<string>;
}

export interface ProbeServer {
  readonly url: string;
  /** Rarely needed: the server does not keep the process alive. */
  close(): Promise<void>;
}

export interface Health extends ProbeServer {
  /** Adds a member or a worker to those that must be ready, and returns it. */
  watch<Handle extends ProcessHandle>(handle: Handle): Handle;
}

export async function serveProbes({ port, host = "127.0.0.1" }: HealthOptions, probes: Probes): Promise<ProbeServer> {
  // Node.js would treat a string as a socket path, and undefined as any free port.
  validateInteger("port", port, 0, 65_535);
  // Node.js would bind an empty host to every interface.
  if (typeof host !== "string" || host === "") throw createInputError("host: must be an address");
  const { createServer } = await import("node:http");
  const server = createServer((request, response) => {
    const path = request.url!.split("?")[0];
    const respond = (status: number, body: string, contentType = "text/plain"): void =>
      void response.writeHead(status, { "content-type": contentType, connection: "close" }).end(`${body}\n`);
    if (path === "/metrics" && probes.getMetrics !== undefined) {
      return void probes.getMetrics().then(
        (text) => respond(200, text.trimEnd(), METRICS_CONTENT_TYPE),
        () => respond(500, "the metrics could not be collected"),
      );
    }
    if (path !== "/healthz" && path !== "/readyz") return respond(404, "not found; use /healthz or /readyz");
    const problem = probes.getLivenessProblem() ?? (path === "/readyz" ? probes.getReadinessProblem() : undefined);
    respond(problem === undefined ? 200 : 503, problem ?? "ok");
  });
  server.on("connection", (socket) => socket.unref());
  try {
    await once(server.listen(port, host), "listening");
  } catch (cause) {
    const message = `health checks cannot be served on ${host}, port ${port}: ${(cause as Error).message}`;
    throw createInputError(message, { cause });
  }
  server.unref();
  return {
    url: `http://${host.includes(":") ? `[${host}]` : host}:${(server.address() as AddressInfo).port}`,
    close: () => new Promise((resolve) => server.close(() => resolve()).closeAllConnections()),
  };
}

function findReadinessProblem({ isDraining, isRegistered, isFenced }: ProcessHandle): string | undefined {
  if (isDraining) return "draining";
  if (!isRegistered) return "not registered";
  return isFenced ? "fenced" : undefined;
}

/**
 * Serves `/healthz` and `/readyz`. Call it before starting the member, which may wait for a controller. A restart
 * cannot fix an unavailable controller, so the process is live until a watched handle has closed.
 */
export async function serveHealth(options: HealthOptions): Promise<Health> {
  const handles: ProcessHandle[] = [];
  let hasClosed = false;
  const server = await serveProbes(options, {
    getLivenessProblem: () => (hasClosed ? "closed" : undefined),
    getReadinessProblem: () => (handles.length === 0 ? "starting" : handles.map(findReadinessProblem).find(Boolean)),
  });
  return {
    ...server,
    watch(handle) {
      handles.push(handle);
      void handle.closed().then(() => (hasClosed = true));
      return handle;
    },
  };
}
