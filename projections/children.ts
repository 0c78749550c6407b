// The children of each unfinished run. Finished children are history rows, so a group has only their counts.
import type { ChildCounts } from "../src/events/catalog.ts";
import { RankedList } from "../src/platform/collections/ranked-list.ts";
import type { ResultOwner } from "./child-results.ts";
import { DueQueue } from "./due-queue.ts";
import type { Execution } from "./executions.ts";
import { measureString } from "./footprints.ts";
import type { Footprints } from "./footprints.ts";
import type { History, HistoryTable } from "./history.ts";
import { assertDefined } from "./invariant.ts";
import type { Lease } from "./leases.ts";
import { joinKey, Table } from "./tables.ts";
import type { Checkpoint } from "./tables.ts";

/** Heap sizes: a group with its row and its entries in the indexes, a link likewise, and one item of `cancellable`. */
const [GROUP_BYTES, LINK_BYTES, ITEM_BYTES] = [880, 560, 16];

interface ChildGroupRow extends ChildCounts, ResultOwner {
  /** The position of the event that created the group. No child that its run submitted is older. */
  readonly id: number;
  readonly tenantId: string;
  readonly createdAt: number;
  total: number;
  /** 0 once the parent has an outcome. The group then remains only so that a cancellation reaches its children. */
  parentPosition: number;
  /** Without a parent: the group of the nearest ancestor, whose cancellation extends to this one. */
  outerGroupId?: number | undefined;
  waitCount: number;
  /** `total` at the last wait. Each child with a lower index has an outcome when the parent resumes. */
  awaitedCount?: number;
  /** A limit kept the run from attaching some of the work that it submitted, so it cannot wait. */
  isIncomplete?: true;
  /** The part of `waitCount` since the last child was added. */
  repeatedWaitCount: number;
  /** The earliest outcome among the counted children. */
  firstOutcomePosition?: number;
  /** The parent has an outcome, and the group remains until its children have been cancelled. */
  isCancelling?: true;
}

/** Makes an unfinished execution a child of a run that did not create it, or that counted an earlier run of it. */
export interface ChildLink {
  readonly groupId: number;
  readonly position: number;
  readonly executionId: string;
  readonly childIndex: number;
  /** Its `parentExecutionId` is the group's parent, so it is cancelled with it. */
  readonly isOwn: boolean;
  instanceAncestorId: string | undefined;
}

/** A number is the position of a queued child that was evicted to the store. */
export type ChildItem = Pick<Execution, "position" | "executionId"> | number;

export interface ChildGroup {
  readonly row: ChildGroupRow;
  /** Undefined once the parent has an outcome. */
  parent: Execution | undefined;
  /** The unfinished children that a cancellation has yet to cancel or interrupt. */
  readonly cancellable: RankedList<ChildItem>;
  links: Set<ChildLink> | undefined;
  /** The groups whose `outerGroupId` is this one's. */
  innerGroups: Set<ChildGroup> | undefined;
}

const NO_LINKS: readonly ChildLink[] = [];

const getItemPosition = (item: ChildItem): number => (typeof item === "number" ? item : item.position);
const compareItems = (a: ChildItem, b: ChildItem): number => getItemPosition(a) - getItemPosition(b);
const compareGroups = (a: ChildGroup, b: ChildGroup): number => a.row.id - b.row.id;

export function getChildCounts({ row: { total, completed, failed, cancelled } }: ChildGroup): ChildCounts {
  return { total, completed, failed, cancelled };
}

export function countOutcomes({ row }: ChildGroup): number {
  return row.completed + row.failed + row.cancelled;
}

export function countUnfinishedChildren(group: ChildGroup): number {
  return group.row.total - countOutcomes(group);
}

/** The key of a row that belongs to one group. */
export function getChildKey(groupId: number, suffix: string | number): string {
  return joinKey(String(groupId), String(suffix));
}

export class Children {
  readonly groupTable = new Table<ChildGroupRow, number>("child-groups");
  readonly linkTable = new Table<ChildLink>("child-links");
  /** The id of each child that has had an outcome, by group and `childIndex`. */
  readonly finishedIds: HistoryTable<string>;
  /** The `childIndex` of each finished child that was attached, by group and id, so that none is counted twice. */
  readonly attachedIds: HistoryTable<number>;
  /** The groups of the waiting parents whose children all have an outcome. */
  readonly resumable = new RankedList(compareGroups);
  /** The groups of all waiting parents. */
  readonly waiting = new DueQueue<ChildGroup>(() => 0, compareGroups);
  /** The cancelling groups that have a cancellable child. */
  readonly cancelling = new DueQueue<ChildGroup>(() => 0, compareGroups);
  readonly #byId = new Map<number, ChildGroup>();
  /** By the position of the unfinished parent. */
  readonly #byParent = new Map<number, ChildGroup>();
  /** By the child's position, and then by group id. */
  readonly #links = new Map<number, Map<number, ChildLink>>();
  readonly #footprints: Footprints;
  readonly #findLease: (execution: Execution) => Lease | undefined;

