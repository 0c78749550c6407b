// The entry point of the archive process. It exits when its controller disconnects or dies.
import { constants, getPriority, setPriority } from "node:os";
import { isLedgerCorruption } from "../controller/resources/faults.ts";
import { HistoryTrimmedError, LedgerError } from "../../storage/ledger/ledger.ts";
import { openLedger } from "../../storage/open-ledger.ts";
import { LeaseholdError } from "../../protocol/errors.ts";
import { Archive } from "./archive.ts";
import type { ArchiveResponse, ArchiveRequest, ArchiveOptions } from "./archive-process.ts";

const pendingRequests = new Map<number, AbortController>();
let options: ArchiveOptions;
let opening: Promise<Archive> | undefined;

async function openArchive(): Promise<Archive> {
  try {
    return new Archive(await openLedger(options.ledger, { isReadOnly: true }), options.projectionsDir);
  } catch (error) {
    // The next request retries.
    opening = undefined;
    throw error;
  }
}

async function handleRequest({ id, method, pool, query }: ArchiveRequest): Promise<ArchiveResponse> {
  const abortController = new AbortController();
  pendingRequests.set(id, abortController);
  try {
    return {
      id,
      result: await (await (opening ??= openArchive()))[method](pool, query as never, abortController.signal),
    };
  } catch (thrown) {
    const error = thrown instanceof HistoryTrimmedError ? new LeaseholdError("not_found", thrown.message) : thrown;
    const code = error instanceof LeaseholdError || isLedgerCorruption(error) ? error.code : "unavailable";
    const isExpected = error instanceof LeaseholdError || error instanceof LedgerError;
    return {
      id,
      error: { code, message: `${isExpected ? "" : "the history cannot be read: "}${(error as Error).message}` },
    };
  } finally {
    pendingRequests.delete(id);
  }
}

// With few cores, the controller must take priority.
setPriority(Math.max(getPriority(), constants.priority.PRIORITY_BELOW_NORMAL));
// Ctrl-C signals the whole process group. The controller's shutdown ends this process in order.
process.on("SIGINT", () => {});
process.on("SIGTERM", () => {});
process.on("disconnect", () => process.exit());
process.on("message", (message: ArchiveOptions | ArchiveRequest | { abort: number }) => {
  if ("abort" in message) pendingRequests.get(message.abort)?.abort();
  else if ("id" in message)
    void handleRequest(message).then((response) => process.send!(response, undefined, undefined, () => {}));
  else options = message;
});
