// Access to OpenTelemetry's API, an optional peer dependency. It is loaded only once an SDK has registered a tracer
// provider, so a process without one pays for a property lookup and nothing else.
import { createRequire } from "node:module";
import type * as OpenTelemetry from "@opentelemetry/api";
import { systemClock, waitWithTimeout } from "../../platform/clock.ts";

export type TracingApi = typeof OpenTelemetry;

/** Where every copy of version 1 of the API keeps what an SDK has registered. */
const REGISTRY_KEY = Symbol.for("opentelemetry.js.api.1");
const SHUTDOWN_TIMEOUT_MS = 5_000;

interface Registry {
  readonly trace?: OpenTelemetry.ProxyTracerProvider;
  readonly context?: OpenTelemetry.ContextManager;
}

/** Null if the API cannot be resolved from this package, as in a bundle. */
let api: TracingApi | null | undefined;

export function getRegistry(): Registry | undefined {
  return (globalThis as { [REGISTRY_KEY]?: Registry })[REGISTRY_KEY];
}

function loadApi(): TracingApi | null {
  try {
    return createRequire(import.meta.url)("@opentelemetry/api") as TracingApi;
  } catch {
    return null;
  }
}

/** Undefined while no tracer provider is registered. */
export function getTracingApi(): TracingApi | undefined {
  if (getRegistry()?.trace === undefined) return undefined;
  if (api === undefined) api = loadApi();
  return api ?? undefined;
}

/** For a process that is about to exit. Unlike a flush, a shutdown also waits for the exports that are in progress. */
export async function shutDownTracerProvider(): Promise<void> {
  const provider = getRegistry()?.trace?.getDelegate() as { shutdown?(): Promise<void> } | undefined;
  if (provider?.shutdown === undefined) return;
  await waitWithTimeout(systemClock, SHUTDOWN_TIMEOUT_MS, Promise.try(provider.shutdown.bind(provider)));
}
