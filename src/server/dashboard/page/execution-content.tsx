// The parts that the sections of the execution drawer share.
import type { ComponentChildren, JSX } from "preact";
import type { Failure } from "../../../events/catalog.ts";
import { formatQuantity } from "./format.ts";
import { QueryBadge, QueryResult } from "./panel.tsx";
import type { QueryResultProps } from "./panel.tsx";

const MAX_SHOWN_CHARS = 20_000;

export function DrawerSection<Data>(
  props: QueryResultProps<Data> & { title: string; tools?: ComponentChildren },
): JSX.Element {
  const { title, tools, query, children } = props;
  return (
    <section aria-label={title}>
      <header>
        <h3>{title}</h3>
        {!query.isPast && <QueryBadge query={query} />}
        {tools}
      </header>
      <QueryResult query={query}>{children}</QueryResult>
    </section>
  );
}

export function JsonText({ value }: { value: unknown }): JSX.Element {
  const text = JSON.stringify(value, undefined, 2);
  return (
    <pre tabIndex={0}>
      {text.slice(0, MAX_SHOWN_CHARS)}
      {text.length > MAX_SHOWN_CHARS && `\n… and ${formatQuantity(text.length - MAX_SHOWN_CHARS, "more character")}`}
    </pre>
  );
}

export function ErrorText({ error: { code, message, stack } }: { error: Failure }): JSX.Element {
  return (
    <div class="error-text">
      <pre class="bad" tabIndex={0}>
        {code}: {message}
      </pre>
      {stack && (
        <details>
          <summary>Stack</summary>
          <pre tabIndex={0}>{stack}</pre>
        </details>
      )}
    </div>
  );
}
