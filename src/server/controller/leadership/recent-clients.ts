// The inboxes of the clients whose requests a standby has ignored. It cannot execute those requests after its election,
// because the previous leader may have. It tells the clients to resend what is still open, so that none waits for its
// attempt's timeout. Members and workers get a `check` push instead.
import { MAX_WAIT_MS } from "../../../protocol/limits.ts";
import { getElectionNoticeSubject, getInboxPrefix, isInboxSubject, parseCaller } from "../../../protocol/subjects.ts";
import type { Runtime } from "../../../platform/runtime.ts";
import type { Message } from "../../../platform/transport.ts";

/** Limits for one generation, in all pools together. A client that exceeds them resends after its timeout. */
const MAX_INBOX_COUNT = 10_000;
const MAX_INBOX_COUNT_PER_TENANT = 250;
/** After the caller's prefix. */
const MAX_INBOX_SUFFIX_CHARS = 64;

class Generation {
  readonly inboxesByPool = new Map<string, Set<string>>();
  readonly countsByTenant = new Map<string, number>();
  inboxCount = 0;
}

export class RecentClients {
  readonly #runtime: Runtime;
  #current = new Generation();
  #previous = new Generation();
  #rotateAt = 0;

  constructor(runtime: Runtime) {
    this.#runtime = runtime;
  }

  recordRequest(pool: string, { subject, reply }: Message): void {
    const now = this.#runtime.clock.monotonicMs();
    // An inbox is kept for at least one generation, which covers the longest long poll.
    if (now >= this.#rotateAt) {
      [this.#previous, this.#current] = [this.#current, new Generation()];
      this.#rotateAt = now + MAX_WAIT_MS;
    }
    const generation = this.#current;
    const inbox = reply.slice(0, reply.lastIndexOf("."));
    if (generation.inboxCount >= MAX_INBOX_COUNT || generation.inboxesByPool.get(pool)?.has(inbox)) return;
    const caller = parseCaller(subject);
    if (caller === undefined || caller.kind === "member") return;
    // A sender can name any reply subject, and must not make the controller publish outside its own inboxes.
    const prefix = getInboxPrefix(pool, caller);
    if (!isInboxSubject(inbox, prefix) || inbox.length > prefix.length + MAX_INBOX_SUFFIX_CHARS) return;
    if (caller.kind === "tenant") {
      const count = generation.countsByTenant.get(caller.id) ?? 0;
      if (count >= MAX_INBOX_COUNT_PER_TENANT) return;
      generation.countsByTenant.set(caller.id, count + 1);
    }
    generation.inboxCount += 1;
    generation.inboxesByPool.getOrInsertComputed(pool, () => new Set()).add(inbox);
  }

  /** Call it once this controller serves `pool`. */
  announceElection(pool: string): void {
    const generations = [this.#previous, this.#current];
    const inboxes = new Set(generations.flatMap(({ inboxesByPool }) => [...(inboxesByPool.get(pool) ?? [])]));
    for (const { inboxesByPool } of generations) inboxesByPool.delete(pool);
    for (const inbox of inboxes) this.#runtime.transport.publish(getElectionNoticeSubject(inbox), "{}");
  }
}
