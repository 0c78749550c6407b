// The facts of a format 2 commit: one flat JSON array. Each event is its shape, its time relative to the previous event,
// its correlation id, its actor, its request digest or null, and the values of its data. A shape or an actor is written
// out at its first use in the commit, and is an index afterwards. `docs/reference/ledger.md` specifies the exact bytes.
import type { Actor } from "../../events/envelope.ts";
import { memoizeLast } from "../../platform/memoize-last.ts";
import type { UntypedEvent, UntypedLedgerEvent } from "./chain.ts";
import { EventShape } from "./event-shape.ts";
import type { Commit } from "./ledger.ts";
import { getPayloadJson } from "./payloads.ts";

/** The number of values that precede an event's data. */
const ENVELOPE_LENGTH = 5;
/** The typical length of an event's shape and actor. */
export const SHARED_CHARS_PER_EVENT = 160;

/** Memoized because consecutive events often share their actor. */
const serializeActor = memoizeLast<Actor, string>(JSON.stringify);

/** An upper bound on the UTF-8 length. For a short string, the worst case is cheaper than an exact count. */
export function estimateMaxBytes(text: string): number {
  return text.length < 512 ? 3 * text.length : Buffer.byteLength(text);
}

/** The approximate size of the commit's facts as whole events, which predicts their time and memory when decoded. */
export function measureFacts({ format, facts, payloads }: Commit, measureText = (text: string) => text.length): number {
  return measureText(facts) + (format === 1 ? 0 : payloads.length * SHARED_CHARS_PER_EVENT);
}

/** `measureFacts`, plus the payloads. */
export function measureCommit(commit: Commit, measureText = (text: string) => text.length): number {
  return commit.payloads.reduce((sum, payload) => sum + measureText(payload), measureFacts(commit, measureText));
}

/** Returns `value` at the first use of `key`, and its index afterwards. */
function intern<Value>(indexes: Map<string, number>, key: string, value: Value): Value | number {
  const nextIndex = indexes.size;
  const index = indexes.getOrInsert(key, nextIndex);
  return index === nextIndex ? value : index;
}

export class FactsEncoder {
  readonly #entries: string[] = [];
  readonly #shapeIndexes = new Map<string, number>();
  readonly #actorIndexes = new Map<string, number>();
  #previousAt = 0;

  /** Returns an upper bound on the UTF-8 length of the event's facts, including its shape and its actor. */
  add({ type, data }: UntypedEvent, at: number, correlationId: string, actor: Actor, requestDigest?: string): number {
    const values: unknown[] = [0, at - this.#previousAt, correlationId, 0, requestDigest ?? null];
    let shape = EventShape.getRoot(type);
    for (const key in data) {
      const value = data[key as keyof object];
      if (value === undefined) continue;
      shape = shape.withKey(key);
      values.push(value);
    }
    const actorJson = serializeActor(actor);
    values[0] = intern(this.#shapeIndexes, shape.json, shape.names);
    values[3] = intern(this.#actorIndexes, actorJson, actor);
    const entry = JSON.stringify(values).slice(1, -1);
    this.#entries.push(entry);
    this.#previousAt = at;
    return estimateMaxBytes(entry) + shape.json.length + estimateMaxBytes(actorJson);
  }

  serialize(): string {
    return `[${this.#entries.join()}]`;
  }
}

/** Throws unless the facts have one event for each payload. The caller validates the types of the fields. */
export function decodeFacts({ previous, hash, facts, payloads }: Commit): UntypedLedgerEvent[] {
  const values = JSON.parse(facts) as unknown[];
  const shapes: EventShape[] = [];
  const actors: Actor[] = [];
  let [index, at] = [0, 0];
  const events = payloads.map((stored, eventIndex): UntypedLedgerEvent => {
    const shapeRef = values[index] as number | string[];
    const actorRef = values[index + 3] as number | Actor;
    if (typeof shapeRef !== "number") shapes.push(EventShape.fromNames(shapeRef));
    if (typeof actorRef !== "number") actors.push(actorRef);
    const shape = shapes[typeof shapeRef === "number" ? shapeRef : shapes.length - 1]!;
    const payload = getPayloadJson(stored);
    const event = {
      position: previous.position + eventIndex + 1,
      hash,
      type: shape.type,
      at: (at += values[index + 1] as number),
      correlationId: values[index + 2] as string,
      actor: typeof actorRef === "number" ? actors[actorRef]! : actorRef,
      data: shape.createData(values, index + ENVELOPE_LENGTH),
      requestDigest: (values[index + 4] as string | null) ?? undefined,
      payload,
      isErased: payload === undefined && stored !== "",
    };
    index += ENVELOPE_LENGTH + shape.keyCount;
    return event;
  });
  if (index !== values.length) throw new RangeError("the facts and the payloads differ in their number of events");
  return events;
}
