// Each tenant's memory use in a controller. The sizes are upper bounds derived from the state, so a state that is
// loaded from a checkpoint has the same footprints as the one that was saved.
import { reallocateCollection } from "../src/platform/collections/reallocate.ts";

export interface Footprint {
  /** The heap size of its waiting executions, queues, schedules, containers and instance pauses. */
  heapBytes: number;
  /** The part of `heapBytes` for executions that wait for a further attempt. */
  requeuedBytes: number;
  /** The input size of its waiting executions and its schedules, in the heap or on disk. */
  contentBytes: number;
}

const EMPTY_FOOTPRINT: Readonly<Footprint> = { heapBytes: 0, requeuedBytes: 0, contentBytes: 0 };

/** V8 stores a string in two bytes per character unless all of them are Latin-1. */
export function measureString(text: string | undefined): number {
  if (text === undefined) return 0;
  return Buffer.byteLength(text) === text.length ? text.length : 2 * text.length;
}

/** The size of the input's JSON, without the enclosing `{"input":}`. An erased one has none. */
export function measureInput(payload: string | undefined): number {
  return payload ? Buffer.byteLength(payload) - '{"input":}'.length : 0;
}

export class Footprints {
  /** The totals for all tenants. */
  heapBytes = 0;
  requeuedBytes = 0;
  contentBytes = 0;
  /** Receives each change of `heapBytes`. */
  onChange: ((tenantId: string, heapBytes: number) => void) | undefined;
  #byTenant = new Map<string, Footprint>();

  get(tenantId: string): Readonly<Footprint> {
    return this.#byTenant.get(tenantId) ?? EMPTY_FOOTPRINT;
  }

  /** The tenants that have waiting executions, schedules, containers or instance pauses. */
  listTenantIds(): Iterable<string> {
    return this.#byTenant.keys();
  }

  /** Negative amounts subtract. A tenant with `contentBytes` always has `heapBytes`. */
  add(tenantId: string, heapBytes: number, contentBytes = 0, requeuedBytes = 0): void {
    let footprint = this.#byTenant.get(tenantId);
    if (footprint === undefined) this.#byTenant.set(tenantId, (footprint = { ...EMPTY_FOOTPRINT }));
    footprint.heapBytes += heapBytes;
    footprint.contentBytes += contentBytes;
    footprint.requeuedBytes += requeuedBytes;
    if (footprint.heapBytes === 0) this.#byTenant.delete(tenantId);
    this.heapBytes += heapBytes;
    this.requeuedBytes += requeuedBytes;
    this.contentBytes += contentBytes;
    this.onChange?.(tenantId, heapBytes);
  }

  reallocate(): void {
    this.#byTenant = reallocateCollection(this.#byTenant);
  }
}
