// No line of a lease's log is recorded twice or out of order, and the log stays within its limits.
import type { EventData } from "../../events/catalog.ts";
import { MAX_LOG_BYTES, MAX_LOG_LINES } from "../../events/log-limits.ts";
import type { Row, SnapshotRows } from "./snapshot-rows.ts";
import { fail } from "./violation.ts";

export class LogChecker {
  /** By the token of each open lease that has logged. */
  readonly #totals = new Map<number, Omit<Row<"logs">, "token">>();

  restore(rows: SnapshotRows): void {
    const openTokens = new Set(rows.list("leases").map(({ token }) => token));
    // A lease may have several pages, and its last has the highest totals.
    for (const page of rows.list("logs")) {
      const isLater = page.isTruncated || page.lineCount > (this.#totals.get(page.token)?.lineCount ?? 0);
      if (isLater && openTokens.has(page.token)) this.#totals.set(page.token, page);
    }
  }

  /** The caller has checked that the lease is held. `currentAttempt` is that of its execution. */
  onWritten(data: EventData<"LogWritten">, currentAttempt: number): void {
    const { token, attempt, firstLine, lineCount, bytes, isTruncated } = data;
    const before = this.#totals.get(token) ?? { lineCount: 0, bytes: 0 };
    if (attempt !== currentAttempt) fail("logs", `lease ${token} logs for attempt ${attempt}, not ${currentAttempt}`);
    if (before.isTruncated) fail("logs", `lease ${token} logs after its log was truncated`);
    if (firstLine < before.lineCount)
      fail("logs", `line ${firstLine} of lease ${token} comes after its line ${before.lineCount - 1}`);
    if (bytes < 0 || lineCount < (isTruncated ? 0 : 1))
      fail("logs", `lease ${token} logs ${lineCount} lines of ${bytes} bytes`);
    const after = { lineCount: firstLine + lineCount, bytes: before.bytes + bytes, isTruncated };
    if ((lineCount > 0 && after.lineCount > MAX_LOG_LINES) || after.bytes > MAX_LOG_BYTES)
      fail("logs", `lease ${token} has logged ${after.lineCount} lines of ${after.bytes} bytes, which is over a limit`);
    this.#totals.set(token, after);
  }

  onLeaseEnded(token: number): void {
    if (this.#totals.size > 0) this.#totals.delete(token);
  }
}
