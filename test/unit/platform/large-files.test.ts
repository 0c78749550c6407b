import { existsSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { systemClock } from "../../../src/platform/clock.ts";
import { deleteFile, replaceFile } from "../../../src/platform/files.ts";
import { openDatabase, selectValue, truncateWal } from "../../../src/platform/sqlite.ts";
import { createTempDir } from "../../support/temp-dir.ts";

const MIB = 1024 * 1024;

test("a file is replaced or deleted on return, whether or not it existed", () => {
  const directory = createTempDir();
  const [sourcePath, targetPath] = [join(directory, "source"), join(directory, "target")];
  for (const content of ["first", "second"]) {
    writeFileSync(sourcePath, content);
    replaceFile(sourcePath, targetPath);
    expect([existsSync(sourcePath), readFileSync(targetPath, "utf8")]).toEqual([false, content]);
  }
  for (const path of [sourcePath, targetPath]) deleteFile(path);
  expect(existsSync(targetPath)).toBe(false);
});

test("a large write-ahead log is truncated in steps of at most 16 MiB, and no data changes", async () => {
  const path = join(createTempDir(), "large.db");
  using database = openDatabase(path);
  database.exec(`PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF; PRAGMA user_version = 7;
    CREATE TABLE blobs AS SELECT zeroblob(${40 * MIB}) AS content`);
  const walSizes: number[] = [];
  const recordWalSize = () => void walSizes.push(Math.floor(statSync(`${path}-wal`).size / MIB));
  await truncateWal(database, systemClock, undefined, recordWalSize);
  expect(walSizes).toEqual([40, 24, 8]);
  expect(statSync(`${path}-wal`).size).toBe(0);
  const queries = ["PRAGMA user_version", "PRAGMA journal_size_limit", "SELECT length(content) FROM blobs"];
  expect(queries.map((sql) => selectValue(database, sql))).toEqual([7, -1, 40 * MIB]);
});
