import { DatabaseSync } from "node:sqlite";

export function executeSql(path: string, sql: string) {
  using database = new DatabaseSync(path, { timeout: 5_000 });
  database.exec(sql);
}
