// The controller's handle on the archive. A replay uses a core and as much memory as the pool, so it runs in a child
// process, which exists only while the dashboard is in use.
import { fork } from "node:child_process";
import type { ChildProcess } from "node:child_process";
import { once } from "node:events";
import { LedgerError } from "../../storage/ledger/ledger.ts";
import { LeaseholdError } from "../../protocol/errors.ts";
import type { ErrorCode } from "../../protocol/errors.ts";
import { waitWithTimeout, systemClock } from "../../platform/clock.ts";
import type { Archive } from "./archive.ts";

const IDLE_TIMEOUT_MS = 5 * 60_000;
const EXIT_TIMEOUT_MS = 1_000;

type Method = keyof Archive;

/** A ledger's location may contain a password, so it is sent over IPC and not passed as an argument. */
export interface ArchiveOptions {
  readonly projectionsDir: string;
  readonly ledger: string;
}

export interface ArchiveRequest {
  readonly id: number;
  readonly method: Method;
  readonly pool: string;
  readonly query: object;
}

export interface ArchiveResponse {
  readonly id: number;
  readonly result?: unknown;
  readonly error?: { readonly code: ErrorCode; readonly message: string };
}

interface RunningProcess {
  readonly child: ChildProcess;
  readonly pendingRequests: Map<number, (response: ArchiveResponse) => void>;
  readonly idleTimer: NodeJS.Timeout;
}

export class ArchiveProcess {
  readonly #options: ArchiveOptions;
  readonly #onReadError: (pool: string, error: LedgerError) => void;
  #running: RunningProcess | undefined;
  #lastId = 0;

  constructor(options: ArchiveOptions, onReadError: (pool: string, error: LedgerError) => void) {
    this.#onReadError = onReadError;
    this.#options = options;
  }

  async callMethod<Name extends Method>(
    method: Name,
    pool: string,
    query: Parameters<Archive[Name]>[1],
    signal: AbortSignal,
  ): Promise<Awaited<ReturnType<Archive[Name]>>> {
    signal.throwIfAborted();
    const { child, pendingRequests, idleTimer } = (this.#running ??= this.#spawn());
    const id = ++this.#lastId;
    const abort = (): void => {
      child.send({ abort: id });
      pendingRequests.get(id)!({ id });
    };
    signal.addEventListener("abort", abort);
    const { result, error } = await new Promise<ArchiveResponse>((resolve) => {
      pendingRequests.set(id, resolve);
      child.send({ id, method, pool, query } satisfies ArchiveRequest);
    });
    signal.removeEventListener("abort", abort);
    pendingRequests.delete(id);
    idleTimer.refresh();
    signal.throwIfAborted();
    if (error?.code === "ledger_damaged") this.#onReadError(pool, new LedgerError(error.code, error.message));
    if (error !== undefined) throw new LeaseholdError(error.code, error.message);
    return result as Awaited<ReturnType<Archive[Name]>>;
  }

  async close(): Promise<void> {
    const { child } = this.#running ?? {};
    this.#running = undefined;
    if (!child?.connected) return;
    child.disconnect();
    if (!(await waitWithTimeout(systemClock, EXIT_TIMEOUT_MS, once(child, "exit")))) child.kill("SIGKILL");
  }

  #spawn(): RunningProcess {
    const child = fork(new URL("archive-main.js", import.meta.url), {
      execArgv: [],
      stdio: ["ignore", "ignore", "inherit", "ipc"],
    });
    const pendingRequests: RunningProcess["pendingRequests"] = new Map();
    const idleTimer = setTimeout(
      () => pendingRequests.size === 0 && this.#running?.child === child && void this.close(),
      IDLE_TIMEOUT_MS,
    ).unref();
    const handleExit = (): void => {
      if (this.#running?.child === child) this.#running = undefined;
      const error = { code: "unavailable", message: "the process that reads the history has ended" } as const;
      for (const [id, resolve] of pendingRequests) resolve({ id, error });
    };
    child.on("message", (response: ArchiveResponse) => pendingRequests.get(response.id)?.(response));
    child.on("error", handleExit).on("exit", handleExit);
    child.send(this.#options);
    return { child, pendingRequests, idleTimer };
  }
}
