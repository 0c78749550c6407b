// A JetStream stream as a log that accepts a message only at the sequence number that its writer expects.
import { DiscardPolicy, JetStreamApiCodes, JetStreamApiError, jetstreamManager, StorageType } from "@nats-io/jetstream";
import type { JetStreamManager, StreamInfo } from "@nats-io/jetstream";
import { headers, nanos, PermissionViolationError } from "@nats-io/transport-node";
import type { NatsConnection, PublishOptions } from "@nats-io/transport-node";
import { connectNats } from "./nats.ts";
import type { ConnectionOptions } from "./nats.ts";

const REQUEST_TIMEOUT_MS = 5_000;
/**
 * Short, because the broker keeps every id of this window in memory, and expected sequences already prevent duplicates.
 */
const DUPLICATE_WINDOW_MS = 1_000;

const WRONG_LAST_ID = 10070;
const STORAGE_EXCEEDED = 10047;
const NOT_ENABLED_FOR_ACCOUNT = 10039;

/** An upper bound on the headers of one message and the record that the file store puts around it. */
export const MESSAGE_OVERHEAD_BYTES = 320;

export interface StreamDefinition {
  readonly name: string;
  readonly subjects: string;
  readonly maxBytes: number;
  readonly contentType: string;
}

export interface StreamState {
  /** The sequence of the last appended message, which may have been removed since. */
  readonly lastSequence: number;
  readonly description: string;
  readonly firstSequence: number;
  readonly messageCount: number;
  /** Messages removed between the first and the last. */
  readonly deletedCount: number;
  readonly storedBytes: number;
  readonly consumerCount: number;
  /** `Infinity` where the stream has no such limit. */
  readonly maxBytes: number;
  readonly maxMessageCount: number;
}

export interface DurableConsumer {
  readonly name: string;
  /** It needs no message up to this sequence. */
  readonly acknowledgedSequence: number;
}

export interface LogMessage {
  readonly subject: string;
  readonly text: string;
  readonly sequence: number;
  readonly id: string;
  /** The broker rejects this message unless `previousId` is the stream's last message. */
  readonly previousId: string | undefined;
}

function hasApiCode(error: unknown, ...codes: number[]): boolean {
  return error instanceof JetStreamApiError && codes.includes(error.code);
}

/** Whether an append failed because the stream's last message is not the expected one. */
export function isSequenceConflict(error: unknown): boolean {
  return hasApiCode(error, WRONG_LAST_ID, JetStreamApiCodes.StreamWrongLastSequence);
}

export class JetStreamDisabledError extends Error {
  override readonly name = "JetStreamDisabledError";
}

/** Whether the broker does not let this user make a request. */
export function isPermissionError(error: unknown): boolean {
  return error instanceof Error && (error instanceof PermissionViolationError || isPermissionError(error.cause));
}

function toStreamState({ state, config }: StreamInfo): StreamState {
  return {
    lastSequence: state.last_seq,
    description: config.description ?? "",
    firstSequence: state.first_seq,
    messageCount: state.messages,
    deletedCount: state.num_deleted ?? 0,
    storedBytes: state.bytes,
    consumerCount: state.consumer_count,
    maxBytes: config.max_bytes > 0 ? config.max_bytes : Infinity,
    maxMessageCount: config.max_msgs > 0 ? config.max_msgs : Infinity,
  };
}

export class StreamLog {
  readonly #connection: NatsConnection;
  readonly #manager: JetStreamManager;
  readonly #definition: StreamDefinition;

  constructor(connection: NatsConnection, manager: JetStreamManager, definition: StreamDefinition) {
    this.#connection = connection;
    this.#manager = manager;
    this.#definition = definition;
  }

  /** Undefined while the connection is being established. */
  get maxPayloadBytes(): number | undefined {
    return this.#connection.info?.max_payload;
  }

