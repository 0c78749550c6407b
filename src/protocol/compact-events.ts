// The compact encoding of a page of events, which the SDK requests. Events of one type in one commit differ in few
// characters, so they are sent by column. That takes a tenth of the bytes of whole events, and a third of the parse time.
import type { EventType } from "../events/catalog.ts";
import { EVENT_VERSION } from "../events/event-version.ts";
import type { Actor, PoolEvent } from "../events/envelope.ts";

/** The value of every row, or else each row's value. Unless `base` is null, that is `base + values[row]`. */
type Column = string | number | boolean | null | readonly [base: string | number | null, values: readonly unknown[]];

/** The events of a run that have the same type and the same fields in `data`. */
type EventGroup = readonly [
  type: EventType,
  /** Each event's position, relative to the run's cursor. */
  offsets: readonly number[],
  at: Column,
  correlationId: Column,
  actorSubject: Column,
  actorName: Column,
  data: Readonly<Record<string, Column>>,
  /** Each event's payload, `true` if it was erased, or else null. Absent if all would be null. */
  payloads?: readonly (object | true | null)[],
];

/** Events whose cursors differ only in their position. `cursor` is that of the first. */
export type EventRun = readonly [cursor: string, groups: readonly EventGroup[]];

export interface EncodableEvent {
  readonly position: number;
  readonly type: EventType;
  readonly at: string;
  readonly correlationId: string;
  readonly actor: Actor;
  readonly data: object;
  /** Serialized. */
  readonly payload: string | undefined;
  readonly isErased: boolean;
}

function findCommonPrefix(values: readonly string[]): string {
  // It is the common prefix of the first and the last value in sort order.
  let [min, max] = [values[0]!, values[0]!];
  for (const value of values) {
    if (value < min) min = value;
    else if (value > max) max = value;
  }
  let length = 0;
  while (length < min.length && min[length] === max[length]) length += 1;
  return min.slice(0, length);
}

function encodeColumn(values: readonly unknown[]): Column {
  const [first] = values;
  // An object is never a constant, because decoded events must not share one.
  if ((typeof first !== "object" || first === null) && values.every((value) => value === first)) return first as Column;
  if (values.every((value) => Number.isSafeInteger(value) && (value as number) >= 0))
    return [first as number, values.map((value) => (value as number) - (first as number))];
  if (!values.every((value) => typeof value === "string")) return [null, values];
  const prefix = findCommonPrefix(values);
  return [prefix, values.map((value) => value.slice(prefix.length))];
}

function readCell(column: Column, row: number): unknown {
  if (typeof column !== "object" || column === null) return column;
  return column[0] === null ? column[1][row] : (column[0] as string) + (column[1][row] as string);
}

function serializeGroup(events: readonly EncodableEvent[], firstPosition: number): string {
  const { type, data } = events[0]!;
  const encodeField = (name: string): Column =>
    encodeColumn(events.map((event) => (event.data as Record<string, unknown>)[name]));
  const json = JSON.stringify([
    type,
    events.map(({ position }) => position - firstPosition),
    encodeColumn(events.map(({ at }) => at)),
    encodeColumn(events.map(({ correlationId }) => correlationId)),
    encodeColumn(events.map(({ actor }) => actor.subject)),
    encodeColumn(events.map(({ actor }) => actor.name ?? null)),
    Object.fromEntries(Object.keys(data).map((name) => [name, encodeField(name)])),
  ] satisfies EventGroup);
  if (events.every(({ payload, isErased }) => payload === undefined && !isErased)) return json;
  return `${json.slice(0, -1)},[${events.map(({ payload, isErased }) => payload ?? (isErased || "null")).join()}]]`;
}

function groupEvents(events: readonly EncodableEvent[]): EncodableEvent[][] {
  const groups: { type: EventType; fields: string[]; events: EncodableEvent[] }[] = [];
  for (const event of events) {
    const fields = Object.keys(event.data);
    const group = groups.findLast(
      (each) =>
        each.type === event.type &&
        each.fields.length === fields.length &&
        each.fields.every((name, index) => name === fields[index]),
    );
    if (group === undefined) groups.push({ type: event.type, fields, events: [event] });
    else group.events.push(event);
  }
  return groups.map((group) => group.events);
}

/** Serializes an `EventRun`. `events` are in ascending order of position, and `cursor` is that of the first. */
export function serializeEventRun(cursor: string, events: readonly EncodableEvent[]): string {
  const serialized = groupEvents(events).map((group) => serializeGroup(group, events[0]!.position));
  return `["${cursor}",[${serialized.join()}]]`;
}

/** The result is indexed by offset, so it has holes where a filter excluded events. */
function decodeEventRun([cursor, groups]: EventRun): (PoolEvent | undefined)[] {
  const [history, firstPosition, hash] = cursor.split(":");
  const [cursorPrefix, basePosition, cursorSuffix] = [`${history}:`, Number(firstPosition), `:${hash}`];
  const events: (PoolEvent | undefined)[] = [];
  for (const [type, offsets, at, correlationId, actorSubject, actorName, columns, payloads] of groups) {
    const [fields, fieldColumns] = [Object.keys(columns), Object.values(columns)];
    for (let row = 0; row < offsets.length; row += 1) {
      const data: Record<string, unknown> = {};
      for (let index = 0; index < fields.length; index += 1) data[fields[index]!] = readCell(fieldColumns[index]!, row);
      const position = basePosition + offsets[row]!;
      const subject = readCell(actorSubject, row);
      const name = readCell(actorName, row);
      const event: Record<string, unknown> = {
        position,
        cursor: cursorPrefix + position + cursorSuffix,
        type,
        version: EVENT_VERSION,
        at: readCell(at, row),
        correlationId: readCell(correlationId, row),
        actor: name === null ? { subject } : { subject, name },
        data,
      };
      const payload = payloads?.[row];
      if (payload === true) event.isErased = true;
      else if (payload) event.payload = payload;
      events[offsets[row]!] = event as PoolEvent;
    }
  }
  return events;
}

/**
 * Yields the same objects as parsing the page's whole events would. It decodes one run at a time: if a page of events
 * survived a garbage collection, V8 would allocate all later ones in the old generation, at twice the cost.
 */
export function* decodeEventRuns(runs: readonly EventRun[]): Generator<PoolEvent, void> {
  for (const run of runs) {
    const events = decodeEventRun(run);
    for (let offset = 0; offset < events.length; offset += 1) if (events[offset] !== undefined) yield events[offset]!;
  }
}
