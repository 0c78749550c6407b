// Passes the commits that one thread reads to another, so that a history is fetched and decompressed only once.
import { once } from "node:events";
import { receiveMessageOnPort } from "node:worker_threads";
import type { MessagePort } from "node:worker_threads";
import { measureCommit } from "../storage/ledger/facts.ts";
import type { Commit } from "../storage/ledger/ledger.ts";
import type { History } from "./history.ts";

const CHARS_PER_MESSAGE = 256 * 1024;
/** How far the sender may be ahead, which lets it continue while the receiver starts or compares a snapshot. */
const MAX_PENDING_CHARS = 64 * 1024 * 1024;

/** The receiver replies with `chars`. The last message has no commits. */
interface CommitMessage {
  readonly commits: Commit[];
  chars: number;
}

/** Yields `history`, and sends its commits up to `lastPosition`. It waits for a slow receiver, unless that has exited. */
export async function* sendCommits(port: MessagePort, history: History, lastPosition: number): History {
  let [pendingChars, isOpen, onChange] = [0, true, (): void => {}];
  port.on("message", (chars: number) => ((pendingChars -= chars), onChange()));
  port.on("close", () => ((isOpen = false), onChange()));
  let message: CommitMessage = { commits: [], chars: 0 };
  try {
    for await (const checked of history) {
      const { commit } = checked;
      if (isOpen && commit.previous.position < lastPosition) {
        message.commits.push(commit);
        message.chars += measureCommit(commit);
        if (message.chars >= CHARS_PER_MESSAGE || commit.position >= lastPosition) {
          port.postMessage(message);
          pendingChars += message.chars;
          message = { commits: [], chars: 0 };
        }
        while (isOpen && pendingChars > MAX_PENDING_CHARS) await new Promise<void>((resolve) => (onChange = resolve));
      }
      yield checked;
    }
  } finally {
    port.postMessage({ commits: [], chars: 0 });
  }
}

/** Ends early if the sender's history does. */
export async function* receiveCommits(port: MessagePort): AsyncGenerator<Commit> {
  for (;;) {
    // Without a listener, the pending messages stay serialized and outside the heap.
    const { commits, chars } = (receiveMessageOnPort(port)?.message ??
      (await once(port, "message"))[0]) as CommitMessage;
    if (commits.length === 0) return;
    port.postMessage(chars);
    yield* commits;
  }
}
