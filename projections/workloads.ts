// Each tenant's recent lease durations and arrivals under each pool key. Only start estimates read them, and no decision
// does. All values are sums of integers, so a row depends only on the events.
import type { LeaseEndData } from "../src/events/catalog.ts";
import { isRuleActive } from "../src/events/rules-version.ts";
import { createArrivals, recordArrival } from "./arrivals.ts";
import type { Arrivals } from "./arrivals.ts";
import type { Execution } from "./executions.ts";
import { NO_POOL_KEY } from "./queue.ts";
import type { Settings } from "./settings.ts";
import { joinKey, Table } from "./tables.ts";
import type { Checkpoint } from "./tables.ts";

/** A window has the current block of samples and the previous one. */
const SAMPLES_PER_BLOCK = 32;
export const MAX_PIPELINES_PER_WORKLOAD = 16;
/** Of the workloads and their pipelines together. It bounds a pool's heap for them, as its tenants cannot free any. */
export const MAX_DURATION_WINDOWS = 32_768;
/** So that a pool's heap does not grow with the number of tenants that submit once. */
export const MAX_TRANSIENT_WORKLOADS = 1_024;

/**
 * If thousands of tenants take turns with short work, nearly every event would add a row to the next checkpoint. So in a
 * table above `SAMPLED_TABLE_SIZE`, only one event in `SAMPLING_PERIOD` updates a workload of short work, unless that
 * was updated in the last `RECENT_EVENT_COUNT` events.
 */
const SAMPLED_TABLE_SIZE = 1_024;
const SAMPLING_PERIOD = 16;
const SHORT_WORK_MS = 100;
const RECENT_EVENT_COUNT = 2_048;

export interface DurationWindow {
  /** Of the last lease end. */
  position: number;
  sampleCount: number;
  sumMs: number;
  squareSum: number;
  /** The part of the sums that is from the previous block. */
  previousSumMs: number;
  previousSquareSum: number;
}

export interface Workload {
  readonly tenantId: string;
  readonly poolKey: string;
  /** Of all its pipelines. */
  readonly durations: DurationWindow;
  pipelines: { readonly pipeline: string; readonly durations: DurationWindow }[];
  readonly arrivals: Arrivals;
  /** It has one sample, and nothing indicated then that its tenant would have another lease. */
  isTransient?: true | undefined;
}

type WorkloadRef = { readonly tenantId: string; readonly poolKey?: string | undefined };

function getKey({ tenantId, poolKey }: WorkloadRef): string {
  return poolKey ? joinKey(tenantId, poolKey) : tenantId;
}

function createWindow(): DurationWindow {
  return { position: 0, sampleCount: 0, sumMs: 0, squareSum: 0, previousSumMs: 0, previousSquareSum: 0 };
}

function addSample(window: DurationWindow, durationMs: number, position: number): void {
  if (window.sampleCount % SAMPLES_PER_BLOCK === 0) {
    window.previousSumMs = window.sumMs -= window.previousSumMs;
    window.previousSquareSum = window.squareSum -= window.previousSquareSum;
    window.sampleCount = Math.min(window.sampleCount, SAMPLES_PER_BLOCK);
  }
  window.position = position;
  window.sampleCount += 1;
  window.sumMs += durationMs;
  window.squareSum += durationMs * durationMs;
}

export function findPipelineWindow({ pipelines }: Workload, pipeline: string): DurationWindow | undefined {
  for (const each of pipelines) if (each.pipeline === pipeline) return each.durations;
  return undefined;
}

export class Workloads {
  readonly table = new Table<Workload>("workloads");
  readonly #settings: Settings;
  readonly #progress: { readonly position: number; readonly at: number };
  #windowCount = 0;
  #transientCount = 0;

  constructor(checkpoint: Checkpoint, settings: Settings, progress: { position: number; at: number }) {
    this.#settings = settings;
    this.#progress = progress;
    for (const row of checkpoint.listRows(this.table.name)) this.#add(row as Workload);
  }

  get(ref: WorkloadRef): Workload | undefined {
    return this.table.get(getKey(ref));
  }

