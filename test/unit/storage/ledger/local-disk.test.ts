import fs, { existsSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { backUpLedger } from "../../../../src/audit/backup.ts";
import { withLedger } from "../../../../src/audit/source.ts";
import { openLedger } from "../../../../src/storage/open-ledger.ts";
import { createLedgerFile, createSmallPool } from "../../../support/audit-fixtures.ts";
import { stubBuiltin } from "../../../support/builtins.ts";
import { createTempDir } from "../../../support/temp-dir.ts";

test.each([
  ["NFS", 0x6969],
  ["CIFS", 0xff534d42],
])("a ledger on %s is rejected before it is created, and a backup may be kept there", async (name, type) => {
  const [source, directory] = [await createLedgerFile(createSmallPool().history), createTempDir()];
  // Mounting a network file system needs privileges, so only its type is simulated.
  stubBuiltin(fs, "statfsSync", { type });
  await expect(openLedger(join(directory, "data", "ledger.db"))).rejects.toMatchObject({
    code: "ledger_unsupported",
    message: expect.stringContaining(`network file system (${name})`),
  });
  expect(existsSync(join(directory, "data"))).toBe(false);

  const file = join(directory, "backup.db");
  await withLedger({ data: "", ledger: source }, (ledger) => backUpLedger(ledger, file));
  expect(await withLedger({ data: "", ledger: file }, (ledger) => ledger.listPools())).toEqual(["etl"]);
});
