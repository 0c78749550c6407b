import type { StatementSync } from "node:sqlite";
import { closeDatabase, openDatabase, prepareSelect } from "../platform/sqlite.ts";
import type { Select } from "../platform/sqlite.ts";

/**
 * A map for data that grows with the history. It is a temporary SQLite database: a bounded cache in front of an unnamed
 * file, which is deleted however the process exits.
 */
export class TemporaryMap<Key extends string | number, Value> implements Disposable {
  readonly #database = openDatabase("", { defensive: false });
  readonly #get: Select<[string]>;
  readonly #set: StatementSync;
  /**
   * A key above this is absent, which needs no query. Mostly increasing keys are also appended at the end of the index.
   */
  #greatest: Key | undefined;

  constructor() {
    this.#database.exec("PRAGMA journal_mode = OFF; CREATE TABLE map (key PRIMARY KEY, value TEXT NOT NULL); BEGIN");
    this.#get = prepareSelect(this.#database, "SELECT value FROM map WHERE key = ?");
    this.#set = this.#database.prepare("INSERT OR REPLACE INTO map VALUES (?, ?)");
  }

  get(key: Key): Value | undefined {
    if (this.#greatest === undefined || key > this.#greatest) return undefined;
    const text = this.#get.get(key)?.[0];
    return text === undefined ? undefined : (JSON.parse(text) as Value);
  }

  set(key: Key, value: Value): void {
    if (this.#greatest === undefined || key > this.#greatest) this.#greatest = key;
    this.#set.run(key, JSON.stringify(value));
  }

  [Symbol.dispose](): void {
    closeDatabase(this.#database);
  }
}
