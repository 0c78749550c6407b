// Starts a controller with its NATS connection, its ledger, its data directory, and optionally HTTP and the relay.
import { rm } from "node:fs/promises";
import { join } from "node:path";
import type { Logger } from "pino";
import { LeaseholdError } from "../protocol/errors.ts";
import { LEADER_HEARTBEAT_SUBJECTS } from "../protocol/subjects.ts";
import type { Transport } from "../platform/transport.ts";
import { claimDirectory } from "../storage/checkpoints/directory.ts";
import type { HttpServer, HttpSettings } from "./http/server.ts";
import type { Ledger } from "../storage/ledger/ledger.ts";
import { openServedLedger } from "./lost-ledger.ts";
import { Relay } from "./relay/relay.ts";
import { StreamMaintenance } from "./relay/stream-maintenance.ts";
import type { RelaySettings } from "./relay/relay.ts";
import { createSystemRuntime } from "../platform/runtime.ts";
import { connectTransport } from "../platform/nats/nats.ts";
import type { ConnectionOptions } from "../platform/nats/nats.ts";
import { Controller } from "./controller/controller.ts";
import type { DataLocation } from "../storage/data-location.ts";
import { getLedgerLocation, getProjectionsDirectory } from "../storage/data-location.ts";

export interface ServeOptions extends DataLocation {
  readonly connection: ConnectionOptions;
  readonly log: Logger;
  /** Copies the events of the pools that this controller leads to JetStream. */
  readonly relay?: boolean | RelaySettings | undefined;
  /** Serves the HTTP API and the dashboard. */
  readonly http?: HttpSettings | undefined;
}

export interface RunningServer {
  readonly controller: Controller;
  readonly ledger: Ledger;
  readonly httpUrl: string | undefined;
  close(): Promise<void>;
}

/** A controller that may not subscribe to leader heartbeats would depose every leader, and then serve no request. */
async function checkControllerPermissions(transport: Transport): Promise<void> {
  let isForbidden = false;
  const subscriptions = [
    transport.onStatus(({ type }) => (isForbidden ||= type === "forbidden")),
    transport.subscribe(LEADER_HEARTBEAT_SUBJECTS, () => {}),
  ];
  // A denial arrives before the flush completes.
  await transport.flush();
  for (const cancel of subscriptions) cancel();
  if (!isForbidden) return;
  const fix = "use the key in controller.env, which `leasehold nats-config` generates";
  throw new LeaseholdError("forbidden", `the broker does not let this user be a controller; ${fix}`);
}

export async function startServer(options: ServeOptions): Promise<RunningServer> {
  const { connection, log } = options;
  const [location, projectionsDir] = [getLedgerLocation(options), getProjectionsDirectory(options)];
  await using resources = new AsyncDisposableStack();
  const transport = await connectTransport(connection);
  resources.defer(() => transport.close());
  await checkControllerPermissions(transport);
  const ledger = await openServedLedger(location, projectionsDir);
  resources.defer(() => ledger.close());
  const checkpoints = claimDirectory(projectionsDir);
  resources.defer(() => checkpoints.release());
  // Release 0.1.0 left copies of the projections there, which no erasure would reach.
  await rm(join(options.dataDir, "past"), { recursive: true, force: true });
  let http: HttpServer | undefined;
  if (options.http !== undefined) {
    // Imported on demand, because Fastify is slow to load.
    const { startHttpServer } = await import("./http/server.ts");
    const archive = { ledger: location, projectionsDir };
    http = await startHttpServer({ ...options.http, connection, ledger, archive, log });
    resources.defer(() => http?.close());
  }
  const relaySettings = options.relay === true ? {} : options.relay;
  const relay = new Relay(relaySettings ? { ...relaySettings, connection, location } : undefined);
  const [runtime, externalCopies] = [createSystemRuntime(transport), new StreamMaintenance(connection, relay)];
  const controller = await Controller.start({
    runtime,
    ledger,
    ledgerLocation: location,
    checkpoints,
    log,
    externalCopies,
  });
  resources.defer(() => controller.close());
  relay.start(controller);
  resources.defer(() => relay.close());
  resources.defer(externalCopies.startOrphanSweeps(ledger, transport, log));
  http?.attach(controller);
  // Registered again so that it stops first: its in-flight calls still need the controller.
  resources.defer(() => http?.close());
  const ownedResources = resources.move();
  return { controller, ledger, httpUrl: http?.url, close: () => ownedResources.disposeAsync() };
}