  constructor(
    checkpoint: Checkpoint,
    history: History,
    footprints: Footprints,
    findLease: (execution: Execution) => Lease | undefined,
  ) {
    this.finishedIds = history.createTable("finished-children");
    this.attachedIds = history.createTable("attached-children");
    this.#footprints = footprints;
    this.#findLease = findLease;
    for (const row of checkpoint.listRows(this.groupTable.name)) this.#addGroup(row as ChildGroupRow);
    for (const group of this.#byId.values()) this.#setOuterGroup(group, this.#findOuterGroup(group));
    for (const row of checkpoint.listRows(this.linkTable.name)) this.#addLink(row as ChildLink);
  }

  /** The group of the current run of `parent`. Undefined until that run has a child or has waited. */
  findGroup(parent: Execution): ChildGroup | undefined {
    return this.#byParent.size === 0 ? undefined : this.#byParent.get(parent.position);
  }

  /** The groups of all unfinished parents. */
  listParentGroups(): Iterable<ChildGroup> {
    return this.#byParent.values();
  }

  getCounts(parent: Execution): ChildCounts | null {
    if (parent.finalChildCounts !== undefined) {
      const [total = 0, completed = 0, failed = 0, cancelled = 0] = parent.finalChildCounts.split(",").map(Number);
      return { total, completed, failed, cancelled };
    }
    const group = this.findGroup(parent);
    return group === undefined ? null : getChildCounts(group);
  }

  /** The group of the run that created `child`. That run may have ended. */
  findCreatorGroup({ parentGroupId }: Execution): ChildGroup | undefined {
    return parentGroupId === undefined ? undefined : this.#byId.get(parentGroupId);
  }

  getLinkGroup(link: ChildLink): ChildGroup {
    return assertDefined(this.#byId.get(link.groupId), "child group", link);
  }

  listLinks(child: Execution): Iterable<ChildLink> {
    return (this.#links.size === 0 ? undefined : this.#links.get(child.position)?.values()) ?? NO_LINKS;
  }

  countLinks(child: Execution): number {
    return this.#links.get(child.position)?.size ?? 0;
  }

  hasLink({ row }: ChildGroup, child: Execution): boolean {
    return this.#links.get(child.position)?.has(row.id) ?? false;
  }

  getOrCreateGroup(parent: Execution, { position, at }: { position: number; at: number }): ChildGroup {
    const existing = this.findGroup(parent);
    if (existing !== undefined) return existing;
    const group = this.#addGroup({
      id: position,
      tenantId: parent.tenantId,
      createdAt: at,
      parentPosition: parent.position,
      total: 0,
      completed: 0,
      failed: 0,
      cancelled: 0,
      waitCount: 0,
      repeatedWaitCount: 0,
    });
    group.parent = parent;
    return group;
  }

  /** Call after a change to `group.row`. */
  markChanged(group: ChildGroup): void {
    this.groupTable.markDirty(group.row.id);
    this.#updateResumable(group);
    this.#deleteIfUnused(group);
  }

  /**
   * Call at the parent's outcome. Without `outer`, no later cancellation can reach the group, so it must have no links.
   */
  detachGroup(group: ChildGroup, outer: ChildGroup | undefined): void {
    this.#clearParent(group);
    if (outer === undefined) {
      for (const inner of group.innerGroups ?? []) this.#setOuterGroup(inner, undefined);
      return this.#deleteGroup(group);
    }
    this.#setOuterGroup(group, outer);
    this.#deleteIfUnused(group);
  }

  /** Call at the parent's outcome, instead of `detachGroup`. It extends to the inner groups at any depth. */
  beginCancellation(root: ChildGroup): void {
    this.#clearParent(root);
    const groups = [root];
    for (const group of groups) {
      for (const inner of group.innerGroups ?? []) {
        this.#setOuterGroup(inner, undefined);
        groups.push(inner);
      }
      group.row.isCancelling = true;
      if (group.cancellable.size > 0) this.cancelling.add(group.row.tenantId, group);
      this.markChanged(group);
    }
  }

  /** `child` is in the index already. */
  attachChild(link: ChildLink, child: Execution): void {
    this.#addLink(link);
    if (link.isOwn && !this.#isInterrupted(child)) this.#addCancellable(this.getLinkGroup(link), link);
  }

  clearInstanceAncestor(link: ChildLink): void {
    link.instanceAncestorId = undefined;
    this.linkTable.markDirty(getChildKey(link.groupId, link.position));
  }

  deleteLink(link: ChildLink): void {
    const group = this.getLinkGroup(link);
    const links = assertDefined(this.#links.get(link.position), "child links", link);
    group.links?.delete(link);
    if (links.delete(link.groupId) && links.size === 0) this.#links.delete(link.position);
    this.linkTable.delete(getChildKey(link.groupId, link.position));
    this.#footprints.add(group.row.tenantId, -LINK_BYTES - measureString(link.executionId));
  }

  /** Indexes an unfinished execution, as a parent and as a child. */
  addToIndex(execution: Execution): void {
    if (this.#byId.size === 0) return;
    const group = this.findGroup(execution);
    if (group !== undefined) {
      group.parent = execution;
      if (execution.status === "waiting") this.waiting.add(execution.tenantId, group);
      this.#updateResumable(group);
    }
    if (this.#isInterrupted(execution)) return;
    const creator = this.findCreatorGroup(execution);
    if (creator !== undefined) this.#addCancellable(creator, execution);
    for (const link of this.listLinks(execution)) if (link.isOwn) this.#addCancellable(this.getLinkGroup(link), link);
  }

  /** Reverses `addToIndex`. Call it before the status changes, and when the execution is interrupted. */
  removeFromIndex(execution: Execution): void {
    if (this.#byId.size === 0) return;
    const group = execution.status === "waiting" ? this.findGroup(execution) : undefined;
    if (group !== undefined) {
      this.waiting.delete(execution.tenantId, group);
      this.resumable.delete(group);
    }
    const creator = this.findCreatorGroup(execution);
    if (creator !== undefined) this.#removeCancellable(creator, execution);
    for (const link of this.listLinks(execution))
      if (link.isOwn) this.#removeCancellable(this.getLinkGroup(link), link);
  }

  /** Drops the reference to a queued child whose current version is in the store. */
  evictExecution(child: Execution): void {
    this.findCreatorGroup(child)?.cancellable.replace(child, child.position);
  }

  #isInterrupted(execution: Execution): boolean {
    const lease = this.#findLease(execution);
    return lease !== undefined && lease.isStopping && !lease.isRequeuing;
  }

  #addGroup(row: ChildGroupRow): ChildGroup {
    const group = {
      row,
      parent: undefined,
      cancellable: new RankedList(compareItems),
      links: undefined,
      innerGroups: undefined,
    };
    this.#byId.set(row.id, group);
    if (row.parentPosition > 0) this.#byParent.set(row.parentPosition, group);
    this.groupTable.put(row.id, row);
    this.#footprints.add(row.tenantId, GROUP_BYTES);
    return group;
  }

  #clearParent(group: ChildGroup): void {
    this.#byParent.delete(group.row.parentPosition);
    group.row.parentPosition = 0;
    group.parent = undefined;
  }

  #findOuterGroup({ row: { outerGroupId } }: ChildGroup): ChildGroup | undefined {
    return outerGroupId === undefined ? undefined : this.#byId.get(outerGroupId);
  }

  #setOuterGroup(group: ChildGroup, outer: ChildGroup | undefined): void {
    this.#findOuterGroup(group)?.innerGroups?.delete(group);
    group.row.outerGroupId = outer?.row.id;
    if (outer !== undefined) (outer.innerGroups ??= new Set()).add(group);
    this.groupTable.markDirty(group.row.id);
  }

  /**
   * A group without a parent remains while it has an unfinished child, or connects several inner groups. Moving those to
   * the outer group would be quadratic in a deep chain.
   */
  #deleteIfUnused(group: ChildGroup): void {
    if (group.row.parentPosition > 0 || countUnfinishedChildren(group) > 0 || (group.innerGroups?.size ?? 0) > 1)
      return;
    const outer = this.#findOuterGroup(group);
    for (const inner of group.innerGroups ?? []) this.#setOuterGroup(inner, outer);
    outer?.innerGroups?.delete(group);
    this.#deleteGroup(group);
    if (outer !== undefined) this.#deleteIfUnused(outer);
  }

