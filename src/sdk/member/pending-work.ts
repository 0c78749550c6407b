// The timers, requests, handles and listeners that a lease has started and that have not finished.
import { createHook } from "node:async_hooks";
import { subscribe } from "node:diagnostics_channel";
import { EventEmitter } from "node:events";
import type { ClientRequest } from "node:http";
import type { Transform } from "node:stream";
import { hasOpenConnection } from "./connections.ts";
import { attributionStorage } from "./scope.ts";
import { isExportCode } from "./telemetry-exports.ts";
import type { Attribution } from "./attribution.ts";

export interface PendingWork {
  /** False once it can no longer run the lease's code. */
  isPending(): boolean;
  /** For the drain reason, so it contains no tenant data. */
  describe(): string;
  /** For a timer: the delay until it fires, at most. */
  getRemainingMs?(): number;
  /** For a listener: whether its emitter can no longer call it. */
  isRemoved?(): boolean;
}

/** The fields of a `Timeout` or an `Immediate` that Node.js has no accessor for. */
interface Timer {
  readonly _destroyed: boolean;
  readonly _idleTimeout?: number;
  hasRef(): boolean;
}

type Job = Readonly<Record<string | symbol, unknown>>;

/** Resource types whose callback runs once. */
const REQUEST_TYPE = /^(FSREQ(CALLBACK|PROMISE)|GET(ADDR|NAME)INFOREQWRAP|QUERYWRAP|(TCP|PIPE)CONNECTWRAP)$/;
const CRYPTO_JOB_TYPE = /(?<!^HTTPCLIENT)REQUEST$/;
const HANDLE_DESCRIPTIONS = new Map([
  ["TCPSERVERWRAP", "a server"],
  ["PIPESERVERWRAP", "a server"],
  ["FSEVENTWRAP", "a file watcher"],
  ["STATWATCHER", "a file watcher"],
]);
/** Enough to get past the frames of `node:timers/promises`. */
const CALLER_FRAME_LIMIT = 10;
const MIN_PRUNE_THRESHOLD = 256;
const FRAME_LOCATION = /^ +at (?:.*\()?((?:node:|file:|\/).*?)\)?$/gm;
const RESOURCE_MODULE = /^node:(internal\/)?(async_hooks|events|streams\/readable|timers|util|worker)\b/;
const PACKAGE_URL = new URL("../../", import.meta.url).href;

/** By async id: removes the resource from its lease. */
const removers = new Map<number, () => void>();
const requestIds = new Set<number>();
/** It runs after every callback in the process, so it is enabled only once a lease has started a resource. */
const completionHook = createHook({
  trackPromises: false,
  after: (asyncId) => requestIds.has(asyncId) && untrackResource(asyncId),
  destroy: untrackResource,
});

/** The calling lease, unless it has ended. */
function getActiveLease(): Attribution | undefined {
  const attribution = attributionStorage.getStore();
  return attribution?.isEnded ? undefined : attribution;
}

/** Returns a function that removes `work` again. */
function addPendingWork({ pendingWork }: Attribution, work: PendingWork): () => void {
  pendingWork.add(work);
  return () => void pendingWork.delete(work);
}

/** Returns a function that gives the location of the code that has caused the current call of `hook`. */
function captureCaller(hook: (...args: never[]) => unknown = trackResource): () => string {
  // V8 formats the stack only when it is read, which is only for a resource that outlives its lease.
  const trace: { stack?: string } = {};
  const { stackTraceLimit } = Error;
  Error.stackTraceLimit = CALLER_FRAME_LIMIT;
  Error.captureStackTrace(trace, hook);
  Error.stackTraceLimit = stackTraceLimit;
  return () =>
    [...String(trace.stack).matchAll(FRAME_LOCATION)].find(([, location]) => !RESOURCE_MODULE.test(location!))?.[1] ??
    "node:internal";
}

function isLibraryCode(location: string): boolean {
  return location.startsWith("node:") || location.startsWith(PACKAGE_URL) || location.includes("/node_modules/");
}

function createTimerWork(timer: Timer, attribution: Attribution): PendingWork {
  const createdAt = performance.now();
  const getCaller = captureCaller();
  return {
    // Libraries keep idle timeouts and pings for their connections, and unreferenced timers for other maintenance.
    isPending: () =>
      !timer._destroyed &&
      !isExportCode(getCaller()) &&
      (!isLibraryCode(getCaller()) || (timer.hasRef() && !hasOpenConnection(attribution))),
    describe: () => `a timer that was set at ${getCaller()}`,
    getRemainingMs: () => createdAt + (timer._idleTimeout ?? 0) - performance.now(),
  };
}

/** A library, such as a log transport or a thread pool, unreferences a thread that has no task. */
function createThreadWork(handle: { hasRef(): boolean }): PendingWork {
  const getCaller = captureCaller();
  return {
    isPending: () => handle.hasRef() || !isLibraryCode(getCaller()),
    describe: () => `a worker thread that was started at ${getCaller()}`,
  };
}

/** A job also exists for a synchronous call, and is destroyed only by the garbage collector, so it is held weakly. */
function createJobWork(job: object, isActive: (job: Job) => boolean, description: string): PendingWork {
  const reference = new WeakRef(job as Job);
  return createWork(description, () => isActive(reference.deref() ?? {}));
}

