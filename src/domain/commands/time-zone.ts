// A time zone's UTC offsets. They come from `Intl`, because `Temporal` rejects some zone names that `Intl` accepts and
// that stored schedules may have, such as `PST` and `SystemV/EST5EDT`.
import { SECOND_MS } from "./cron-pattern.ts";

const OFFSET = /([+-])(\d\d):(\d\d)(?::(\d\d))?$/;
/** More than there are named zones. Creating a formatter costs as much as several searches. */
const MAX_CACHED_FORMATS = 1_000;
const formats = new Map<string, Intl.DateTimeFormat>();

export class TimeZone {
  readonly #format: Intl.DateTimeFormat;

  /** Throws if `timeZone` is unknown. */
  constructor(timeZone: string) {
    if (formats.size >= MAX_CACHED_FORMATS) formats.clear();
    this.#format = formats.getOrInsertComputed(
      timeZone,
      () => new Intl.DateTimeFormat("en", { timeZone, timeZoneName: "longOffset", year: "numeric" }),
    );
  }

  /** Local time minus UTC at `instant`, in milliseconds. */
  getOffset(instant: number): number {
    const [, sign, hours = 0, minutes = 0, seconds = 0] = OFFSET.exec(this.#format.format(instant)) ?? [];
    return (sign === "-" ? -1 : 1) * (Number(hours) * 3600 + Number(minutes) * 60 + Number(seconds)) * SECOND_MS;
  }

  /** The instant in `(from, to]` at which the offset changes. Both are whole seconds, and span at most one change. */
  findTransition(from: number, to: number): number | undefined {
    const offset = this.getOffset(from);
    if (this.getOffset(to) === offset) return undefined;
    let [low, high] = [from, to];
    while (high - low > SECOND_MS) {
      const middle = low + Math.floor((high - low) / 2 / SECOND_MS) * SECOND_MS;
      if (this.getOffset(middle) === offset) low = middle;
      else high = middle;
    }
    return high;
  }
}
