// The tree of an execution's children. Each level shows one page and expands one child, so its size is bounded
// whatever the number of descendants.
import type { JSX } from "preact";
import { useState } from "preact/hooks";
import type { ListedExecution } from "../types.ts";
import { Execution, Link, selectSection } from "./components.tsx";
import { StatusBadge } from "./explain.tsx";
import { formatChildCounts, formatDateTime, formatQuantity } from "./format.ts";
import { QueryResult } from "./panel.tsx";
import { useSnapshot } from "./snapshot.ts";

const PAGE_SIZE = 10;
/** A deeper level is reached by opening a child. */
const MAX_DEPTH = 4;
const INTERVAL_MS = 2_000;

function ChildList({ parent, depth }: { parent: ListedExecution; depth: number }): JSX.Element {
  const filter = { tenantId: parent.tenantId, parentExecutionId: parent.executionId };
  const query = useSnapshot(["executions"], { ...filter, limit: PAGE_SIZE }, INTERVAL_MS);
  const [expandedId, setExpandedId] = useState<string>();
  const renderChild = (child: ListedExecution): JSX.Element => {
    const { tenantId, executionId, children } = child;
    const isExpanded = executionId === expandedId;
    const count = children !== null && children.total > 0 && formatQuantity(children.total, "child", "children");
    return (
      <li key={executionId}>
        <span class="line">
          <Execution tenantId={tenantId} id={executionId} />
          {count && depth === MAX_DEPTH && <span class="note-inline">{count}</span>}
          {count && depth < MAX_DEPTH && (
            <button
              class="expand"
              aria-label={`Children of ${executionId}`}
              aria-expanded={isExpanded}
              onClick={() => setExpandedId(isExpanded ? undefined : executionId)}
            >
              {count}
            </button>
          )}
          <StatusBadge fields={child} />
        </span>
        {isExpanded && <ChildList parent={child} depth={depth + 1} />}
      </li>
    );
  };
  return (
    <QueryResult query={query}>
      {({ executions: { entries, next, listedSince } }) => (
        <ul class="tree">
          {entries.map(renderChild)}
          {listedSince && <li class="note">Only submits since {formatDateTime(listedSince)} are listed.</li>}
          {next === null && entries.length < (parent.children?.total ?? 0) && !listedSince && (
            <li class="note">The others were submitted elsewhere and joined, or retention has removed them.</li>
          )}
          {next === null && entries.length === 0 && parent.children === null && <li class="note">It has none.</li>}
          {next !== null && (
            <li class="note">
              The first {entries.length}.{" "}
              <Link to={selectSection("work", { ...filter, status: "all", order: "oldest" })}>List all</Link>
            </li>
          )}
        </ul>
      )}
    </QueryResult>
  );
}

export function Children({ parent }: { parent: ListedExecution }): JSX.Element {
  return (
    <section aria-label="Children">
      <h3>Children</h3>
      {parent.children !== null && <p class="note">{formatChildCounts(parent.children)}</p>}
      <ChildList parent={parent} depth={1} />
    </section>
  );
}
