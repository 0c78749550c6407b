// Cron patterns on the calendar alone. A "local time" here is a wall-clock reading, in milliseconds as if it were UTC.
// croner parses all fields but the year. Its search is not used, because the time that it takes has no useful bound.
import { CronPattern } from "croner";

export const [SECOND_MS, DAY_MS] = [1_000, 86_400_000];
const MAX_YEAR = 9999;
/** A year is a leap year or not, and starts on one of seven weekdays. */
const CALENDAR_COUNT = 14;
/** In croner's `dayOfWeek`, bits 0 to 4 select the first to fifth such weekday of a month, and this bit the last. */
const LAST_OCCURRENCE_BIT = 32;
const [SUNDAY, SATURDAY] = [0, 6];

/** The names that other libraries have and croner lacks. */
const ALIASES = new Map([
  ["@secondly", "* * * * * *"],
  ["@minutely", "* * * * *"],
  ["@weekdays", "0 0 * * 1-5"],
  ["@weekends", "0 0 * * 0,6"],
]);

interface FieldRange {
  readonly min: number;
  readonly size: number;
  readonly names: readonly string[];
}

/** From the second to the day of the week. */
const FIELD_RANGES: readonly FieldRange[] = [
  { min: 0, size: 60, names: [] },
  { min: 0, size: 60, names: [] },
  { min: 0, size: 24, names: [] },
  { min: 1, size: 31, names: [] },
  {
    min: 1,
    size: 12,
    names: "january february march april may june july august september october november december".split(" "),
  },
  { min: 0, size: 7, names: "sunday monday tuesday wednesday thursday friday saturday".split(" ") },
];
const [DAY_OF_MONTH, DAY_OF_WEEK, YEAR] = [3, 5, 6];

interface YearRange {
  readonly first: number;
  readonly last: number;
  readonly step: number;
}

/** croner would expand each item to an array of up to 9,999 years, which takes over 10 ms for a long list. */
function parseYearRange(item: string): YearRange {
  const [isValid, from, to, every] = /^(?:[*?]|(?=\/)|(\d+)(?:-(\d+))?)(?:\/(\d+))?$/.exec(item) ?? [];
  const step = Number(every ?? 1);
  // As in croner, `*/4` selects the multiples of 4.
  const first = Number(from ?? step);
  const last = Number(to ?? (every === undefined ? from : undefined) ?? MAX_YEAR);
  if (isValid && first >= 1 && first <= last && last <= MAX_YEAR && step >= 1) return { first, last, step };
  throw new TypeError(`invalid value for year: ${item} (supported range: 1-${MAX_YEAR})`);
}

/** Rewrites full names, and ranges that wrap such as `22-2` or `FRI-MON`, in forms that croner accepts. */
function normalizeField(field: string, index: number): string {
  const { min, size, names } = FIELD_RANGES[index]!;
  const parseValue = (text: string): number => {
    if (index === DAY_OF_WEEK && text === "7") return SUNDAY;
    const offset = /^\d+$/.test(text) ? Number(text) - min : names.findIndex((name) => name.slice(0, 3) === text);
    return offset >= 0 && offset < size ? offset : NaN;
  };
  return field
    .replace(/[a-z]{4,}/g, (word) => (names.includes(word) ? word.slice(0, 3) : word))
    .replace(/(?<=^\+?|,)(\w+)-(\w+)(\/[1-9]\d?)?(?=,|$)/g, (range, from: string, to: string, step?: string) => {
      const [first, last] = [parseValue(from), parseValue(to)];
      if (!(first > last)) return range;
      const values: number[] = [];
      for (let offset = first; offset <= last + size; offset += Number(step?.slice(1) ?? 1))
        values.push(min + (offset % size));
      // The step stays in the text, because it determines `isFixedTime`.
      return values.map((value) => (step === undefined ? value : `${value}-${value}/1`)).join(",");
    });
}

function findNearestWeekday(day: number, firstWeekday: number, dayCount: number): number {
  const weekday = (firstWeekday + day - 1) % 7;
  if (weekday === SATURDAY) return day === 1 ? day + 2 : day - 1;
  if (weekday === SUNDAY) return day === dayCount ? day - 2 : day + 1;
  return day;
}

export class CronCalendar {
  readonly #pattern: CronPattern;
  readonly #years: readonly YearRange[];
  /** For `L` and `L-3`: the distances from the last day of the month. */
  readonly #daysBeforeLast: number[] = [];
  /** The calendars of the years in which no day matches. */
  readonly #emptyCalendars = new Set<number>();

