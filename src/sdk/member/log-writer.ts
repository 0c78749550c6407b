// Sends one lease's log lines in batches. One request is in flight at a time, so that the lines stay in order.
import { MAX_LOG_BYTES, MAX_LOG_LINES } from "../../events/log-limits.ts";
import type { Cancel } from "../../platform/clock.ts";
import { hasCode } from "../../protocol/errors.ts";
import {
  MAX_LOG_BATCH_BYTES,
  MAX_LOG_BATCH_LINES,
  MAX_LOG_LINE_BYTES,
  serializeLogLine,
} from "../../protocol/log-lines.ts";
import { getMaxRequestBytes } from "../../protocol/payload-limits.ts";
import { createLogContent } from "./log-content.ts";
import { runInScope } from "./scope.ts";
import type { Session } from "./session.ts";

/** Each batch is a ledger event, so a batch that is not full waits this long after the previous one. */
const BATCH_INTERVAL_MS = 200;

export class LogWriter {
  readonly #session: Session;
  readonly #token: number;
  /** Half of a request, which leaves space for its envelope on a broker with a small `max_payload`. */
  readonly #maxBatchBytes: number;
  /** The serialized lines that are not acknowledged yet. */
  #lines: string[] = [];
  /** The number of the first of `#lines`. */
  #firstLine = 0;
  #totalBytes = 0;
  #acceptsLines = true;
  #isEnded = false;
  /** Whether a batch is scheduled, in flight, or followed by its interval. */
  #isActive = false;
  #cancelTimer: Cancel | undefined;
  #request: Promise<void> | undefined;

  constructor(session: Session, token: number) {
    this.#session = session;
    this.#token = token;
    const maxRequestBytes = getMaxRequestBytes(session.runtime.transport.maxPayloadBytes);
    this.#maxBatchBytes = Math.min(MAX_LOG_BATCH_BYTES, Math.floor(maxRequestBytes / 2));
  }

  get hasUnsentLines(): boolean {
    return this.#lines.length > 0;
  }

  /** Never throws. The first line after a pause is sent at once, because the process may be about to crash. */
  write(message: unknown, fields: unknown): void {
    if (!this.#acceptsLines) return;
    const { clock } = this.#session.runtime;
    const content = createLogContent(message, fields, Math.min(MAX_LOG_LINE_BYTES, this.#maxBatchBytes));
    const lineCount = this.#firstLine + this.#lines.push(serializeLogLine(Math.floor(clock.wallMs()), content));
    // The first line past a limit is sent too. The controller replaces it by the truncation marker.
    if ((this.#totalBytes += content.bytes) > MAX_LOG_BYTES || lineCount > MAX_LOG_LINES) this.#acceptsLines = false;
    if (this.#isActive) return;
    this.#isActive = true;
    // Outside the lease's scope, so that its timers and its request do not count as left behind by the work.
    runInScope(undefined, () => clock.defer(() => void this.#sendInBackground()));
  }

  /** Call it when the lease's code has ended, and then `flush` before the release. Later lines are dropped. */
  end(): void {
    this.#isEnded = true;
    this.#acceptsLines = false;
    this.#cancelTimer?.();
  }

  /** Resolves when no line is left to send. Rejects if the controller is unavailable, and can then be called again. */
  async flush(): Promise<void> {
    while (this.hasUnsentLines) await this.#sendBatch();
  }

  async #sendInBackground(): Promise<void> {
    if (this.#isEnded || !this.hasUnsentLines) return void (this.#isActive = false);
    let delayMs = BATCH_INTERVAL_MS;
    try {
      await this.#sendBatch();
      if (this.#countBatchLines() < this.#lines.length) delayMs = 0;
    } catch {
      // The lines are kept for the next interval, or for `flush`.
    }
    if (!this.#isEnded)
      this.#cancelTimer = this.#session.runtime.clock.setTimer(delayMs, () => void this.#sendInBackground());
  }

  #countBatchLines(): number {
    let [lineCount, bytes] = [0, 0];
    for (const line of this.#lines.values().take(MAX_LOG_BATCH_LINES)) {
      if ((bytes += Buffer.byteLength(line)) > this.#maxBatchBytes && lineCount > 0) break;
      lineCount += 1;
    }
    return lineCount;
  }

  #sendBatch(): Promise<void> {
    return (this.#request ??= this.#callController().finally(() => (this.#request = undefined)));
  }

  async #callController(): Promise<void> {
    const { submitRpcClient, incarnation, status } = this.#session;
    const lineCount = this.#countBatchLines();
    const fields = { incarnation, token: this.#token, firstLine: this.#firstLine };
    const payload = `{"lines":[${this.#lines.slice(0, lineCount).join(",")}]}`;
    try {
      await submitRpcClient.callUntyped("log", fields, { payload });
      this.#lines.splice(0, lineCount);
      this.#firstLine += lineCount;
    } catch (error) {
      if (hasCode(error, "unavailable", "ledger_damaged")) throw error;
      // No later line would be accepted either.
      [this.#lines, this.#acceptsLines] = [[], false];
      if (!hasCode(error, "lease_lost", "tenant_erasing", "pool_not_found", "closed"))
        status.emit({ type: "error", error });
    }
  }
}
