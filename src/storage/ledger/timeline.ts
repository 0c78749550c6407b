// Each recorded restore starts a branch of a pool's history. A position can occur on several branches, so the cursor
// of an event after a restore names its branch. That identifies where a discarded cursor's history diverged.
import { hash } from "node:crypto";
import { formatCursor } from "../../protocol/cursor.ts";
import type { Branch, Cursor } from "../../protocol/cursor.ts";
import type { LedgerEvent } from "./chain.ts";
import type { Head } from "./ledger.ts";

/** The branch before the first restore. */
const ROOT_BRANCH_ID = "00000000";

/** A `LedgerRestored` event. */
export interface RecordedRestore {
  readonly position: number;
  readonly restoreId: string;
}

export class Timeline {
  readonly ledgerId: string;
  /** In ascending order of position. */
  readonly #branches: Branch[] = [];

  constructor(ledgerId: string, restores: readonly RecordedRestore[] = []) {
    this.ledgerId = ledgerId;
    for (const restore of restores) this.#addBranch(restore);
  }

  observeEvent({ type, data, position }: LedgerEvent): void {
    if (type === "LedgerRestored") this.#addBranch({ position, restoreId: data.restoreId });
  }

  formatCursor(head: Head): string {
    const branch = this.#branches.findLast(({ forkPosition }) => forkPosition < head.position);
    return formatCursor(this.ledgerId, head, branch);
  }

  /** For a cursor that is not in this history: the last position shared with it, if recorded restores discarded it. */
  findSharedPosition({ ledgerId, branch, position }: Cursor): number | undefined {
    if (ledgerId !== this.ledgerId) return undefined;
    const branchEnd = this.#findBranchEnd(branch?.id ?? ROOT_BRANCH_ID);
    if (branchEnd !== undefined) return branchEnd < position ? branchEnd : undefined;
    // A later restore discarded the cursor's whole branch.
    const parentEnd = this.#findBranchEnd(branch!.parentId);
    return parentEnd === undefined ? undefined : Math.min(parentEnd, branch!.forkPosition);
  }

  /** The branch's last position in this history: `Infinity` for the current branch, undefined for a discarded one. */
  #findBranchEnd(branchId: string): number | undefined {
    const index = this.#branches.findIndex(({ id }) => id === branchId);
    if (index === -1 && branchId !== ROOT_BRANCH_ID) return undefined;
    return this.#branches[index + 1]?.forkPosition ?? Infinity;
  }

  #addBranch({ position, restoreId }: RecordedRestore): void {
    const parent = this.#branches.at(-1);
    if (parent !== undefined && parent.forkPosition >= position - 1) return;
    const id = hash("sha256", restoreId).slice(0, ROOT_BRANCH_ID.length);
    this.#branches.push({ id, parentId: parent?.id ?? ROOT_BRANCH_ID, forkPosition: position - 1 });
  }
}
