// The payloads that live state refers to, by the ledger position of their event.
import type { DatabaseSync } from "node:sqlite";
import { CorruptRowError } from "../../../projections/invariant.ts";
import { RETAINED_FOR_RETRY } from "../../../projections/payloads.ts";
import type { LivePayload, PayloadChanges } from "../../../projections/payloads.ts";
import { prepareSelect } from "../../platform/sqlite.ts";
import type { Select } from "../../platform/sqlite.ts";
import { prepareBulkStatement } from "./bulk-statement.ts";
import { prepareRowSelect, scanRows, STORED_ROW, verifyRowChecksum, withCrc } from "./rows.ts";
import type { StoredRow } from "./rows.ts";

export const PAYLOADS_SCHEMA =
  "CREATE TABLE payloads (position INTEGER PRIMARY KEY, tenant TEXT, row TEXT, crc INTEGER) STRICT;";

const IS_LIVE = `tenant != '${RETAINED_FOR_RETRY}'`;

export interface SerializedPayloadChanges extends Omit<PayloadChanges, "added"> {
  /** The position, tenant and text of each payload in turn, because objects are slow to clone. */
  readonly values: readonly (number | string)[];
}

export function serializePayloadChanges({ added, ...deletions }: PayloadChanges): SerializedPayloadChanges {
  const values: (number | string)[] = [];
  for (const { position, tenantId, text } of added) values.push(position, tenantId, text);
  return { ...deletions, values };
}

export function preparePayloadWrite(database: DatabaseSync): (changes: SerializedPayloadChanges) => void {
  const remove = database.prepare("DELETE FROM payloads WHERE position IN (SELECT value FROM json_each(?))");
  const put = prepareBulkStatement(database, 4, (rows) => `REPLACE INTO payloads VALUES ${rows}`);
  return ({ deletedPositions, values, deletesRetained }) => {
    if (deletedPositions.length > 0) remove.run(JSON.stringify(deletedPositions));
    const columns: (number | string)[] = [];
    for (let index = 0; index < values.length; index += 3) {
      const position = values[index]!;
      columns.push(position, values[index + 1]!, ...withCrc(values[index + 2] as string, position));
    }
    put(columns);
    if (deletesRetained) database.exec(`DELETE FROM payloads WHERE NOT ${IS_LIVE}`);
  };
}

export class StoredPayloads {
  readonly #database: DatabaseSync;
  readonly #select: Select<[StoredRow]>;

  constructor(database: DatabaseSync) {
    this.#database = database;
    this.#select = prepareRowSelect(database, "payloads WHERE position = ?");
  }

  get(position: number): string {
    const stored = this.#select.get(position)?.[0];
    if (stored === undefined) throw new CorruptRowError(`the store lacks the payload at position ${position}`);
    return verifyRowChecksum(stored, position);
  }

  listErased(): Omit<LivePayload, "text">[] {
    const sql = `SELECT position, tenant FROM payloads WHERE octet_length(row) = 0 AND ${IS_LIVE}`;
    return prepareSelect<[number, string]>(this.#database, sql)
      .all()
      .map(([position, tenantId]) => ({ position, tenantId }));
  }

  /** By position. No query stays open between two items. */
  *list(): Generator<LivePayload> {
    const select = prepareSelect<[number, StoredRow, string]>(
      this.#database,
      `SELECT position, ${STORED_ROW}, tenant FROM payloads WHERE position >= ? AND ${IS_LIVE}`,
    );
    for (const batch of scanRows(select, 0)) {
      for (const [position, stored, tenantId] of batch)
        yield { position, tenantId, text: verifyRowChecksum(stored, position) };
    }
  }
}