/** After an error the handle keeps its input buffer, and only its stream shows that the job has ended. */
function isCompressionActive(job: Job): boolean {
  const streamKey = Object.getOwnPropertySymbols(job).find(({ description }) => description === "owner_symbol");
  return Boolean(job["buffer"]) && !(streamKey !== undefined && (job[streamKey] as Transform).destroyed);
}

function createWork(description: string, isPending = (): boolean => true): PendingWork {
  return { isPending, describe: () => description };
}

function createResourceWork(type: string, resource: object, attribution: Attribution): PendingWork | undefined {
  if (type === "Timeout") return createTimerWork(resource as Timer, attribution);
  if (type === "Immediate") return createImmediateWork(resource as Timer);
  if (type === "WORKER") return createThreadWork(resource as { hasRef(): boolean });
  if (type === "ZLIB") return createJobWork(resource, isCompressionActive, "a compression job");
  if (CRYPTO_JOB_TYPE.test(type)) return createJobWork(resource, (job) => Boolean(job["ondone"]), "a crypto job");
  const description = REQUEST_TYPE.test(type) ? "a file, DNS or connect request" : HANDLE_DESCRIPTIONS.get(type);
  return description === undefined ? undefined : createWork(description);
}

function createImmediateWork(immediate: Timer): PendingWork {
  return createWork("a setImmediate() callback", () => !immediate._destroyed);
}

function trackResource(asyncId: number, type: string, _triggerAsyncId: number, resource: object): void {
  const attribution = type === "TickObject" ? undefined : getActiveLease();
  const work = attribution && createResourceWork(type, resource, attribution);
  if (work === undefined) return;
  completionHook.enable();
  removers.set(asyncId, addPendingWork(attribution!, work));
  if (REQUEST_TYPE.test(type) || CRYPTO_JOB_TYPE.test(type)) requestIds.add(asyncId);
}

function untrackResource(asyncId: number): void {
  removers.get(asyncId)?.();
  removers.delete(asyncId);
  requestIds.delete(asyncId);
}

/** An HTTP request is pending until its response is complete, whatever becomes of its keep-alive socket. */
function trackHttpRequests(): void {
  const fetchRemovers = new WeakMap<object, () => void>();
  subscribe("undici:request:create", (message) => {
    const { request } = message as { request: { upgrade: unknown } };
    const attribution = getActiveLease();
    // An upgrade has no end of response, and becomes a connection.
    if (attribution === undefined || request.upgrade) return;
    fetchRemovers.set(request, addPendingWork(attribution, createWork("a fetch() request")));
  });
  for (const name of ["undici:request:trailers", "undici:request:error"]) {
    subscribe(name, (message) => fetchRemovers.get((message as { request: object }).request)?.());
  }
  subscribe("http.client.request.created", (message) => {
    const { request } = message as { request: ClientRequest & { res: { complete: boolean } | null } };
    const attribution = getActiveLease();
    if (attribution === undefined) return;
    const work = createWork("an HTTP request", () => !request.destroyed && request.res?.complete !== true);
    request.once("close", addPendingWork(attribution, work));
  });
}

type Listener = (...args: unknown[]) => void;

function createListenerWork(
  emitter: EventEmitter & { readonly destroyed?: boolean },
  event: string | symbol,
  listener: Listener,
  getCaller: () => string,
): PendingWork {
  const isRemoved = (): boolean => emitter.destroyed === true || !emitter.rawListeners(event).includes(listener);
  return {
    isRemoved,
    isPending: () => !isRemoved() && !isLibraryCode(getCaller()),
    describe: () => `a listener that was added at ${getCaller()}`,
  };
}

const pruneThresholds = new WeakMap<Attribution, number>();

/** No hook reports the removal of a listener, so a long lease's entries are filtered whenever their count has doubled. */
function pruneRemovedListeners(attribution: Attribution): void {
  const { pendingWork } = attribution;
  if (pendingWork.size < (pruneThresholds.get(attribution) ?? MIN_PRUNE_THRESHOLD)) return;
  for (const work of pendingWork) if (work.isRemoved?.()) pendingWork.delete(work);
  pruneThresholds.set(attribution, Math.max(MIN_PRUNE_THRESHOLD, 2 * pendingWork.size));
}

/** A listener on an emitter that the lease has not created would run during other tenants' leases. */
function trackListeners(): void {
  const creators = new WeakMap<object, Attribution>();
  // Node.js has no hook for a new emitter, whose constructor calls `init`, or for a listener on any emitter.
  const init = Reflect.get(EventEmitter, "init") as Listener;
  Reflect.set(EventEmitter, "init", function recordCreator(this: EventEmitter, ...args: unknown[]): void {
    const attribution = attributionStorage.getStore();
    if (attribution !== undefined) creators.set(this, attribution);
    init.apply(this, args);
  });
  for (const name of ["on", "addListener", "prependListener"] as const) {
    const add = Reflect.get(EventEmitter.prototype, name);
    EventEmitter.prototype[name] = function addListener(event: string | symbol, listener: Listener) {
      const attribution = getActiveLease();
      if (attribution !== undefined && creators.get(this) !== attribution) {
        pruneRemovedListeners(attribution);
        attribution.pendingWork.add(createListenerWork(this, event, listener, captureCaller(addListener)));
      }
      return add.call(this, event, listener);
    };
  }
}

/** Promises are not tracked: a pending one runs nothing until one of these resources settles it. */
export function trackPendingWork(): void {
  createHook({ trackPromises: false, init: trackResource }).enable();
  trackHttpRequests();
  trackListeners();
}
