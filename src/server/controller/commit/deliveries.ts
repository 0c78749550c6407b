// Delivers a commit's grants and notifications to processes: in a pending reply if there is one, otherwise by a push.
import type { Lease } from "../../../../projections/leases.ts";
import type { PoolState } from "../../../../projections/pool-state.ts";
import type { Process, Slot } from "../../../../projections/process.ts";
import { getBatchMarginMs } from "../../../events/batch-rules.ts";
import type { DomainEvent } from "../../../events/envelope.ts";
import { RawJson, serializeWithPayload } from "../../../protocol/json.ts";
import type { Push, HeartbeatResponse } from "../../../protocol/results.ts";
import { serializeGrant } from "../../../domain/queries/grants.ts";
import { BoundedList } from "../../../domain/queries/page.ts";
import type { DeliveryLimits } from "./delivery-limits.ts";

const NO_NEXT_LEASE = new RawJson('{"next":null}');
/** Leaves space for the lease statuses of a worker with the maximum number of containers. */
const MAX_HEARTBEAT_GRANT_BYTES = 256 * 1024;
/**
 * Grants share a message up to this size. nats.js reassembles a message in a buffer that it reallocates as it grows, and
 * with larger messages that memory causes a major garbage collection in the member every few messages.
 */
const MAX_COALESCED_BYTES = 64 * 1024;

type Limits = Pick<DeliveryLimits, "maxPageBytes" | "checkGrant">;
type Notification = Exclude<Push, { op: "lease" }>;

/** One instance per commit. */
export class Deliveries {
  readonly #state: PoolState;
  readonly #now: number;
  readonly #cursor: string;
  readonly #limits: Limits;
  readonly #leasesInReplies = new Set<Lease>();

  constructor(state: PoolState, now: number, cursor: string, limits: Limits) {
    this.#limits = limits;
    this.#state = state;
    this.#now = now;
    this.#cursor = cursor;
  }

