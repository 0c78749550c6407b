// Requests that wait for their pool's loop, in one FIFO queue per sender. The sender that has used the least time is
// served next (start-time fair queueing), so senders get equal time, not equal request counts.
import { RankedList } from "../../../platform/collections/ranked-list.ts";
import { Fifo } from "../../../platform/collections/fifo.ts";
import type { Command, RequestBatch } from "./request-batch.ts";

export class SenderQueue {
  readonly key: string;
  readonly requestBatches = new Fifo<RequestBatch>();
  /** A stack of commands that resume after a wait. They precede `requestBatches`. */
  readonly resumed: Command[] = [];
  /** The total size of `requestBatches`. */
  bytes = 0;
  virtualTime = 0;
  sequence = 0;

  constructor(key: string) {
    this.key = key;
  }

  get isEmpty(): boolean {
    return this.resumed.length === 0 && this.requestBatches.size === 0;
  }

  /** May parse a message. Returns undefined if that message has no valid request. */
  takeCommand(): Command | undefined {
    if (this.resumed.length > 0) return this.resumed.pop();
    const requestBatch = this.requestBatches.peek()!;
    const command = requestBatch.takeCommand();
    if (!requestBatch.hasCommands) this.bytes -= this.requestBatches.shift()!.bytes;
    return command;
  }
}

export class FairRequestQueue {
  readonly #queues = new Map<string, SenderQueue>();
  readonly #runnable = new RankedList<SenderQueue>((a, b) => a.virtualTime - b.virtualTime || a.sequence - b.sequence);
  /** Each queue with the pool time at which it resumes. */
  readonly #suspended = new Map<SenderQueue, number>();
  #virtualTime = 0;
  #sequence = 0;

  /** The pool time from which `takeQueue` returns one, once `resumeQueues` has been called. */
  get nextRunAt(): number {
    return this.#runnable.size > 0 ? 0 : this.#suspended.values().reduce((a, b) => Math.min(a, b), Infinity);
  }

  findQueue(key: string): SenderQueue | undefined {
    return this.#queues.get(key);
  }

  add(key: string, requestBatch: RequestBatch): void {
    const queue = this.#openQueue(key);
    queue.requestBatches.push(requestBatch);
    queue.bytes += requestBatch.bytes;
  }

  resume(command: Command): void {
    this.#openQueue(command.requestBatch.sender).resumed.push(command);
  }

  /** Ends a suspension early. */
  wakeQueue(queue: SenderQueue): void {
    if (this.#suspended.has(queue)) this.#suspended.set(queue, 0);
  }

  resumeQueues(now: number): void {
    for (const [queue, until] of this.#suspended) {
      if (until > now) continue;
      this.#suspended.delete(queue);
      // A queue accrues no credit while it is suspended.
      queue.virtualTime = Math.max(queue.virtualTime, this.#virtualTime);
      this.#runnable.add(queue);
    }
  }

  /** The caller serves it, and then calls `returnQueue`. */
  takeQueue(): SenderQueue | undefined {
    const queue = this.#runnable.first();
    if (queue === undefined) return undefined;
    this.#runnable.delete(queue);
    this.#virtualTime = queue.virtualTime;
    return queue;
  }

  returnQueue(queue: SenderQueue, costMs: number, suspendUntil?: number): void {
    if (queue.isEmpty) return void this.#queues.delete(queue.key);
    queue.virtualTime += costMs;
    if (costMs > 0) queue.sequence = ++this.#sequence;
    if (suspendUntil === undefined) this.#runnable.add(queue);
    else this.#suspended.set(queue, suspendUntil);
  }

  listQueues(): Iterable<SenderQueue> {
    return this.#queues.values();
  }

  #openQueue(key: string): SenderQueue {
    let queue = this.#queues.get(key);
    if (queue === undefined) {
      this.#queues.set(key, (queue = new SenderQueue(key)));
      [queue.virtualTime, queue.sequence] = [this.#virtualTime, ++this.#sequence];
      this.#runnable.add(queue);
    }
    return queue;
  }
}
