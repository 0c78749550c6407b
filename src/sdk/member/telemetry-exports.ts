// An OpenTelemetry SDK exports from whichever call ends a span or emits a log record, which may be a lease's. That
// export is the process's work: it is neither waited for nor charged to the lease.
import { getCallSites } from "node:util";
import type { Context } from "@opentelemetry/api";
import { getRegistry } from "../tracing/api.ts";
import { attributionStorage } from "./scope.ts";

/** The SDK sets it around each export, so that the export's own requests are not traced. */
const SUPPRESS_TRACING_KEY = Symbol.for("OpenTelemetry SDK Context Key SUPPRESS_TRACING");
const EXPORT_LOCATION = /@opentelemetry[\\/](sdk-[a-z-]+|core)[\\/].*\b(export|exporter|timeout)\b/;
/** `isCalledByExport`, the wrapper, the API's `with` and its caller. */
const CALL_SITE_COUNT = 4;

const wrappedManagers = new WeakSet<object>();

/** Whether a file is the SDK's code for scheduling exports. */
export function isExportCode(location: string): boolean {
  return EXPORT_LOCATION.test(location);
}

/** Instrumentations and tenant code suppress tracing too, and what they start remains the lease's. */
function isCalledByExport(): boolean {
  return getCallSites(CALL_SITE_COUNT).some(({ scriptName }) => isExportCode(scriptName));
}

/** The SDK may start after the guard, so call it before each lease. */
export function excludeExportsFromLeases(): void {
  const manager = getRegistry()?.context;
  if (manager === undefined || wrappedManagers.has(manager)) return;
  wrappedManagers.add(manager);
  manager.with = new Proxy(Reflect.get(manager, "with"), {
    apply(runInContext, self, args: [Context]): unknown {
      const isExport = args[0].getValue(SUPPRESS_TRACING_KEY) === true && isCalledByExport();
      if (!isExport) return Reflect.apply(runInContext, self, args);
      return attributionStorage.run(undefined, () => Reflect.apply(runInContext, self, args) as unknown);
    },
  });
}