  /** The result of `release`. `usedChars` is the length of the other replies in the same message. */
  serializeNextLease(slot: Slot | undefined, usedChars: number): RawJson {
    if (slot?.lease === undefined || usedChars > MAX_COALESCED_BYTES) return NO_NEXT_LEASE;
    const leases = this.#listBatch(slot.lease);
    const json = leases.some(({ isStopping }) => isStopping) ? undefined : this.#serializeGrant(leases);
    if (json === undefined || usedChars + json.length > this.#limits.maxPageBytes) return NO_NEXT_LEASE;
    this.#leasesInReplies.add(slot.lease);
    return new RawJson(`{"next":${json}}`);
  }

  /** The result of a registration or a heartbeat. `reportedTokens` is the request's `leases`. */
  serializeHeartbeatResponse(process: Process, reportedTokens: readonly number[] | undefined): RawJson {
    const { settings, leases } = this.#state;
    const isReclaiming = process.staleThrough !== null;
    const fields: Omit<HeartbeatResponse, "grants"> = {
      epoch: settings.election!.epoch,
      cursor: this.#cursor,
      heartbeatMs: settings.pool.heartbeatMs,
      memberTimeoutMs: settings.pool.memberTimeoutMs,
      drainReason: process.drainReason,
      drainDeadlineMs: process.drainDeadline === undefined ? null : Math.max(0, process.drainDeadline - this.#now),
      isReclaiming,
      lost: [],
      stop: [],
      hasMoreGrants: false,
    };
    const grants = new BoundedList(Math.min(MAX_HEARTBEAT_GRANT_BYTES, this.#limits.maxPageBytes));
    if (reportedTokens !== undefined && !isReclaiming) {
      const tokens = new Set(reportedTokens);
      for (const token of tokens) if (leases.get(token)?.processKey !== process.key) fields.lost.push(token);
      for (const lease of process.leases) {
        if (lease.isStopping) fields.stop.push(lease.token);
        if (fields.hasMoreGrants || tokens.has(lease.token)) continue;
        const unreported = this.#listBatch(lease).filter(({ token }) => !tokens.has(token));
        for (const { token } of unreported) tokens.add(token);
        const json = this.#serializeGrant(unreported);
        if (json === undefined) continue;
        if (grants.tryAdd(json)) this.#leasesInReplies.add(lease);
        else fields.hasMoreGrants = true;
      }
    }
    return new RawJson(serializeWithPayload(fields, `{"grants":${grants.toString()}}`));
  }

  /** Call it after the results are serialized, so that a grant that is in a reply is not also pushed. */
  sendPushes(events: readonly DomainEvent[], send: (processId: string, json: string) => void): void {
    const messages = new Map<string, BoundedList>();
    const add = (processId: string, json: string): void => {
      const message = messages.get(processId);
      // Counting the bytes of a concatenated string copies it, and so does joining it.
      const isSentAlone = json.length >= MAX_COALESCED_BYTES;
      if (!isSentAlone && message?.tryAdd(json)) return;
      if (message !== undefined) send(processId, message.toString());
      if (isSentAlone) {
        messages.delete(processId);
        return send(processId, `[${json}]`);
      }
      const next = new BoundedList(Math.min(MAX_COALESCED_BYTES, this.#limits.maxPageBytes));
      next.tryAdd(json);
      messages.set(processId, next);
    };
    for (const event of events) this.#collectPushes(event, add);
    for (const [processId, message] of messages) send(processId, message.toString());
  }

  #listBatch(lease: Lease): readonly Lease[] {
    return this.#state.leases.batches.get(lease) ?? [lease];
  }

  /**
   * Undefined if not even the first lease fits a message. A batch is sized to fit one, but `max_payload` may have been
   * lowered since. The leases that are left out are offered again in a heartbeat response.
   */
  #serializeGrant(leases: readonly Lease[]): string | undefined {
    const first = leases[0]!;
    const holder = first.batchToken === undefined ? undefined : this.#state.members.table.get(first.processKey);
    // The member applies each execution's own TTL, from its start.
    const ttlStart = this.#now + (holder === undefined ? 0 : getBatchMarginMs(holder.registration));
    const json = serializeGrant(this.#state, first, ttlStart);
    if (!this.#limits.checkGrant(first, json)) return undefined;
    if (leases.length === 1) return json;
    const others: string[] = [];
    let freeBytes = this.#limits.maxPageBytes - Buffer.byteLength(json);
    for (const lease of leases.slice(1)) {
      const other = serializeGrant(this.#state, lease, ttlStart);
      freeBytes -= Buffer.byteLength(other) + 1;
      if (freeBytes < 0) break;
      others.push(other);
    }
    return others.length === 0 ? json : `${json.slice(0, -1)},"batch":[${others.join()}]}`;
  }

  #collectPushes(event: DomainEvent, add: (processId: string, json: string) => void): void {
    const { leases, members, containers } = this.#state;
    const notify = (processId: string, push: Notification): void => add(processId, JSON.stringify(push));
    switch (event.type) {
      case "LeaseGranted":
      case "ContainerAssigned": {
        const lease = leases.get(event.data.token);
        if (lease === undefined || this.#leasesInReplies.has(lease) || !leases.batches.isFirst(lease)) return;
        const holder = members.table.get(lease.processKey);
        if (holder === undefined) return;
        const { epoch } = this.#state.settings.election!;
        const fields = { op: "lease", incarnation: holder.incarnation, epoch, cursor: this.#cursor };
        const json = this.#serializeGrant(this.#listBatch(lease));
        if (json === undefined) return;
        return add(holder.id, `${JSON.stringify(fields).slice(0, -1)},"lease":${json}}`);
      }
      case "InterruptRequested":
      case "ContainerEnsured":
      case "ContainerRemoved": {
        const token = event.type === "InterruptRequested" ? event.data.token : containers.get(event.data)?.token;
        const lease = token === undefined ? undefined : leases.get(token);
        const holder = lease?.isStopping ? members.table.get(lease.processKey) : undefined;
        return holder && notify(holder.id, { op: "interrupt", incarnation: holder.incarnation, token: token! });
      }
      case "MemberDrainRequested": {
        const { memberId, ...drain } = event.data;
        return notify(memberId, { op: "drain", ...drain });
      }
      case "MemberSuperseded":
      case "MemberDeclaredDead":
        return notify(event.data.memberId, { op: "check", incarnation: event.data.incarnation });
      case "PoolConfigured": {
        const { heartbeatMs, memberTimeoutMs } = event.data.settings;
        if (heartbeatMs !== undefined || memberTimeoutMs !== undefined) this.#requestAllHeartbeats(notify);
        return;
      }
      case "ControllerElected":
        return this.#requestAllHeartbeats(notify);
      default:
        return;
    }
  }

  #requestAllHeartbeats(notify: (processId: string, push: Notification) => void): void {
    for (const { id, incarnation } of this.#state.members.listProcesses()) notify(id, { op: "check", incarnation });
  }
}
