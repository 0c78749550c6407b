// How far each checkpoint store in this controller's data directory is behind the ledger.
import type { JSX } from "preact";
import { Badge, Empty } from "./components.tsx";
import { formatCount, formatQuantity } from "./format.ts";
import { Panel } from "./panel.tsx";
import { useSnapshot } from "./snapshot.ts";

const INTERVAL_MS = 2_000;

export function ProjectionLag(): JSX.Element {
  const query = useSnapshot(["lag"], {}, INTERVAL_MS);
  return (
    <Panel
      title="Projection lag"
      note={query.data && `of ${formatQuantity(query.data.lag.head, "event")}`}
      query={query}
    >
      {({ lag: { stores, head } }) =>
        stores.length === 0 ? (
          <Empty>This controller’s data directory has no stored projections yet.</Empty>
        ) : (
          <ul class="rows">
            {stores.map(({ store, position, problem }) => (
              <li key={store}>
                <span class="code">projections/{store}</span>
                <span class="note">{problem ?? `at ${formatCount(position!)}`}</span>
                {position === null ? (
                  <Badge kind="bad">unusable</Badge>
                ) : (
                  <Badge kind={position < head ? "queued" : "good"}>
                    {position < head ? `${formatCount(head - position)} behind` : "up to date"}
                  </Badge>
                )}
              </li>
            ))}
          </ul>
        )
      }
    </Panel>
  );
}
