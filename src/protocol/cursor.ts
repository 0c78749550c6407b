/** The part of a pool's history that begins with one recorded restore. */
export interface Branch {
  readonly id: string;
  readonly parentId: string;
  /** The last position that it shares with its parent. */
  readonly forkPosition: number;
}

/** A position in one history. `hash` distinguishes a ledger from a restored backup of it that has since diverged. */
export interface Cursor {
  readonly ledgerId: string;
  readonly position: number;
  readonly hash: string;
  /** Only for an event after a recorded restore. */
  readonly branch?: Branch | undefined;
}

export const CURSOR_PATTERN = /^([\w-]{1,64}):([1-9]\d{0,14}):([0-9a-f]{64})$/;

const BRANCH_SUFFIX = /^(.+)--(\d+)-([0-9a-f]{8})-([0-9a-f]{8})$/;

export function formatCursor(ledgerId: string, { position, hash }: Omit<Cursor, "ledgerId">, branch?: Branch): string {
  const suffix = branch === undefined ? "" : `--${branch.forkPosition}-${branch.parentId}-${branch.id}`;
  return `${ledgerId}${suffix}:${position}:${hash}`;
}

/** `cursorString` must match `CURSOR_PATTERN`. */
export function parseCursor(cursorString: string): Cursor {
  const [history = "", position, hash = ""] = cursorString.split(":");
  const [, ledgerId = history, forkPosition, parentId = "", id] = BRANCH_SUFFIX.exec(history) ?? [];
  const cursor = { ledgerId, position: Number(position), hash };
  return id === undefined ? cursor : { ...cursor, branch: { id, parentId, forkPosition: Number(forkPosition) } };
}
