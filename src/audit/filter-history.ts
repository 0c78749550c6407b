// `audit show`: the events that concern one execution, container, member, tenant or request.
import { listMemberIds } from "../events/member-ids.ts";
import type { LedgerEvent } from "../storage/ledger/chain.ts";
import { formatEvent } from "./format-event.ts";

/** An event must match every field that is set. */
export interface HistoryFilter {
  readonly tenantId?: string | undefined;
  readonly executionId?: string | undefined;
  readonly containerId?: string | undefined;
  /** One member, or a process with all of its slots. */
  readonly memberId?: string | undefined;
  readonly correlationId?: string | undefined;
}

export type FormattedEvent = Pick<LedgerEvent, "position" | "type" | "correlationId" | "actor" | "data"> & {
  readonly at: string;
  readonly text: string;
  /** An erasure or content retention has removed its payload. */
  readonly isErased?: true;
};

/** The slot suffix of a member id, and any suffix of the same form in the process id itself. */
const SLOT_SUFFIX = /(?:#\d+)+$/;

/** Maps member ids and lease tokens to their processes. */
class ProcessIndex {
  readonly #processOfMember = new Map<string, string>();
  readonly #membersOfProcess = new Map<string, string[]>();
  readonly #processOfLease = new Map<number, string>();
  /** By process, the open leases whose events matched the filter. */
  readonly #selectedLeases = new Map<string, Set<number>>();

  findProcess({ data }: LedgerEvent): string | undefined {
    if (!("memberId" in data)) return undefined;
    const holder = "token" in data ? this.#processOfLease.get(data.token) : undefined;
    const registered = this.#membersOfProcess.has(data.memberId) ? data.memberId : undefined;
    // If the history starts after the registration, the process is derived from the member id.
    return holder ?? this.#processOfMember.get(data.memberId) ?? registered ?? data.memberId.replace(SLOT_SUFFIX, "");
  }

  matchesMember(event: LedgerEvent, memberId: string): boolean {
    const { data } = event;
    if (!("memberId" in data)) return false;
    if (data.memberId === memberId || this.findProcess(event) === memberId) return true;
    return "incarnation" in data && this.#processOfMember.get(memberId) === data.memberId;
  }

  /** Events of a process that holds a selected lease are included, because they explain how that lease ended. */
  affectsSelectedLease(event: LedgerEvent): boolean {
    return (
      "incarnation" in event.data &&
      event.type !== "MemberRegistered" &&
      this.#selectedLeases.has(this.findProcess(event)!)
    );
  }

  beforeEvent({ type, data }: LedgerEvent): void {
    if (type !== "MemberRegistered") return;
    const memberIds = listMemberIds(data.memberId, data.slots);
    this.#membersOfProcess.set(data.memberId, memberIds);
    for (const memberId of memberIds) this.#processOfMember.set(memberId, data.memberId);
  }

  afterEvent(event: LedgerEvent, isSelected: boolean): void {
    const { type, data } = event;
    if (type === "MemberLeft" || type === "MemberDeclaredDead" || type === "MemberSuperseded") {
      for (const memberId of this.#membersOfProcess.get(data.memberId) ?? []) this.#processOfMember.delete(memberId);
      this.#membersOfProcess.delete(data.memberId);
    }
    if (!("token" in data)) return;
    const process = this.findProcess(event)!;
    const selectedLeases = this.#selectedLeases.get(process) ?? new Set();
    if ("outcome" in data) {
      this.#processOfLease.delete(data.token);
      selectedLeases.delete(data.token);
    } else {
      this.#processOfLease.set(data.token, process);
      if (isSelected) selectedLeases.add(data.token);
    }
    if (selectedLeases.size > 0) this.#selectedLeases.set(process, selectedLeases);
    else this.#selectedLeases.delete(process);
  }
}

/** A pause of the pool and a change of the tenant defaults match every tenant. */
function matchesTenant({ type, data }: LedgerEvent, tenantId: string): boolean {
  if (type === "PoolConfigured")
    return !!data.tenantDefaults || data.tenants.some((tenant) => tenant.tenantId === tenantId);
  return "tenantId" in data && (data.tenantId ?? tenantId) === tenantId;
}

function matchesFilter(filter: HistoryFilter, event: LedgerEvent, processes: ProcessIndex): boolean {
  const { tenantId, executionId, containerId, memberId, correlationId } = filter;
  const ids: Partial<Record<string, unknown>> = event.data;
  return (
    (tenantId === undefined || matchesTenant(event, tenantId)) &&
    (executionId === undefined || executionId === ids.executionId || executionId === ids.submittedAs) &&
    (containerId === undefined || containerId === ids.containerId) &&
    (memberId === undefined || processes.matchesMember(event, memberId)) &&
    (correlationId === undefined || correlationId === event.correlationId)
  );
}

export async function* filterHistory(
  history: AsyncIterable<{ readonly events: readonly LedgerEvent[] }>,
  filter: HistoryFilter,
): AsyncGenerator<FormattedEvent> {
  const processes = new ProcessIndex();
  for await (const { events } of history) {
    for (const event of events) {
      processes.beforeEvent(event);
      const isSelected =
        matchesFilter(filter, event, processes) ||
        (filter.correlationId === undefined && processes.affectsSelectedLease(event));
      processes.afterEvent(event, isSelected);
      if (!isSelected) continue;
      const { position, at, type, correlationId, actor, data } = event;
      const fields = { position, at: new Date(at).toISOString(), type, correlationId, actor, data };
      yield { ...fields, text: formatEvent(event), ...(event.isErased && { isErased: true }) };
    }
  }
}
