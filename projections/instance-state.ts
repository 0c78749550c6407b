import type { EventData } from "../src/events/catalog.ts";
import type { Payloads } from "./payloads.ts";
import { ColdTable, joinKey } from "./tables.ts";
import type { Checkpoint } from "./tables.ts";

type StateRef = Pick<EventData<"StateWritten">, "tenantId" | "instance" | "name">;

export interface StateRow {
  readonly name: string;
  /** Of the payload that has the value. */
  readonly position: number;
}

/** Tenants' state: a string per (tenant, instance, name). It is read from the checkpoint, so it uses no heap. */
export class InstanceStateTable {
  readonly table: ColdTable<StateRow>;
  readonly #payloads: Payloads;

  constructor(checkpoint: Checkpoint, payloads: Payloads) {
    this.table = new ColdTable("state", checkpoint);
    this.#payloads = payloads;
  }

  /** The common key prefix of one instance's rows. */
  static getKeyPrefix(tenantId: string, instance: string): string {
    return joinKey(joinKey(tenantId, instance), "");
  }

  get(tenantId: string, instance: string, name: string): string | null {
    return this.getValue(this.table.get(InstanceStateTable.getKeyPrefix(tenantId, instance) + name));
  }

  /** Null if there is no row, or its value was erased. */
  getValue(row: StateRow | undefined): string | null {
    const payload = this.#payloads.getContent(row?.position);
    return payload === undefined ? null : (JSON.parse(payload) as { value: string }).value;
  }

  applyWrite({ tenantId, instance, name }: StateRef, payload: string | undefined, position: number): void {
    const key = InstanceStateTable.getKeyPrefix(tenantId, instance) + name;
    this.#payloads.release(this.table.get(key)?.position);
    if (this.#payloads.add(position, tenantId, payload) === undefined) this.table.delete(key);
    else this.table.put(key, { name, position });
  }
}
