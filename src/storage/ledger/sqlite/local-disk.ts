// SQLite's write-ahead log needs shared memory and reliable locks. A network file system gives neither across hosts,
// so two controllers could both append at one head.
import { existsSync, statfsSync } from "node:fs";
import { dirname, resolve } from "node:path";
import { LedgerError } from "../ledger.ts";

/** By the `f_type` of Linux's statfs(2). */
const NETWORK_FILE_SYSTEMS = new Map([
  [0x6969, "NFS"],
  [0x517b, "SMB"],
  [0xfe534d42, "SMB"],
  [0xff534d42, "CIFS"],
  [0x00c36400, "CephFS"],
  [0x5346414f, "AFS"],
  [0x6b414653, "AFS"],
  [0x73757245, "Coda"],
  [0x0bd00bd0, "Lustre"],
  [0x47504653, "GPFS"],
  [0x7461636f, "OCFS2"],
  [0x01161970, "GFS2"],
]);

/** `path` need not exist yet. */
export function checkLocalDisk(path: string): void {
  let existingPath = resolve(path);
  while (!existsSync(existingPath) && existingPath !== dirname(existingPath)) existingPath = dirname(existingPath);
  const fileSystem = NETWORK_FILE_SYSTEMS.get(statfsSync(existingPath).type >>> 0);
  if (fileSystem === undefined) return;
  throw new LedgerError(
    "ledger_unsupported",
    `${path} is on a network file system (${fileSystem}), where SQLite can lose or corrupt commits; ` +
      "put the ledger on a local disk, or use a postgres:// or kurrentdb:// ledger",
  );
}
