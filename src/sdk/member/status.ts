/** A status event of a member or a worker. */
export type ProcessStatus =
  | {
      readonly type:
        "disconnected" | "reconnected" | "registered" | "resumed" | "fenced" | "unfenced" | "declared_dead";
    }
  | { readonly type: "draining"; readonly reason: string }
  | { readonly type: "lease_lost"; readonly token: number }
  | { readonly type: "reclaimed"; readonly tenantId: string; readonly containerId: string; readonly token: number }
  /** A failure that the process recovers from by itself, such as one failed registration attempt. */
  | { readonly type: "error"; readonly error: unknown };

/** The buffer size of a reader. When it is full, the oldest events are dropped. */
const MAX_UNREAD = 1_024;

interface Reader {
  readonly unread: ProcessStatus[];
  wake: (() => void) | undefined;
}

export class StatusFeed {
  readonly #readers = new Set<Reader>();
  #isEnded = false;

  emit(status: ProcessStatus): void {
    for (const reader of this.#readers) {
      if (reader.unread.push(status) > MAX_UNREAD) reader.unread.shift();
      reader.wake?.();
    }
  }

  end(): void {
    this.#isEnded = true;
    for (const reader of this.#readers) reader.wake?.();
  }

  /** Buffers events from this call on, and not only from the first iteration. */
  read(): AsyncIterable<ProcessStatus> {
    const reader: Reader = { unread: [], wake: undefined };
    this.#readers.add(reader);
    return this.#readStatuses(reader);
  }

  async *#readStatuses(reader: Reader): AsyncGenerator<ProcessStatus> {
    try {
      while (reader.unread.length > 0 || !this.#isEnded) {
        if (reader.unread.length > 0) yield reader.unread.shift()!;
        else await new Promise<void>((resolve) => (reader.wake = resolve));
      }
    } finally {
      this.#readers.delete(reader);
    }
  }
}
