// No execution of a paused instance is admitted or granted.
import type { EventData } from "../../events/catalog.ts";
import type { SnapshotRows } from "./snapshot-rows.ts";
import { quoteId, fail } from "./violation.ts";

type InstanceRef = Pick<EventData<"ExecutionQueued">, "tenantId" | "instance">;

function formatInstance({ tenantId, instance = "" }: InstanceRef): string {
  return `instance ${quoteId(instance)} of tenant ${quoteId(tenantId)}`;
}

export class InstancePauseChecker {
  readonly #paused = new Set<string>();

  restore(rows: SnapshotRows): void {
    for (const row of rows.list("instance-pauses")) this.setPaused(row, true);
  }

  isPaused(ref: InstanceRef): boolean {
    return this.#paused.size > 0 && this.#paused.has(formatInstance(ref));
  }

  setPaused(ref: InstanceRef, isPaused: boolean): void {
    if (this.isPaused(ref) === isPaused)
      fail("fair-turns", `${formatInstance(ref)} is ${isPaused ? "already" : "not"} paused`);
    this.#paused[isPaused ? "add" : "delete"](formatInstance(ref));
  }

  checkNotPaused(ref: InstanceRef): void {
    if (this.isPaused(ref)) fail("fair-turns", `${formatInstance(ref)} is served although it is paused`);
  }
}
