// The wrapper of every panel. It shows whether the data is loading, failed, stale, paused, partial or of the past.
import type { ComponentChildren, JSX } from "preact";
import { useContext, useId } from "preact/hooks";
import { Badge, Empty } from "./components.tsx";
import { formatTime } from "./format.ts";
import { useFocusRestoration } from "./keyboard.ts";
import type { Query } from "./query.ts";
import { RefreshContext, useViewContext } from "./view-context.ts";

export interface QueryResultProps<Data> {
  readonly query: Query<Data>;
  /** Called once there is data. It must not call hooks: render a component for those. */
  readonly children: (data: Data) => ComponentChildren;
}

export function QueryBadge({ query }: { query: Query<unknown> }): JSX.Element | null {
  const { at } = useViewContext();
  const { isPaused } = useContext(RefreshContext);
  if (query.receivedAt === undefined) return null;
  if (query.isPast) return <Badge kind="warning">past</Badge>;
  if (query.isStale) return <Badge kind="bad">stale since {formatTime(query.receivedAt)}</Badge>;
  if (isPaused) return <Badge kind="warning">as of {formatTime(query.receivedAt)}</Badge>;
  return at === undefined ? null : <Badge kind="good">current</Badge>;
}

/** A panel's body. A part of a panel that has a query of its own uses it directly. */
export function QueryResult<Data>({ query, children }: QueryResultProps<Data>): JSX.Element {
  const { data, error, isLoading, isStale } = query;
  useFocusRestoration();
  return (
    <>
      {error && (
        <p class="panel-error">
          {data === undefined ? "Could not load this" : "Could not refresh this"}: <bdi>{error.message}</bdi>
        </p>
      )}
      <div class={`panel-body ${isStale ? "is-stale" : ""}`} aria-busy={isLoading}>
        {data === undefined ? !error && <Empty>Loading…</Empty> : children(data)}
      </div>
    </>
  );
}

export interface PanelProps<Data> extends QueryResultProps<Data> {
  readonly title: string;
  readonly note?: ComponentChildren;
  /** Filters and buttons, at the end of the header. */
  readonly tools?: ComponentChildren;
  /** What the data omits, if anything. */
  readonly partial?: ComponentChildren;
}

export function Panel<Data>({ title, note, tools, partial, query, children }: PanelProps<Data>): JSX.Element {
  const id = useId();
  return (
    <section class="panel" aria-labelledby={id} tabIndex={-1}>
      <header>
        <h2 id={id}>{title}</h2>
        <QueryBadge query={query} />
        <span class="note">{note}</span>
        {tools}
      </header>
      <QueryResult query={query}>{children}</QueryResult>
      {partial && <p class="panel-note">{partial}</p>}
    </section>
  );
}
