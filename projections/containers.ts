import type { EventData } from "../src/events/catalog.ts";
import type { EventMetadata } from "../src/events/envelope.ts";
import { compareStrings, RankedList } from "../src/platform/collections/ranked-list.ts";
import { ContainerQueue } from "./container-queue.ts";
import { measureString } from "./footprints.ts";
import type { Footprints } from "./footprints.ts";
import type { History, HistoryTable } from "./history.ts";
import { assertDefined } from "./invariant.ts";
import type { Payloads } from "./payloads.ts";
import { NO_POOL_KEY } from "./queue.ts";
import { joinKey, Table } from "./tables.ts";
import type { Checkpoint } from "./tables.ts";
import { TOKENS_PER_MS } from "./leases.ts";

/** Heap size of a container with its lease, its index entries and a `ContainerQueue`, excluding strings. */
const CONTAINER_BYTES = 1_536;

export interface Container {
  readonly tenantId: string;
  readonly containerId: string;
  /** The position of the event that created it. */
  readonly position: number;
  /** The time of the last assignment, or of the creation if there was none. */
  dealtAt: number;
  /** The time of the last `ContainerEnsured`. */
  ensuredAt: number;
  poolKey: string | undefined;
  isDynamic: boolean;
  /** The payloads of its last `ContainerEnsured`, and of the last `ContainerFailed` since its assignment. */
  metadataPosition: number | undefined;
  errorPosition: number | undefined;
  token: number | undefined;
  /** The time at which `token` last changed. */
  changedAt: number;
  assignments: number;
  /** The number of errors thrown under the current lease. */
  failures: number;
  /** Removed, but its lease has not ended. The row is kept until then, so that the container never has two owners. */
  isRemoved: boolean;
}

export interface Tombstone {
  /** An upper bound on the tokens of all leases granted before the removal. */
  readonly throughToken: number;
  /** The correlation id of the removal, if the container existed. */
  readonly removedBy: string | undefined;
}

export type ContainerRef = EventData<"ContainerRemoved">;

export function getContainerKey({ tenantId, containerId }: ContainerRef): string {
  return joinKey(tenantId, containerId);
}

/** The ids are counted three times: in the row, the key and the lease. */
function measureContainer(container: Container): number {
  return CONTAINER_BYTES + 3 * measureString(getContainerKey(container)) + measureString(container.poolKey);
}

export class Containers {
  readonly table = new Table<Container>("containers");
  readonly tombstones: HistoryTable<Tombstone>;
  /** By tenant, then by id. */
  readonly sorted = new RankedList<Container>((a, b) => compareStrings(getContainerKey(a), getContainerKey(b)));
  readonly #queues = new Map<string, ContainerQueue>();
  readonly #unassigned = new Map<string, ContainerQueue>();
  readonly #footprints: Footprints;
  readonly #payloads: Payloads;

  constructor(checkpoint: Checkpoint, history: History, payloads: Payloads, footprints: Footprints) {
    this.#footprints = footprints;
    this.#payloads = payloads;
    this.tombstones = history.createTable("tombstones", () => true);
    for (const row of checkpoint.listRows(this.table.name)) this.#add(row as Container);
  }

  /** The non-empty queues, by pool key. */
  get unassigned(): ReadonlyMap<string, ContainerQueue> {
    return this.#unassigned;
  }

  get(ref: ContainerRef): Container | undefined {
    return this.table.size === 0 ? undefined : this.table.get(getContainerKey(ref));
  }

  getOrThrow(ref: ContainerRef): Container {
    return assertDefined(this.get(ref), "container", ref);
  }

  getMetadata(container: Container): string | undefined {
    return this.#payloads.getContent(container.metadataPosition);
  }

  getLastError(container: Container): string | undefined {
    return this.#payloads.getContent(container.errorPosition);
  }

  applyEnsure(
    data: EventData<"ContainerEnsured">,
    metadata: string | undefined,
    { position, at }: EventMetadata,
  ): Container {
    const { tenantId, containerId, poolKey, isDynamic } = data;
    const before = this.get(data);
    if (before !== undefined) this.#remove(before);
    const container: Container = {
      tenantId,
      containerId,
      position,
      dealtAt: at,
      token: undefined,
      changedAt: at,
      assignments: 0,
      failures: 0,
      errorPosition: undefined,
      ...before,
      ensuredAt: at,
      poolKey,
      isDynamic,
      metadataPosition: this.#payloads.add(position, tenantId, metadata),
      isRemoved: false,
    };
    this.#add(container);
    this.#payloads.release(before?.metadataPosition);
    this.tombstones.delete(getContainerKey(data));
    return container;
  }

  applyRemoval(ref: ContainerRef, lastToken: number, { at, correlationId }: EventMetadata): void {
    const throughToken = Math.max(lastToken, at * TOKENS_PER_MS);
    const container = this.get(ref);
    this.tombstones.put(getContainerKey(ref), { throughToken, removedBy: container && correlationId });
    if (container === undefined) return;
    container.isRemoved = true;
    this.table.markDirty(getContainerKey(ref));
    if (container.token === undefined) this.#delete(container);
  }

  applyAssignment(container: Container, token: number, at: number): void {
    this.#updateQueue(container, -1);
    this.#payloads.release(container.errorPosition);
    const assignments = container.assignments + 1;
    Object.assign(container, { token, dealtAt: at, changedAt: at, assignments, failures: 0, errorPosition: undefined });
    this.#updateQueue(container, 1);
    this.table.markDirty(getContainerKey(container));
  }

  applyFailure(container: Container, failures: number, payload: string | undefined, position: number): void {
    container.failures = failures;
    this.#payloads.release(container.errorPosition);
    container.errorPosition = this.#payloads.add(position, container.tenantId, payload);
    this.table.markDirty(getContainerKey(container));
  }

  /** A dynamic container is deleted when its lease ends. */
  applyLeaseEnd(container: Container, at: number): void {
    if (container.isRemoved || container.isDynamic) return this.#delete(container);
    this.#remove(container);
    this.#add({ ...container, token: undefined, changedAt: at });
  }

  #delete(container: Container): void {
    this.#remove(container);
    this.#payloads.release(container.metadataPosition);
    this.#payloads.release(container.errorPosition);
  }

  #add(container: Container): void {
    this.table.put(getContainerKey(container), container);
    this.sorted.add(container);
    this.#footprints.add(container.tenantId, measureContainer(container));
    this.#updateQueue(container, 1);
  }

  #remove(container: Container): void {
    this.table.delete(getContainerKey(container));
    this.sorted.delete(container);
    this.#footprints.add(container.tenantId, -measureContainer(container));
    this.#updateQueue(container, -1);
  }

  #updateQueue(container: Container, countChange: 1 | -1): void {
    const poolKey = container.poolKey ?? NO_POOL_KEY;
    const queue = this.#queues.getOrInsertComputed(poolKey, () => new ContainerQueue());
    queue.update(container, countChange);
    if (queue.size > 0) this.#unassigned.set(poolKey, queue);
    else this.#unassigned.delete(poolKey);
    if (!queue.hasContainers) this.#queues.delete(poolKey);
  }
}
