// Removes the records of removed data from the server's write-ahead log, where the role's privileges allow that.
//
// A checkpoint deletes old log files, or renames them for reuse with their bytes intact. So the log is advanced to a new
// file, checkpointed, and then advanced through every file that exists.
import { sleep } from "../../../platform/clock.ts";
import type { Procedure, ProcedureCaller, Routine } from "./postgres-routines.ts";

const PADDING_BYTES = 1024 * 1024;

/** The number of a log file: its name without the timeline, which sorts as a string. */
type FileNumber = string;

const INSPECT_WAL: Procedure<null, { hasCopies: boolean; isPermitted: boolean; currentFile: FileNumber }> = {
  name: "inspect_wal",
  kind: "maintenance",
  body: `
    result := json_build_object(
      'hasCopies', current_setting('archive_mode') <> 'off'
        OR EXISTS (SELECT FROM pg_stat_replication) OR EXISTS (SELECT FROM pg_replication_slots),
      'isPermitted', pg_has_role('pg_checkpoint', 'USAGE') AND has_function_privilege('pg_ls_waldir()', 'EXECUTE'),
      'currentFile', right(pg_walfile_name(pg_current_wal_insert_lsn()), 16)
    );`,
};

/** Appends `bytes` of padding unless the log is flushed beyond `file`, and returns whether it is. */
const PAD_WAL: Procedure<{ file: FileNumber; bytes: number }, boolean> = {
  name: "pad_wal",
  kind: "maintenance",
  body: `
    result := to_json(right(pg_walfile_name(pg_current_wal_flush_lsn()), 16) COLLATE "C" > args->>'file');
    IF result = 'false' THEN
      PERFORM pg_logical_emit_message(true, 'leasehold', repeat(' ', (args->'bytes')::integer));
    END IF;`,
};

/** Returns the range of the log's files after a checkpoint. */
const CHECKPOINT_WAL: Procedure<null, { firstFile: FileNumber; lastFile: FileNumber }> = {
  name: "checkpoint_wal",
  kind: "maintenance",
  body: `
    CHECKPOINT;
    SELECT json_build_object('firstFile', min(number), 'lastFile', max(number)) INTO result
    FROM (SELECT substr(name, 9, 16) COLLATE "C" AS number FROM pg_ls_waldir() WHERE name ~ '^[0-9A-F]{24}(.partial)?$') files;`,
};

export const WAL_ROUTINES: readonly Routine[] = [INSPECT_WAL, PAD_WAL, CHECKPOINT_WAL];

/** It pauses for as long as each write takes, which leaves the disk to appends. */
async function advanceBeyond(caller: ProcedureCaller, file: FileNumber, signal?: AbortSignal): Promise<void> {
  const { clock } = caller.connection;
  for (;;) {
    const startedAt = clock.monotonicMs();
    if (await caller.call(PAD_WAL, { file, bytes: PADDING_BYTES }, { signal })) return;
    await sleep(clock, clock.monotonicMs() - startedAt, signal);
  }
}

/** Call it once no table has removed data. Resolves with a manual step unless the log has none either. */
export async function purgeWal(caller: ProcedureCaller, signal?: AbortSignal): Promise<string | undefined> {
  const { hasCopies, isPermitted, currentFile } = await caller.call(INSPECT_WAL, null, { signal });
  const problem = `PostgreSQL's tables no longer have it, but its write-ahead log does, up to file *${currentFile}`;
  if (hasCopies)
    return `${problem}; wait until the primary and each replica have overwritten those files, and delete archived ones`;
  if (!isPermitted) {
    return (
      `${problem}; wait until the server has overwritten those files, or grant pg_checkpoint and pg_monitor to the ` +
      "ledger's role and run `leasehold ledger compact`"
    );
  }
  await advanceBeyond(caller, currentFile, signal);
  const { firstFile, lastFile } = await caller.call(CHECKPOINT_WAL, null, { signal });
  if (firstFile <= currentFile)
    return `${problem}, which a checkpoint has kept; set wal_keep_size to 0 and run \`leasehold ledger compact\``;
  await advanceBeyond(caller, lastFile, signal);
  return undefined;
}
