import { expect, onTestFinished, test } from "vitest";
import { receiveCommits, sendCommits } from "../../../src/audit/commit-channel.ts";
import { yieldToEventLoop, systemClock } from "../../../src/platform/clock.ts";
import type { Commit } from "../../../src/storage/ledger/ledger.ts";

const MIB = 1024 * 1024;

/** A history of `count` commits of one event each, which `sendCommits` yields and sends up to `lastPosition`. */
function openChannel({ count = 10, chars = 10, lastPosition = count }: Record<string, number>) {
  const { port1, port2 } = new MessageChannel();
  onTestFinished(() => port1.close());
  const progress = { readCount: 0 };
  const facts = ".".repeat(chars);
  async function* readHistory() {
    for (let position = 1; position <= count; position += 1) {
      progress.readCount = position;
      const previous = { position: position - 1, hash: "" };
      yield { commit: { format: 2, previous, position, hash: "", facts, payloads: [""] } as Commit, events: [] };
    }
  }
  const listReceived = () => Array.fromAsync(receiveCommits(port2), ({ position }) => position);
  return { history: sendCommits(port1, readHistory(), lastPosition), port: port2, progress, listReceived };
}

test("the receiver gets the commits up to the last position, and the sender yields all", async () => {
  const { history, listReceived } = openChannel({ lastPosition: 4 });
  const received = listReceived();
  expect(await Array.fromAsync(history)).toHaveLength(10);
  expect(await received).toEqual([1, 2, 3, 4]);
});

test("the receiver ends if the sender stops before the last position", async () => {
  const { history, listReceived } = openChannel({ chars: MIB });
  for await (const { commit } of history) if (commit.position === 2) break;
  expect(await listReceived()).toEqual([1, 2]);
});

test.for(["receives", "exits"])("the sender stops 64 MiB ahead of the receiver, until that %s", async (action) => {
  const { history, port, progress, listReceived } = openChannel({ count: 20, chars: 8 * MIB });
  const sent = Array.fromAsync(history);
  await yieldToEventLoop(systemClock);
  expect(progress.readCount).toBe(8);
  if (action === "exits") port.close();
  else expect(await listReceived()).toHaveLength(20);
  expect(await sent).toHaveLength(20);
});