  /** The group must have no links. */
  #deleteGroup({ row, cancellable }: ChildGroup): void {
    this.#byId.delete(row.id);
    this.groupTable.delete(row.id);
    this.#footprints.add(row.tenantId, -GROUP_BYTES - ITEM_BYTES * cancellable.size);
  }

  #addLink(link: ChildLink): void {
    const group = this.getLinkGroup(link);
    (group.links ??= new Set()).add(link);
    this.#links.getOrInsertComputed(link.position, () => new Map()).set(link.groupId, link);
    this.linkTable.put(getChildKey(link.groupId, link.position), link);
    this.#footprints.add(group.row.tenantId, LINK_BYTES + measureString(link.executionId));
  }

  #updateResumable(group: ChildGroup): void {
    if (group.parent?.status !== "waiting") return;
    this.resumable.delete(group);
    if (countUnfinishedChildren(group) === 0) this.resumable.add(group);
  }

  #addCancellable(group: ChildGroup, item: ChildItem): void {
    const { row, cancellable } = group;
    cancellable.add(item);
    this.#footprints.add(row.tenantId, ITEM_BYTES);
    if (row.isCancelling && cancellable.size === 1) this.cancelling.add(row.tenantId, group);
  }

  #removeCancellable(group: ChildGroup, item: ChildItem): void {
    const { row, cancellable } = group;
    if (!cancellable.delete(item) && !cancellable.delete(getItemPosition(item))) return;
    this.#footprints.add(row.tenantId, -ITEM_BYTES);
    if (row.isCancelling && cancellable.size === 0) this.cancelling.delete(row.tenantId, group);
  }
}