  /** Call when the status of `execution` has been set by an event. */
  applyStatus(execution: WorkloadRef & { readonly status: string; readonly isReturned?: true | undefined }): void {
    if (execution.status !== "queued" || execution.isReturned) return;
    const key = getKey(execution);
    const workload = this.table.get(key);
    if (workload === undefined) return;
    const arrivalCount = this.#getEventWeight(workload.durations);
    if (arrivalCount === 0) return;
    recordArrival(workload.arrivals, this.#progress.at, arrivalCount);
    this.table.markDirty(key);
  }

  /** `isRecurring`: the tenant has had another lease in this hour or has waiting work, or a schedule submitted this. */
  applyLeaseEnd(execution: Execution, { heldMs, isWaived }: LeaseEndData, isRecurring: boolean): void {
    const rulesVersion = this.#settings.election?.rulesVersion;
    if (isWaived || !isRuleActive("workloads", rulesVersion)) return;
    const { tenantId, poolKey = NO_POOL_KEY, pipeline } = execution;
    const { position } = this.#progress;
    const key = getKey(execution);
    const existing = this.table.get(key);
    if (this.#getEventWeight(existing?.durations ?? { position: -Infinity, sampleCount: 1, sumMs: heldMs }) === 0)
      return;
    if (existing?.isTransient) [existing.isTransient, this.#transientCount] = [undefined, this.#transientCount - 1];
    const workload =
      existing ??
      this.#add({
        tenantId,
        poolKey,
        durations: createWindow(),
        pipelines: [],
        arrivals: createArrivals(),
        isTransient: (!isRecurring && isRuleActive("transientWorkloads", rulesVersion)) || undefined,
      });
    addSample(workload.durations, heldMs, position);
    addSample(findPipelineWindow(workload, pipeline) ?? this.#addPipeline(workload, pipeline), heldMs, position);
    workload.arrivals.isBurstOpen = false;
    this.table.markDirty(key);
    if (this.#transientCount > MAX_TRANSIENT_WORKLOADS) this.#evictOldestTransientHalf();
    if (this.#windowCount > MAX_DURATION_WINDOWS) this.#evictOldestQuarter();
  }

  deleteTenant(tenantId: string): void {
    for (const workload of this.table.values()) if (workload.tenantId === tenantId) this.#delete(workload);
  }

  /** Deletes the windows whose last lease ended at or before `position`. */
  deleteThrough(position: number): void {
    for (const workload of this.table.values()) {
      const retained = workload.pipelines.filter(({ durations }) => durations.position > position);
      if (retained.length === 0) this.#delete(workload);
      else if (retained.length < workload.pipelines.length) {
        this.#windowCount -= workload.pipelines.length - retained.length;
        workload.pipelines = retained;
        this.table.markDirty(getKey(workload));
      }
    }
  }

  /** How many events of a workload with these durations the current one represents. 0 if it is not sampled. */
  #getEventWeight(durations: Pick<DurationWindow, "position" | "sampleCount" | "sumMs">): number {
    const { position } = this.#progress;
    if (this.table.size <= SAMPLED_TABLE_SIZE || position - durations.position < RECENT_EVENT_COUNT) return 1;
    if (durations.sumMs >= SHORT_WORK_MS * durations.sampleCount) return 1;
    // Hashed, because the positions of one tenant's events are often periodic.
    return Math.imul(position, 0x9e3779b1) >>> 0 < 2 ** 32 / SAMPLING_PERIOD ? SAMPLING_PERIOD : 0;
  }

  /** In bulk, so that a lease end maintains no order. */
  #evictOldestQuarter(): void {
    const positions = [...this.table.values()].flatMap(({ pipelines }) => pipelines.map((p) => p.durations.position));
    this.deleteThrough(Float64Array.from(positions).sort()[positions.length >> 2]!);
  }

  #evictOldestTransientHalf(): void {
    const transient = [...this.table.values()].filter(({ isTransient }) => isTransient);
    transient.sort((a, b) => a.durations.position - b.durations.position);
    for (const workload of transient.slice(0, transient.length >> 1)) this.#delete(workload);
  }

  #addPipeline(workload: Workload, pipeline: string): DurationWindow {
    const added = { pipeline, durations: createWindow() };
    const { pipelines } = workload;
    if (pipelines.length < MAX_PIPELINES_PER_WORKLOAD) {
      // Unlike `push`, this allocates no spare capacity.
      workload.pipelines = pipelines.concat(added);
      this.#windowCount += 1;
    } else {
      const oldest = pipelines.reduce((a, b) => (b.durations.position < a.durations.position ? b : a));
      pipelines[pipelines.indexOf(oldest)] = added;
    }
    return added.durations;
  }

  #add(workload: Workload): Workload {
    this.table.put(getKey(workload), workload);
    this.#windowCount += 1 + workload.pipelines.length;
    if (workload.isTransient) this.#transientCount += 1;
    return workload;
  }

  #delete(workload: Workload): void {
    this.table.delete(getKey(workload));
    this.#windowCount -= 1 + workload.pipelines.length;
    if (workload.isTransient) this.#transientCount -= 1;
  }
}