  /** Throws if `text` is not a valid pattern. */
  constructor(text: string) {
    const lowerCase = text.trim().toLowerCase();
    if (lowerCase.startsWith("@every")) throw new TypeError("@every is not supported; use everyMs");
    let fields = (ALIASES.get(lowerCase) ?? lowerCase).split(/\s+/);
    if (fields.length === 5) fields.unshift("0");
    this.#years = (fields[YEAR] ?? "*").split(",").map(parseYearRange);
    if (fields.length === YEAR || fields.length === YEAR + 1) {
      fields = fields.slice(0, YEAR).map(normalizeField);
      fields[DAY_OF_MONTH] = fields[DAY_OF_MONTH]!.replace(
        /(?<=^|,)l(?:-([12]?\d|30))?(?=,|$)/g,
        (_, days?: string) => {
          this.#daysBeforeLast.push(Number(days ?? 0));
          return "L";
        },
      );
    }
    // `sloppyRanges` accepts `0/15`. By the default `fixedTimeRule`, `30 2,14 * * *` would not be a fixed time.
    this.#pattern = new CronPattern(fields.join(" "), undefined, { sloppyRanges: true, fixedTimeRule: "no-wildcard" });
  }

  /** Whether the second, minute and hour have no `*` and no step. */
  get isFixedTime(): boolean {
    return this.#pattern.isFixedTime;
  }

  /** The first matching local time at or after `from`, which is a whole second. */
  findNext(from: number): number | undefined {
    const fromYear = new Date(from).getUTCFullYear();
    for (let year = fromYear; year <= MAX_YEAR && this.#emptyCalendars.size < CALENDAR_COUNT; year += 1) {
      if (!this.#includesYear(year)) continue;
      const start = Date.UTC(year, 0);
      const calendar = new Date(start).getUTCDay() + (Date.UTC(year + 1, 0) - start > 365 * DAY_MS ? 7 : 0);
      if (this.#emptyCalendars.has(calendar)) continue;
      const match = this.#findInYear(year, from);
      if (match !== undefined) return match;
      if (year > fromYear) this.#emptyCalendars.add(calendar);
    }
    return undefined;
  }

  #includesYear(year: number): boolean {
    return this.#years.some(({ first, last, step }) => year >= first && year <= last && (year - first) % step === 0);
  }

  #findInYear(year: number, from: number): number | undefined {
    for (let month = 0; month < 12; month += 1) {
      if (!this.#pattern.month[month]) continue;
      const [start, end] = [Date.UTC(year, month), Date.UTC(year, month + 1)];
      if (end <= from) continue;
      for (const day of this.#listDays(new Date(start).getUTCDay(), (end - start) / DAY_MS)) {
        const midnight = start + (day - 1) * DAY_MS;
        const second = this.#findSecondOfDay(Math.max(0, from - midnight) / SECOND_MS);
        if (second !== undefined) return midnight + second * SECOND_MS;
      }
    }
    return undefined;
  }

  /** The matching days, in order, of a month of `dayCount` days that starts on `firstWeekday`. */
  #listDays(firstWeekday: number, dayCount: number): number[] {
    const { day: days, dayOfWeek, nearestWeekdays, lastWeekday, starDOM, starDOW, useAndLogic } = this.#pattern;
    const relativeDays = this.#daysBeforeLast.map((distance) => dayCount - distance);
    for (let day = 1; day <= dayCount; day += 1) {
      if (nearestWeekdays[day - 1] || (lastWeekday && day === dayCount)) {
        relativeDays.push(findNearestWeekday(day, firstWeekday, dayCount));
      }
    }
    const needsBoth = useAndLogic || starDOM || starDOW;
    const matches: number[] = [];
    for (let day = 1; day <= dayCount; day += 1) {
      const occurrenceBits = (1 << Math.floor((day - 1) / 7)) | (day + 7 > dayCount ? LAST_OCCURRENCE_BIT : 0);
      const matchesWeekday = starDOW || (dayOfWeek[(firstWeekday + day - 1) % 7]! & occurrenceBits) !== 0;
      const matchesDay = days[day - 1] === 1 || relativeDays.includes(day);
      if (needsBoth ? matchesDay && matchesWeekday : matchesDay || matchesWeekday) matches.push(day);
    }
    return matches;
  }

  /** The first matching second of a day that is at least `from`. */
  #findSecondOfDay(from: number): number | undefined {
    const { hour: hours, minute: minutes, second: seconds } = this.#pattern;
    for (let hour = Math.floor(from / 3600); hour < 24; hour += 1) {
      if (!hours[hour]) continue;
      for (let minute = 0; minute < 60; minute += 1) {
        const start = hour * 3600 + minute * 60;
        const second = minutes[minute] ? seconds.indexOf(1, Math.max(0, from - start)) : -1;
        if (second !== -1) return start + second;
      }
    }
    return undefined;
  }
}
