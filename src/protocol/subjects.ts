// NATS enforces publish permissions, so a caller's identity is derived only from the subject.
import { isId } from "./ids.ts";

export type Caller =
  | { readonly kind: "admin" }
  | { readonly kind: "tenant"; readonly id: string }
  | { readonly kind: "member"; readonly id: string };
export type CallerKind = Caller["kind"];

export const ADMIN: Caller = { kind: "admin" };

const ROOT = "leasehold.v1";
const INBOX_ROOT = "leasehold.inbox";

/** The subject on which an operator lists all pools. */
export const POOLS_SUBJECT = `${ROOT}.pools`;
/** The subjects of all requests to a pool. */
export const REQUEST_SUBJECTS = [`${ROOT}.*.admin`, `${ROOT}.*.tenant.*`, `${ROOT}.*.member.*`];

/** Everything but `A-Z a-z 0-9 _ -` becomes `%XX` for each of its UTF-8 bytes, so no id is a wildcard or two tokens. */
export function encodeToken(id: string): string {
  return encodeURIComponent(id).replace(/[.!~*'()]/g, (mark) => `%${mark.charCodeAt(0).toString(16).toUpperCase()}`);
}

/** Accepts only the canonical encoding, or two different broker permissions could match one identity. */
function decodeToken(token: string): string | undefined {
  try {
    const id = decodeURIComponent(token);
    return isId(id) && encodeToken(id) === token ? id : undefined;
  } catch {
    return undefined;
  }
}

export function getRequestSubject(pool: string, caller: Caller): string {
  return caller.kind === "admin" ? `${ROOT}.${pool}.admin` : `${ROOT}.${pool}.${caller.kind}.${encodeToken(caller.id)}`;
}

/** The pool of any subject under the root. */
export function parsePoolName(subject: string): string {
  return subject.slice(ROOT.length + 1, subject.indexOf(".", ROOT.length + 1));
}

/** `subject` must match `REQUEST_SUBJECTS`. Undefined if its id is not canonically encoded. */
export function parseCaller(subject: string): Caller | undefined {
  const [, , , kind, token] = subject.split(".");
  if (token === undefined) return ADMIN;
  const id = decodeToken(token);
  return id === undefined ? undefined : { kind: kind === "tenant" ? "tenant" : "member", id };
}

/** The prefix of a caller's reply subjects, without the trailing dot. An operator may use any reply subject. */
export function getInboxPrefix(pool: string, caller: Caller): string {
  if (caller.kind === "admin") return `${INBOX_ROOT}.admin`;
  const scope = caller.kind === "tenant" ? "tenant" : `member.${pool}`;
  return `${INBOX_ROOT}.${scope}.${encodeToken(caller.id)}`;
}

/**
 * Whether a controller may publish to a reply subject that a sender has named. The broker forwards one with an empty
 * token, but reports each publish to it as a permission violation, in its own log and in the controller's.
 */
export function isInboxSubject(reply: string, inboxPrefix: string): boolean {
  return reply.startsWith(`${inboxPrefix}.`) && !reply.endsWith(".") && !reply.includes("..");
}

/**
 * A new leader tells a client here to resend its open requests. `inbox` is a reply subject without its last token. The
 * subject has one token more than a reply subject, so a client that subscribes to `<inbox>.*` does not receive it.
 */
export function getElectionNoticeSubject(inbox: string): string {
  return `${inbox}.leader.elected`;
}

/** The position of a message in a sequence of submits. `previousId` is empty for the first. */
interface MessageOrder {
  readonly id: string;
  readonly previousId: string;
}

const ORDER_SEPARATOR = ":after:";

/** Returns the last token of the message's reply subject. */
export function formatMessageOrder({ id, previousId }: MessageOrder): string {
  return id + ORDER_SEPARATOR + previousId;
}

/** Returns undefined if `token`, the last of a reply subject, requests no order. */
export function parseMessageOrder(token: string): MessageOrder | undefined {
  const index = token.indexOf(ORDER_SEPARATOR);
  return index < 0 ? undefined : { id: token.slice(0, index), previousId: token.slice(index + ORDER_SEPARATOR.length) };
}

export function getControllerInbox(id: string): string {
  return `${INBOX_ROOT}.controller.${id}`;
}

/** A leader's probes during an erasure, which every controller answers. */
export function getPurgeSubject(pool: string): string {
  return `${ROOT}.${pool}.purge`;
}

export function getPushSubject(pool: string, processId: string): string {
  return `${ROOT}.${pool}.push.${encodeToken(processId)}`;
}

export const LEADER_HEARTBEAT_SUBJECTS = `${ROOT}.*.beacon`;

export function getLeaderHeartbeatSubject(pool: string): string {
  return `${ROOT}.${pool}.beacon`;
}

/**
 * Standbys probe the leader on this subject. Only the leader subscribes, so "no responders" means that there is none.
 */
export function getLeaderSubject(pool: string): string {
  return `${ROOT}.${pool}.leader`;
}
