// Separates a tenant's text from the reasons that a process reports. An event's `data` is hashed and can never be erased,
// so that text is payload.

const RELEASE_REASONS = new Set([
  "busy",
  "bystander",
  "children",
  "closed",
  "draining",
  "fenced",
  "interrupted",
  "lease_expired",
  "lease_lost",
  "not_started",
  "out_of_touch",
  "retry_after",
  "stale",
  "yielded",
]);

const PENDING_WORK = [
  "compression job",
  "crypto job",
  String.raw`fetch\(\) request`,
  "file watcher",
  "file, DNS or connect request",
  "listener",
  "request on a socket",
  "server",
  String.raw`setImmediate\(\) callback`,
  "subprocess",
  "task",
  "timer",
  "worker thread",
].join("|");

/** The phrases after which a drain reason can quote a tenant: an error's code, a location or an argument. */
const DRAIN_PHRASE = new RegExp(
  `^(?:${[
    String.raw`lease (?<token>\d{1,16}) (?:called drain\(\)|caused an uncaught error|left (?:subprocesses|an? (?:${PENDING_WORK})))`,
    String.raw`participant "[^\n]*?" failed to leave(?: lease (?<token>\d{1,16}))?`,
    "an uncaught error occurred outside any lease",
  ].join("|")})`,
);

export function toReleaseCode(reason: string): string {
  return RELEASE_REASONS.has(reason) ? reason : "other";
}

/** Whether the process drained because its code broke the isolation between leases. */
export function isIsolationDrainReason(reason: string): boolean {
  return DRAIN_PHRASE.test(reason);
}

/** `phrase` is the part of `reason` that is no tenant's text. `token` is the lease that it names, if any. */
export function parseDrainReason(reason: string): { phrase: string; token: number | undefined } {
  const match = DRAIN_PHRASE.exec(reason);
  const token = match?.groups?.["token"];
  return { phrase: match?.[0] ?? reason, token: token === undefined ? undefined : Number(token) };
}
