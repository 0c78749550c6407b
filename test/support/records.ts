// Histories as whole JSON events, the form in which tests inspect and alter them.
import { decodeCommit } from "../../src/storage/ledger/chain.ts";
import { CommitAssembler, toEventRecords } from "../../src/storage/ledger/event-records.ts";
import type { EventRecord } from "../../src/storage/ledger/event-records.ts";
import { EMPTY_HEAD } from "../../src/storage/ledger/ledger.ts";
import type { Ledger } from "../../src/storage/ledger/ledger.ts";

export const parseRecord = ({ body }: EventRecord) => JSON.parse(body);

/** Drops an incomplete last commit. */
export function assembleCommits(records: readonly EventRecord[], previous = EMPTY_HEAD) {
  const assembler = new CommitAssembler(previous);
  return records.flatMap((record) => assembler.add(record) ?? []);
}

/** Verifies the chain, and returns the arguments of a fold. */
export const decodeRecords = (records: readonly EventRecord[], previous = EMPTY_HEAD) =>
  assembleCommits(records, previous).flatMap((commit) => decodeCommit(commit));

export async function readRecords(ledger: Pick<Ledger, "read">, stream: string, after = 0) {
  const commits = await Array.fromAsync(ledger.read(stream, after));
  return commits.flatMap(toEventRecords).filter(({ position }) => position > after);
}
