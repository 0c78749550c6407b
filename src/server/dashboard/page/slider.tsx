// Selecting a past position. The slider ranges over positions, so that one step is one event and idle periods take no
// space.
import type { JSX } from "preact";
import type { Snapshot } from "../types.ts";
import { getJson } from "./api.ts";
import type { Action } from "./dialog.tsx";
import { formatCount, formatDate, formatDateTime, formatPreciseTime, formatTime } from "./format.ts";
import { navigate } from "./route.ts";

/** The value of a `datetime-local` input, with the zone's offset at `time` and not its current one. */
function formatLocalTime(time: number): string {
  return new Date(time - new Date(time).getTimezoneOffset() * 60_000).toISOString().slice(0, 19);
}

export function createTimeAction(pool: string, shownTime: number): Action {
  const initialValue = formatLocalTime(shownTime);
  return {
    title: "Go to a time",
    verb: "Go",
    body: (
      <label>
        In this browser’s time zone
        <input name="time" type="datetime-local" step={1} required defaultValue={initialValue} />
      </label>
    ),
    async run({ getField, signal }) {
      const value = getField("time");
      const parsedTime = Date.parse(value);
      if (!formatLocalTime(parsedTime).startsWith(value)) throw new Error("that time does not exist in this time zone");
      // An unchanged value may be in the repeated hour at the end of daylight saving time.
      const time = formatLocalTime(parsedTime) === initialValue ? shownTime : parsedTime;
      const { at } = await getJson<{ at: number }>(`dashboard/pools/${pool}/position`, { time }, signal);
      navigate({ at: String(at), time: String(time) });
    },
  };
}

export function PastBanner(props: { snapshot: Snapshot; requestedTime: number | undefined }): JSX.Element | null {
  const { snapshot, requestedTime = snapshot.time } = props;
  if (requestedTime === snapshot.time) return null;
  const boundary = snapshot.start > 0 ? "the retained history" : "the pool’s first event";
  return (
    <p class="banner">
      {formatDateTime(requestedTime)} is {requestedTime < snapshot.time ? `before ${boundary}` : "after this position"}.
      This is the pool at {formatDateTime(snapshot.time)}.
    </p>
  );
}

export interface SliderProps {
  readonly snapshot: Snapshot;
  /** The selected position, which `snapshot` may not have reached yet. */
  readonly at: number | undefined;
  readonly onPickTime: () => void;
}

export function Slider({ snapshot, at, onPickTime }: SliderProps): JSX.Element {
  const { start, head, time, isPast, info } = snapshot;
  const first = start + 1;
  const position = at ?? head;
  const moveTo = (target: number): void =>
    navigate(
      { at: target >= head ? undefined : String(Math.max(first, target)), time: undefined },
      { shouldReplace: at !== undefined },
    );
  return (
    <div class="slider">
      <button class="current-time" title="Go to a time (T)" aria-keyshortcuts="t" onClick={onPickTime}>
        <b>{(isPast ? formatPreciseTime : formatTime)(time)}</b>
        <span class="note">
          {formatDate(time)} · event {formatCount(info.position)}
        </span>
      </button>
      <input
        type="range"
        aria-label="Position in the ledger"
        aria-valuetext={at === undefined ? "now" : `position ${formatCount(at)}`}
        min={first}
        max={head}
        value={position}
        style={{ "--filled": `${(100 * (position - first)) / Math.max(1, head - first)}%` }}
        onInput={({ currentTarget }) => moveTo(currentTarget.valueAsNumber)}
      />
      <button aria-label="One event back" aria-disabled={position <= first} onClick={() => moveTo(position - 1)}>
        ‹
      </button>
      <button aria-label="One event on" aria-disabled={at === undefined} onClick={() => moveTo(position + 1)}>
        ›
      </button>
    </div>
  );
}
