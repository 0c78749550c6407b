// During an erasure a tenant adds nothing, and at its `TenantErased` it has nothing left. Content of a lease from before
// the erasure is never recorded afterwards.
import type { EventData, LeaseEndData } from "../../events/catalog.ts";
import type { SnapshotRows } from "./snapshot-rows.ts";
import { fail, quoteId } from "./violation.ts";

interface Erasure {
  readonly throughToken: number;
  erasedPosition?: number | undefined;
}

type StateChange = Pick<EventData<"StateSet">, "tenantId" | "instance" | "name" | "isDeleted">;

export class ErasureChecker {
  /** From its request until the `RemovalCompleted` that covers its `TenantErased`, by tenant. */
  readonly #active = new Map<string, Erasure>();
  /** By tenant, the highest token at its last request. */
  readonly #erasedTokens = new Map<string, number>();
  /** By tenant, its schedules, pauses, containers and state entries as `<kind> <id>`, and whether each ends with its lease. */
  readonly #resources = new Map<string, Map<string, boolean>>();

  restore(rows: SnapshotRows): void {
    for (const { definition } of rows.list("schedules")) this.onScheduleEnsured(definition);
    for (const pause of rows.list("instance-pauses")) this.setInstancePaused(pause, true);
    for (const container of rows.list("containers")) if (!container.isRemoved) this.onContainerEnsured(container);
    for (const { key } of rows.list("state")) {
      const [tenantId = "", instance = "", name = ""] = key.split("\n");
      this.onStateChanged({ tenantId, instance, name, isDeleted: false });
    }
    for (const erasure of rows.list("tenant-erasures")) {
      this.#erasedTokens.set(erasure.tenantId, erasure.throughToken);
      if (erasure.completedAt === undefined) this.#active.set(erasure.tenantId, erasure);
    }
  }

  isActive(tenantId: string): boolean {
    return this.#active.size > 0 && this.#active.has(tenantId);
  }

  onRequested(tenantId: string, throughToken: number): void {
    if (this.isActive(tenantId)) return;
    this.#active.set(tenantId, { throughToken });
    this.#erasedTokens.set(tenantId, throughToken);
  }

  /** `remainingWork` describes an unfinished execution or an open lease of the tenant. */
  onErased(tenantId: string, position: number, remainingWork: string | undefined): void {
    const erasure = this.#active.get(tenantId);
    if (erasure === undefined || erasure.erasedPosition !== undefined)
      fail("erasure", `no erasure of tenant ${quoteId(tenantId)} is pending`);
    const [resource] = this.#resources.get(tenantId)?.keys() ?? [];
    const remaining = remainingWork ?? resource?.replace(/ (.*)/s, (_, id: string) => ` ${quoteId(id)}`);
    if (remaining !== undefined) fail("erasure", `tenant ${quoteId(tenantId)} still has ${remaining}`);
    erasure.erasedPosition = position;
  }

  /** Returns the tenants whose erasure has ended. */
  onCompleted({ throughPosition }: EventData<"RemovalCompleted">): string[] {
    const completed = [...this.#active].filter(
      ([, { erasedPosition = Infinity }]) => erasedPosition <= throughPosition,
    );
    for (const [tenantId] of completed) this.#active.delete(tenantId);
    return completed.map(([tenantId]) => tenantId);
  }

  checkMayAdd({ tenantId }: { readonly tenantId: string }): void {
    if (this.isActive(tenantId)) fail("erasure", `tenant ${quoteId(tenantId)} adds to the pool during its erasure`);
  }

  checkLateError({ tenantId, leaseToken }: EventData<"LateErrorReported">): void {
    if (leaseToken <= (this.#erasedTokens.get(tenantId) ?? -Infinity))
      fail("erasure", `lease ${leaseToken} reports an error after the erasure of tenant ${quoteId(tenantId)}`);
  }

  checkRevoked({ tenantId, token }: LeaseEndData): void {
    if (!this.isActive(tenantId)) fail("erasure", `lease ${token} is revoked, and its tenant is not being erased`);
  }

  onScheduleEnsured({ tenantId, scheduleId }: EventData<"ScheduleRemoved">): void {
    this.#addResource(tenantId, `schedule ${scheduleId}`);
  }

  onScheduleRemoved({ tenantId, scheduleId }: EventData<"ScheduleRemoved">): void {
    this.#deleteResource(tenantId, `schedule ${scheduleId}`);
  }

  setInstancePaused({ tenantId, instance }: EventData<"InstancePaused">, isPaused: boolean): void {
    if (isPaused) this.#addResource(tenantId, `pause ${instance}`);
    else this.#deleteResource(tenantId, `pause ${instance}`);
  }

  onContainerEnsured({ tenantId, containerId, isDynamic }: EventData<"ContainerEnsured">): void {
    this.#addResource(tenantId, `container ${containerId}`, isDynamic);
  }

  onContainerRemoved({ tenantId, containerId }: EventData<"ContainerRemoved">): void {
    this.#deleteResource(tenantId, `container ${containerId}`);
  }

  onContainerLeaseEnded(tenantId: string, containerId: string): void {
    if (this.#resources.get(tenantId)?.get(`container ${containerId}`))
      this.onContainerRemoved({ tenantId, containerId });
  }

  onStateChanged({ tenantId, instance, name, isDeleted }: StateChange): void {
    const resource = `state ${instance}\n${name}`;
    if (isDeleted) this.#deleteResource(tenantId, resource);
    else this.#addResource(tenantId, resource);
  }

  #addResource(tenantId: string, resource: string, endsWithLease = false): void {
    this.checkMayAdd({ tenantId });
    this.#resources.getOrInsertComputed(tenantId, () => new Map()).set(resource, endsWithLease);
  }

  #deleteResource(tenantId: string, resource: string): void {
    const resources = this.#resources.get(tenantId);
    if (resources?.delete(resource) && resources.size === 0) this.#resources.delete(tenantId);
  }
}
