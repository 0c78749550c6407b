// The unassigned containers of one pool key. The tenant with the fewest assigned containers has priority, so one
// tenant's backlog does not delay another's. The order is derived from the containers, so it survives a restart.
import { RankedList } from "../src/platform/collections/ranked-list.ts";
import type { Container } from "./containers.ts";
import { assertDefined } from "./invariant.ts";

interface TenantContainers {
  assignedCount: number;
  /** Oldest first. */
  readonly waiting: RankedList<Container>;
}

function compareByPosition(a: Container, b: Container): number {
  return a.position - b.position;
}

function getOldestPosition({ waiting }: TenantContainers): number {
  return assertDefined(waiting.first(), "container", "a waiting tenant").position;
}

function compareTenants(a: TenantContainers, b: TenantContainers): number {
  return a.assignedCount - b.assignedCount || getOldestPosition(a) - getOldestPosition(b);
}

export class ContainerQueue {
  /** The number of waiting containers. */
  size = 0;
  readonly #byTenant = new Map<string, TenantContainers>();
  readonly #waitingTenants = new RankedList(compareTenants);

  /** False once it has neither waiting nor assigned containers. */
  get hasContainers(): boolean {
    return this.#byTenant.size > 0;
  }

  /** In assignment order. The caller assigns each container before it takes the next. */
  *iterateWaiting(isEligible: (container: Container) => boolean): Generator<Container> {
    const skippedCounts = new Map<TenantContainers, number>();
    // An assignment only moves its tenant back, so the tenants before `tenantIndex` stay those with nothing eligible.
    for (let tenantIndex = 0, tenant; (tenant = this.#waitingTenants.at(tenantIndex));) {
      const skippedCount = skippedCounts.get(tenant) ?? 0;
      const container = tenant.waiting.at(skippedCount);
      if (container === undefined) tenantIndex += 1;
      else if (isEligible(container)) yield container;
      else skippedCounts.set(tenant, skippedCount + 1);
    }
  }

  /** Adds or removes `container`. An assigned one is only counted, so its `token` must not change in between. */
  update(container: Container, countChange: 1 | -1): void {
    const tenant = this.#byTenant.getOrInsertComputed(container.tenantId, () => ({
      assignedCount: 0,
      waiting: new RankedList(compareByPosition),
    }));
    const { waiting } = tenant;
    if (waiting.size > 0) this.#waitingTenants.delete(tenant);
    if (container.token === undefined) {
      this.size += countChange;
      if (countChange > 0) waiting.add(container);
      else waiting.delete(container);
    } else tenant.assignedCount += countChange;
    if (waiting.size > 0) this.#waitingTenants.add(tenant);
    else if (tenant.assignedCount === 0) this.#byTenant.delete(container.tenantId);
  }
}
