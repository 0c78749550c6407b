// The subject permissions of each broker user. Patterns are built with the functions that build the real subjects.
import { CONTROLLER_LIST_SUBJECT } from "../../protocol/controller-list.ts";
import {
  ADMIN,
  encodeToken,
  getInboxPrefix,
  POOLS_SUBJECT,
  getPushSubject,
  getRequestSubject,
} from "../../protocol/subjects.ts";
import { formatEventStreamName, formatEventSubjectFilter } from "../../protocol/relay-subjects.ts";

/** The default reply subjects of NATS clients. */
const DEFAULT_INBOXES = "_INBOX.>";

/** In an account without JetStream the broker answers `$JS.API` with an error, so imports use another prefix. */
const IMPORTED_API = "leasehold.jetstream";

/** Non-empty, because NATS treats an empty list as "allow all". */
type Subjects = readonly [string, ...string[]];

export interface User {
  readonly role: "controller" | "operator" | "tenant" | "process" | "subscriber";
  /** Unique within its role. */
  readonly name?: string;
  readonly publish: Subjects;
  readonly subscribe: Subjects;
  /** For a user in its own account: the stream and the services that it imports from the main account. */
  readonly imports?: { readonly stream: string; readonly services: readonly Service[] };
}

export interface Service {
  readonly subject: string;
  /** The subject in the importing account. */
  readonly alias: string;
}

export interface UserSpec {
  /** The pools that tenants may use. Empty means all pools. */
  readonly pools: readonly string[];
  readonly tenants: readonly string[];
  /** Without `id`, the user may register under any id in its pool, which generated ids require. */
  readonly processes: readonly { readonly pool: string; readonly id?: string | undefined }[];
  readonly subscribers: readonly { readonly pool: string; readonly name: string }[];
}

const CONTROLLER: User = {
  role: "controller",
  publish: ["leasehold.>", DEFAULT_INBOXES, "$JS.API.STREAM.>", "$JS.API.CONSUMER.LIST.*"],
  subscribe: ["leasehold.>"],
};

const ANY_TENANT = { kind: "tenant", id: "" } as const;

/** Has no process permissions, so that there is no reason to deploy its key where tenant code runs. */
const OPERATOR: User = {
  role: "operator",
  publish: [
    POOLS_SUBJECT,
    CONTROLLER_LIST_SUBJECT,
    getRequestSubject("*", ADMIN),
    `${getRequestSubject("*", ANY_TENANT)}*`,
    "$JS.>",
  ],
  subscribe: [
    `${getInboxPrefix("*", ADMIN)}.>`,
    `${getInboxPrefix("*", ANY_TENANT)}*.>`,
    formatEventSubjectFilter("*"),
    DEFAULT_INBOXES,
  ],
};

function createTenantUser([first = "*", ...others]: readonly string[], id: string): User {
  const caller = { kind: "tenant", id } as const;
  return {
    role: "tenant",
    name: id,
    publish: [getRequestSubject(first, caller), ...others.map((pool) => getRequestSubject(pool, caller))],
    subscribe: [`${getInboxPrefix("*", caller)}.>`],
  };
}

function createProcessUser({ pool, id }: UserSpec["processes"][number]): User {
  const caller = { kind: "member", id: "" } as const;
  const token = id === undefined ? "*" : encodeToken(id);
  return {
    role: "process",
    name: id === undefined ? pool : `${pool}/${id}`,
    publish: [getRequestSubject(pool, caller) + token],
    subscribe: [getPushSubject(pool, "") + token, `${getInboxPrefix(pool, caller)}${token}.>`],
  };
}

/**
 * JetStream replies to any reply subject, and a consumer delivers to any subject that it was created with. So a
 * subscriber may not create consumers, and has its own account, from which no subject reaches another user.
 */
function createSubscriberUser({ pool, name }: UserSpec["subscribers"][number]): User {
  const stream = formatEventSubjectFilter(pool);
  const consumer = `${formatEventStreamName(pool)}.${name}`;
  // The second form, the default from nats-server 2.16, has a domain and an account hash before the stream. The first
  // form has exactly five more tokens, so the two patterns do not overlap, which the broker requires of imports.
  const acks = [`$JS.ACK.${consumer}.*.*.*.*.*`, `$JS.ACK.*.*.${consumer}.*.*.*.*.>`] as const;
  const calls = [`CONSUMER.INFO.${consumer}`, `CONSUMER.MSG.NEXT.${consumer}`].map((call) => ({
    subject: `$JS.API.${call}`,
    alias: `${IMPORTED_API}.${call}`,
  }));
  return {
    role: "subscriber",
    name: `${pool}/${name}`,
    publish: [...acks, ...calls.map(({ alias }) => alias)],
    subscribe: [stream, DEFAULT_INBOXES],
    imports: { stream, services: [...acks.map((subject) => ({ subject, alias: subject })), ...calls] },
  };
}

export function createUsers({ pools, tenants, processes, subscribers }: UserSpec): User[] {
  const users = [
    CONTROLLER,
    OPERATOR,
    ...tenants.map((id) => createTenantUser(pools, id)),
    ...processes.map(createProcessUser),
    ...subscribers.map(createSubscriberUser),
  ];
  return [...new Map(users.map((user) => [`${user.role} ${user.name}`, user])).values()];
}
