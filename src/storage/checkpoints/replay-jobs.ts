// Runs a long replay on a thread of its own, because loading and saving a large state blocks for seconds.
import { once } from "node:events";
import { startThread } from "../../platform/threads.ts";
import { LedgerError } from "../ledger/ledger.ts";
import type { Head } from "../ledger/ledger.ts";

export type ReplayJob =
  | { readonly type: "rebuild"; readonly path: string }
  | {
      readonly type: "snapshot";
      readonly position: number;
      readonly expiredThrough: number | undefined;
      readonly erasedTenantIds: readonly string[];
      readonly termHead: Head | undefined;
    };

export interface ReplayThreadData {
  /** The thread opens its own connection to the ledger. */
  readonly ledgerLocation: string;
  readonly pool: string;
  readonly job: ReplayJob;
}

/** Settles only after the thread has exited, and so has closed its files. */
export async function runReplayThread<Result>(data: ReplayThreadData, signal?: AbortSignal): Promise<Result> {
  signal?.throwIfAborted();
  const thread = startThread("storage/checkpoints/replay-thread", data);
  try {
    const exited = once(thread, "exit").then(([code]) => {
      throw new Error(`the replay thread exited with code ${code} and no result`);
    });
    const [result] = await Promise.race([once(thread, "message", { signal }), exited]);
    return result as Result;
  } catch (error) {
    signal?.throwIfAborted();
    // An error keeps its fields but loses its class between threads.
    const { name, code, message } = error as LedgerError;
    throw name === "LedgerError" ? new LedgerError(code, message, { cause: error }) : error;
  } finally {
    await thread.on("error", () => {}).terminate();
  }
}
