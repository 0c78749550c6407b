// Converts between KurrentDB's gRPC messages and plain values.
import { convertToCommandError, StreamDeletedError } from "@kurrent/kurrentdb-client";
import { shared, streams } from "./kurrentdb-grpc.ts";
import type { BatchAppendReq, BatchAppendResp, ReadReq, ReadResp, StreamIdentifier } from "./kurrentdb-grpc.ts";
import { LedgerError } from "../ledger.ts";

/** A KurrentDB event. It is called a record here, to distinguish it from a Leasehold event. */
export interface NewRecord {
  readonly id: string;
  readonly type: string;
  readonly data: Buffer;
  readonly metadata: Buffer;
}

export interface StreamRecord extends NewRecord {
  /** The record's index in its stream, from 0. */
  readonly revision: number;
}

/** The last revision of a stream that has no record. */
export const NO_REVISION = -1;

/** The last record, a page, or a subscription. `from` and `after` are revisions. */
export type ReadRange = { last: true } | { from: number; count: number } | { after: number };

const { Options } = streams.ReadReq;

function createStreamIdentifier(stream: string): StreamIdentifier {
  return new shared.StreamIdentifier().setStreamName(Buffer.from(stream));
}

export function createReadRequest(stream: string, range: ReadRange): ReadReq {
  const empty = new shared.Empty();
  const start = new Options.StreamOptions().setStreamIdentifier(createStreamIdentifier(stream));
  const options = new Options()
    .setStream(start)
    .setNoFilter(empty)
    .setUuidOption(new Options.UUIDOption().setString(empty));
  if ("last" in range) {
    start.setEnd(empty);
    options.setReadDirection(Options.ReadDirection.BACKWARDS).setCount("1");
  } else if ("count" in range) {
    start.setRevision(String(range.from));
    options.setCount(String(range.count));
  } else {
    if (range.after === NO_REVISION) start.setStart(empty);
    else start.setRevision(String(range.after));
    options.setSubscription(new Options.SubscriptionOptions());
  }
  return new streams.ReadReq().setOptions(options);
}

export function decodeRecord(response: ReadResp): StreamRecord {
  const record = response.getEvent()!.getEvent()!;
  const view = (bytes: Uint8Array): Buffer => Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);
  return {
    revision: Number(record.getStreamRevision()),
    id: record.getId()!.getString(),
    type: record.getMetadataMap().get("type")!,
    data: view(record.getData_asU8()),
    metadata: view(record.getCustomMetadata_asU8()),
  };
}

export function createAppendRequest(
  stream: string,
  lastRevision: number | "any",
  records: readonly NewRecord[],
): BatchAppendReq {
  const options = new streams.BatchAppendReq.Options().setStreamIdentifier(createStreamIdentifier(stream));
  if (lastRevision === "any") options.setAny(new shared.Empty());
  else if (lastRevision === NO_REVISION) options.setNoStream(new shared.Empty());
  else options.setStreamPosition(String(lastRevision));
  const messages = records.map(({ id, type, data, metadata }) => {
    const message = new streams.BatchAppendReq.ProposedMessage().setId(new shared.UUID().setString(id));
    message.getMetadataMap().set("type", type).set("content-type", "application/json");
    return message.setData(data).setCustomMetadata(metadata);
  });
  return new streams.BatchAppendReq().setOptions(options).setProposedMessagesList(messages).setIsFinal(true);
}

export class WriteDeniedError extends LedgerError {
  constructor(stream: string) {
    super("ledger_unavailable", `the user in the ledger's URL may not write the stream ${stream}`);
  }
}

/**
 * Returns whether the append was written. Throws a `LedgerError` if a retry cannot succeed, and a plain `Error` if the
 * outcome is unknown.
 */
export function checkAppendReply(stream: string, reply: BatchAppendResp): boolean {
  if (reply.hasSuccess()) return true;
  const error = reply.getError();
  switch (error?.getDetails()?.getTypeName()) {
    case "event_store.client.WrongExpectedVersion":
      return false;
    case "event_store.client.StreamDeleted":
      throw createLostHistoryError(stream, "was deleted");
    case "event_store.client.AccessDenied":
      throw new WriteDeniedError(stream);
    case "event_store.client.MaximumAppendSizeExceeded":
      throw new LedgerError(
        "ledger_unsupported",
        `the server rejected a commit to ${stream} as too large; its MaxAppendSize must be at least 1 MiB`,
      );
    case "event_store.client.MaximumAppendEventSizeExceeded":
      throw new LedgerError(
        "ledger_unsupported",
        `the server rejected an event of ${stream} as too large; its MaxAppendEventSize must be at least 1 MiB`,
      );
    default:
      throw new Error(error?.getMessage());
  }
}

export function toStreamError(stream: string, error: Error): Error {
  return convertToCommandError(error) instanceof StreamDeletedError
    ? createLostHistoryError(stream, "was deleted")
    : error;
}

export function createLostHistoryError(stream: string, problem: string): LedgerError {
  return new LedgerError(
    "ledger_damaged",
    `the stream ${stream} ${problem}, and a ledger needs all of its retained history; undo that or restore it from a backup`,
  );
}
