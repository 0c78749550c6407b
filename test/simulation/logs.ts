// Work that logs, and clients that follow its log. Each line names its lease and its number, so that a lost, repeated
// or misplaced one shows in the ledger and at the reader.
import { isDeepStrictEqual } from "node:util";
import { hasRemovedContent } from "../../src/domain/history.ts";
import type { EventPayload } from "../../src/events/catalog.ts";
import type { Pool } from "../../src/sdk/client/pool.ts";
import type { ExecutionRef } from "../../src/sdk/client/result-waiters.ts";
import type { ExecutionLease } from "../../src/sdk/member/lease.ts";
import type { LedgerEvent } from "../../src/storage/ledger/chain.ts";
import { getExecutionKey } from "./checks/history.ts";
import type { History } from "./checks/history.ts";
import type { Store } from "./environment/store.ts";

const LOG_PROBABILITY = 0.3;

const formatLine = (token: number, lineNumber: number): string => `line ${lineNumber} of ${token}`;

function parseMessages({ payload }: LedgerEvent): string[] {
  return (JSON.parse(payload!) as EventPayload<"LogWritten">).lines.map(({ message }) => message);
}

export class LogLoad {
  readonly #store: Store;
  /** The number of lines that each lease has written, and the number that the ledger has recorded, by token. */
  readonly #counts = new Map<number, { written: number; recorded: number }>();

  constructor(store: Store) {
    this.#store = store;
    store.onAppended.push((history, event) => this.#checkEvent(history, event));
  }

  /** In some leases, logs before `work` and after it, however it ends. */
  async runWithLog<Value>(lease: ExecutionLease, work: () => Promise<Value>): Promise<Value> {
    const { random } = this.#store.simulator;
    if (!random.nextBoolean(LOG_PROBABILITY)) return work();
    const counts = this.#counts.getOrInsert(lease.token, { written: 0, recorded: 0 });
    const writeLines = (): void => {
      for (let count = random.nextInteger(1, 3); count > 0; count -= 1)
        lease.log(formatLine(lease.token, counts.written++));
    };
    writeLines();
    try {
      return await work();
    } finally {
      writeLines();
    }
  }

  /** Resolves after the execution's outcome. */
  async followLog(pool: Pool, ref: ExecutionRef): Promise<void> {
    const { simulator } = this.#store;
    const read = await Array.fromAsync(pool.logs(ref, { follow: true }), ({ message }) => message);
    if (this.#store.wasReplaced) return;
    const { events, state, outcomes } = this.#store.history;
    const key = getExecutionKey(ref);
    const recorded = events.flatMap((event) =>
      event.type === "LogWritten" && getExecutionKey(event.data) === key ? parseMessages(event) : [],
    );
    const runCount = outcomes.get(key)?.length ?? 0;
    if (runCount === 0) simulator.fail("one outcome", `the log of ${key} ended before its outcome`);
    const execution = state.executions.get(ref.tenantId, ref.executionId);
    // The reader may have ended before a retry, or have been overtaken by a removal, after which the id can be reused.
    const isComplete = runCount === 1 && execution?.run === 1 && !hasRemovedContent(state, execution);
    const expected = isComplete ? recorded : recorded.filter((message) => read.includes(message));
    if (!isDeepStrictEqual(read, expected))
      simulator.fail("durable", `a client read [${read.join()}] as the log of ${key}, which is [${recorded.join()}]`);
    if (isComplete && read.length > 0) simulator.count("check: a followed log matched the ledger");
  }

  #checkEvent({ state }: History, event: LedgerEvent): void {
    const { simulator, wasReplaced } = this.#store;
    if (event.type !== "LogWritten" && event.type !== "LeaseReleased") return;
    const { token, tenantId } = event.data;
    const counts = this.#counts.get(token);
    if (counts === undefined || wasReplaced) return;
    if (event.type === "LogWritten") {
      for (const message of parseMessages(event)) {
        const expected = formatLine(token, counts.recorded++);
        if (message !== expected) simulator.fail("durable", `"${message}" is recorded in place of "${expected}"`);
      }
    } else if (counts.recorded < counts.written && !state.tenantErasures.isActive(tenantId)) {
      simulator.fail("durable", `lease ${token} is released after ${counts.recorded} of its ${counts.written} lines`);
    }
  }
}
