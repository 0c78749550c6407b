// Tables and their pager. At phone width, each row is shown as a card.
import type { ComponentChildren, JSX } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import type { Page } from "../../../protocol/results.ts";
import { Empty } from "./components.tsx";
import { formatCount } from "./format.ts";
import { useFocusRestoration } from "./keyboard.ts";
import { useRowHold } from "./row-hold.ts";

export interface Column<Row> {
  readonly title: string;
  /** CSS classes: `number`, `action`, `identifier`, `fill` (takes the remaining width) and `minor` (hidden in a narrow panel). */
  readonly kind?: string;
  readonly render: (row: Row) => ComponentChildren;
}

export interface TableProps<Row> {
  readonly columns: readonly Column<Row>[];
  readonly getKey: (row: Row) => string;
  /** Shown instead of a table without rows. */
  readonly empty: ComponentChildren;
}

export function Table<Row>({ rows, columns, getKey, empty }: TableProps<Row> & { rows: readonly Row[] }): JSX.Element {
  const [shownRows, holdAttributes] = useRowHold(rows);
  useFocusRestoration();
  if (shownRows.length === 0) return <Empty>{empty}</Empty>;
  const isOutdated = shownRows !== rows && JSON.stringify(shownRows) !== JSON.stringify(rows);
  return (
    <div class="table" {...holdAttributes}>
      {isOutdated && <span class="badge is-warning held-note">paused under the pointer</span>}
      <table>
        <thead>
          <tr>
            {columns.map(({ title, kind }) => (
              <th scope="col" class={kind}>
                <span class={kind === "action" ? "visually-hidden" : undefined}>{title}</span>
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {shownRows.map((row) => (
            <tr key={getKey(row)}>
              {columns.map(({ title, kind, render }) => (
                <td class={kind} data-title={title}>
                  {render(row)}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

interface PageStart {
  readonly after: string;
  /** The number of rows on the earlier pages. */
  readonly offset: number;
}

export interface Paging {
  /** The cursor to request. It is undefined on the first page. */
  readonly after: string | undefined;
  /** One for each page after the first, up to the current one. */
  readonly starts: readonly PageStart[];
  readonly setStarts: (starts: readonly PageStart[]) => void;
}

/** Returns to the first page whenever the JSON of `filter` changes. */
export function usePaging(filter?: unknown): Paging {
  const key = JSON.stringify([filter]);
  const [state, setState] = useState({ key, starts: [] as readonly PageStart[] });
  if (state.key !== key) setState({ key, starts: [] });
  const starts = state.key === key ? state.starts : [];
  return { after: starts.at(-1)?.after, starts, setStarts: (next) => setState({ key, starts: next }) };
}

export interface PagedTableProps<Row> extends TableProps<Row> {
  readonly page: Page<Row>;
  readonly paging: Paging;
  /** The number of rows on all pages, if it is known. */
  readonly total?: ComponentChildren;
}

export function PagedTable<Row>({ page, paging, total, ...tableProps }: PagedTableProps<Row>): JSX.Element {
  const { entries, next } = page;
  const { starts, setStarts } = paging;
  // `page` changes only when the response to a new cursor arrives, and so must the row numbers.
  const shown = useRef({ page, starts, hadRows: false });
  if (shown.current.page !== page) {
    const hadRows = shown.current.starts === starts && shown.current.page.entries.length > 0;
    shown.current = { page, starts, hadRows };
  }
  const shownStarts = shown.current.starts;
  const offset = shownStarts.at(-1)?.offset ?? 0;
  const isPastEnd = entries.length === 0 && next === null && shownStarts.length > 0;
  useLayoutEffect(() => {
    if (isPastEnd && shown.current.hadRows) setStarts(shownStarts.slice(0, -1));
  }, [page]);

  const showPage = (event: Event, nextStarts: readonly PageStart[]): void => {
    setStarts(nextStarts);
    const panel = (event.currentTarget as Element).closest(".panel")!;
    if (panel.getBoundingClientRect().top < 0) panel.scrollIntoView();
  };
  const shownTotal = total ?? (next === null ? offset + entries.length : undefined);
  const getEmptyText = (): ComponentChildren => {
    if (next !== null) return "There is no match in the part that was searched. Next continues the search.";
    return isPastEnd ? "There are no further rows." : tableProps.empty;
  };
  return (
    <>
      <Table {...tableProps} rows={entries} empty={getEmptyText()} />
      {(next !== null || shownStarts.length > 0) && (
        <footer class="pager">
          <span class="note">
            {entries.length > 0 && `${formatCount(offset + 1)}–${formatCount(offset + entries.length)}`}
            {entries.length > 0 && shownTotal !== undefined && (
              <> of {typeof shownTotal === "number" ? formatCount(shownTotal) : shownTotal}</>
            )}
          </span>
          <button
            aria-label="Previous page"
            aria-disabled={shownStarts.length === 0}
            onClick={(event) => showPage(event, shownStarts.slice(0, -1))}
          >
            Previous
          </button>
          <button
            aria-label="Next page"
            aria-disabled={next === null}
            onClick={(event) =>
              next === null || showPage(event, [...shownStarts, { after: next, offset: offset + entries.length }])
            }
          >
            Next
          </button>
        </footer>
      )}
    </>
  );
}