  /** Undefined where there is no such stream. */
  async getState(): Promise<StreamState | undefined> {
    try {
      return toStreamState(await this.#manager.streams.info(this.#definition.name));
    } catch (error) {
      if (hasApiCode(error, JetStreamApiCodes.StreamNotFound)) return undefined;
      const isDisabled = (error as Error).name === "JetStreamNotEnabled" || hasApiCode(error, NOT_ENABLED_FOR_ACCOUNT);
      if (!isDisabled) throw error;
      throw new JetStreamDisabledError("the broker has no JetStream; start nats-server with --jetstream", {
        cause: error,
      });
    }
  }

  async create(): Promise<StreamState> {
    const { name, subjects, maxBytes } = this.#definition;
    const limits = { max_bytes: maxBytes, discard: DiscardPolicy.Old, duplicate_window: nanos(DUPLICATE_WINDOW_MS) };
    try {
      return toStreamState(
        await this.#manager.streams.add({ name, subjects: [subjects], storage: StorageType.File, ...limits }),
      );
    } catch (cause) {
      if (!hasApiCode(cause, STORAGE_EXCEEDED)) throw cause;
      const fix = "raise max_file_store, or create the stream with a lower max_bytes";
      throw new Error(`JetStream has no space to reserve ${maxBytes} bytes for stream ${name}; ${fix}`, { cause });
    }
  }

  /** One that has nothing to receive or to acknowledge is at `lastSequence`. */
  async listDurableConsumers(lastSequence: number): Promise<DurableConsumer[]> {
    const consumers = await Array.fromAsync(this.#manager.consumers.list(this.#definition.name));
    return consumers
      .filter((info) => info.config.durable_name !== undefined)
      .map(({ name, num_pending, num_ack_pending, ack_floor, delivered }) => ({
        name,
        acknowledgedSequence:
          num_ack_pending > 0 ? ack_floor.stream_seq : num_pending > 0 ? delivered.stream_seq : lastSequence,
      }));
  }

  /** Removes the messages up to `lastSequence`. Without it, removes all of them, and every block file. */
  async purge(lastSequence?: number): Promise<void> {
    const { name } = this.#definition;
    await this.#manager.streams.purge(name, lastSequence === undefined ? undefined : { seq: lastSequence + 1 });
  }

  /** Also deletes its consumers. */
  async delete(): Promise<void> {
    await this.#manager.streams.delete(this.#definition.name);
  }

  async setDescription(description: string): Promise<void> {
    await this.#manager.streams.update(this.#definition.name, { description });
  }

  /** Undefined if the message has been removed. */
  async readMessage(sequence: number): Promise<string | undefined> {
    return (await this.#manager.streams.getMessage(this.#definition.name, { seq: sequence }))?.string();
  }

  /** Pipelines all messages. Each requires its predecessor, so the acknowledgement of the last one covers them all. */
  async append(messages: readonly LogMessage[]): Promise<void> {
    const last = messages.at(-1)!;
    for (const message of messages.slice(0, -1)) {
      this.#connection.publish(message.subject, Buffer.from(message.text), this.#createPublishOptions(message));
    }
    await this.#manager.jetstream().publish(last.subject, Buffer.from(last.text), this.#createPublishOptions(last));
  }

  #createPublishOptions({ sequence, id, previousId }: LogMessage): Pick<PublishOptions, "headers"> {
    const fields = headers();
    fields.append("Content-Type", this.#definition.contentType);
    fields.append("Nats-Msg-Id", id);
    fields.append("Nats-Expected-Last-Sequence", String(sequence - 1));
    if (previousId !== undefined) fields.append("Nats-Expected-Last-Msg-Id", previousId);
    return { headers: fields };
  }
}

export interface JetStreamConnection extends AsyncDisposable {
  openStream(definition: StreamDefinition): StreamLog;
}

/** Uses a separate connection, so that relayed events do not delay replies. */
export async function connectJetStream(options: ConnectionOptions): Promise<JetStreamConnection> {
  const connection = await connectNats(options);
  const manager = await jetstreamManager(connection, { checkAPI: false, timeout: REQUEST_TIMEOUT_MS });
  return {
    openStream: (definition) => new StreamLog(connection, manager, definition),
    [Symbol.asyncDispose]: () => connection.close(),
  };
}
