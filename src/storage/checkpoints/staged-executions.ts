// Executions that are already serialized for the next checkpoint. Lookups read them here until it is written. Without
// staging, a checkpoint serializes them all at once, and the longest stall of a busy controller is four times as long.
import type { Execution } from "../../../projections/executions.ts";
import { joinKey } from "../../../projections/tables.ts";
import {
  getBlockRow,
  parseExecutionRow,
  serializeRowBlock,
  splitExecutionRow,
  splitRowBlock,
} from "./execution-row.ts";
import type { RowBlock } from "./execution-row.ts";

/** A lookup by position searches one block. */
export const ROWS_PER_BLOCK = 32;

export class StagedExecutions {
  /** Oldest first. A later row of an execution replaces an earlier one. */
  readonly blocks: RowBlock[] = [];
  rowCount = 0;
  readonly #queuedBlocks = new Map<number, RowBlock>();
  /** Filled by the first lookup. With generated ids there may be none. */
  readonly #byId = new Map<string, string>();
  #indexedBlockCount = 0;

  add(executions: readonly Execution[]): void {
    for (let start = 0; start < executions.length; start += ROWS_PER_BLOCK) {
      const group = executions.slice(start, start + ROWS_PER_BLOCK);
      const block = serializeRowBlock(group);
      this.blocks.push(block);
      for (const { status, position } of group) if (status === "queued") this.#queuedBlocks.set(position, block);
    }
    this.rowCount += executions.length;
  }

  get(tenantId: string, executionId: string): Execution | undefined {
    for (; this.#indexedBlockCount < this.blocks.length; this.#indexedBlockCount += 1) {
      for (const row of splitRowBlock(this.blocks[this.#indexedBlockCount]!)) {
        const [, rowTenantId, rowExecutionId] = splitExecutionRow(row);
        this.#byId.set(joinKey(rowTenantId, rowExecutionId), row);
      }
    }
    const row = this.#byId.get(joinKey(tenantId, executionId));
    return row === undefined ? undefined : parseExecutionRow(row);
  }

  /** `position` must be that of a queued execution. */
  getQueuedAt(position: number): Execution | undefined {
    const block = this.#queuedBlocks.get(position);
    return block === undefined ? undefined : parseExecutionRow(getBlockRow(block, position));
  }
}
