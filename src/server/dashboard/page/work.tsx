// The Work section: the queue in ring order, and the executions that match a filter.
import type { JSX, TargetedSubmitEvent } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import type { ExecutionStatus } from "../../../events/catalog.ts";
import type { PoolInfo } from "../../../protocol/results.ts";
import type { BoundedCount, WorkFilter } from "../types.ts";
import { BulkButton } from "./bulk.tsx";
import { Choice, FilterSummary, Link } from "./components.tsx";
import { formatTypedId, parseTypedId } from "./find.tsx";
import { formatCount, formatDateTime } from "./format.ts";
import { Panel } from "./panel.tsx";
import { navigate } from "./route.ts";
import { useSnapshot } from "./snapshot.ts";
import { PagedTable, usePaging } from "./table.tsx";
import { useViewContext } from "./view-context.ts";
import { createExecutionColumns, createQueueColumns, getExecutionKey, getQueueRowKey } from "./work-columns.tsx";

const LISTS = {
  Queue: "queued",
  Leased: "leased",
  Scheduled: "scheduled",
  Held: "held",
  Waiting: "waiting",
  Failed: "failed",
  Cancelled: "cancelled",
  Completed: "completed",
  All: "all",
};
const FILTER_LABELS = { tenantId: "Tenant", pipeline: "Pipeline", instance: "Instance", parentExecutionId: "Parent" };
const FILTER_NAMES = Object.keys(FILTER_LABELS) as (keyof typeof FILTER_LABELS)[];
const NO_FILTER = Object.fromEntries(FILTER_NAMES.map((name) => [name, undefined]));
const LIST_INTERVAL_MS = 2_000;
const COUNT_INTERVAL_MS = 10_000;

const isFiltered = (filter: WorkFilter): boolean => FILTER_NAMES.some((name) => filter[name] !== undefined);

function FilterForm({ filter, hasRingOrder }: { filter: WorkFilter; hasRingOrder: boolean }): JSX.Element {
  const form = useRef<HTMLFormElement>(null);
  const getInput = (name: string): HTMLInputElement => form.current!.elements.namedItem(name) as HTMLInputElement;
  // The inputs are uncontrolled, so that a refresh does not discard what is being typed.
  useLayoutEffect(
    () => FILTER_NAMES.forEach((name) => (getInput(name).value = formatTypedId(filter[name]))),
    FILTER_NAMES.map((name) => filter[name]),
  );
  const submit = (event: TargetedSubmitEvent<HTMLFormElement>): void => {
    event.preventDefault();
    navigate(Object.fromEntries(FILTER_NAMES.map((name) => [name, parseTypedId(getInput(name).value)])));
  };
  return (
    <form ref={form} class="filters" role="search" onSubmit={submit}>
      {FILTER_NAMES.map((name) => (
        <input
          type="search"
          name={name}
          aria-label={FILTER_LABELS[name]}
          placeholder={FILTER_LABELS[name]}
          autocomplete="off"
        />
      ))}
      <button>Filter</button>
      <select
        aria-label="Order"
        value={filter.order ?? ""}
        onChange={({ currentTarget }) => navigate({ order: currentTarget.value || undefined })}
      >
        {hasRingOrder && <option value="">Ring order</option>}
        <option value="newest">Newest first</option>
        <option value="oldest">Oldest first</option>
      </select>
    </form>
  );
}

function CountedTotal({ view, filter }: { view: "queueCount" | "executionCount"; filter: WorkFilter }): JSX.Element {
  const { route } = useViewContext();
  const shouldReplayAll = route.replay === "all";
  const { data, isLoading, isStale } = useSnapshot([view], { ...filter, shouldReplayAll }, COUNT_INTERVAL_MS);
  const total: BoundedCount | undefined = isLoading || isStale ? undefined : data?.[view];
  return <>{total === undefined ? "…" : `${total.isComplete ? "" : "at least "}${formatCount(total.count)}`}</>;
}

function getListProps(filter: WorkFilter): { title: string; note: JSX.Element | false; tools: JSX.Element } {
  const note = isFiltered(filter) && (
    <span class="line">
      <FilterSummary filter={filter} />
      <Link class="link" to={NO_FILTER}>
        Clear filter
      </Link>
    </span>
  );
  return { title: "Work", note, tools: <BulkButton key={JSON.stringify(filter)} filter={filter} /> };
}

function formatEmptyList(filter: WorkFilter, status: string | undefined): string {
  const scope = isFiltered(filter) ? " that matches the filter" : "";
  return status === undefined ? `There is no execution${scope}.` : `Nothing${scope} is ${status}.`;
}

function QueueList({ filter }: { filter: WorkFilter }): JSX.Element {
  const { tenantId } = filter;
  const paging = usePaging(tenantId);
  const query = useSnapshot(["queue"], { tenantId, after: paging.after });
  const partial = query.data?.queue.isTruncated && (
    <>
      The queue continues, but only its front is listed in ring order.{" "}
      <Link to={{ order: "oldest" }}>List it by age</Link>
    </>
  );
  return (
    <Panel {...getListProps(filter)} query={query} partial={partial}>
      {({ queue, time, request, info: { counts } }) => (
        <PagedTable
          page={queue}
          paging={paging}
          total={
            request.tenantId === undefined ? (
              counts.queued + counts.leased
            ) : (
              <CountedTotal view="queueCount" filter={{ tenantId }} />
            )
          }
          columns={createQueueColumns(time)}
          getKey={getQueueRowKey}
          empty={formatEmptyList(request, "queued or running")}
        />
      )}
    </Panel>
  );
}

function getKnownTotal({ counts }: PoolInfo, filter: WorkFilter): number | undefined {
  return isFiltered(filter) ? undefined : (counts as Record<string, number>)[filter.status ?? ""];
}

function ExecutionList({ filter }: { filter: WorkFilter }): JSX.Element {
  const { route } = useViewContext();
  const paging = usePaging(filter);
  const fields = { ...filter, after: paging.after, shouldReplayAll: route.replay === "all" };
  const query = useSnapshot(["executions"], fields, LIST_INTERVAL_MS);
  const { executions, start = 0 } = query.data ?? {};
  const mayBeFinished = [undefined, "failed", "cancelled", "completed"].includes(filter.status);
  const partial = executions?.listedSince ? (
    <>
      Only submits since {formatDateTime(executions.listedSince)} are listed.{" "}
      <Link to={{ replay: "all" }}>Replay the whole history</Link>
    </>
  ) : (
    start > 0 && mayBeFinished && `Retention has removed the work that had finished by event ${formatCount(start)}.`
  );
  return (
    <Panel {...getListProps(filter)} query={query} partial={partial}>
      {({ executions: page, time, request, info }) => (
        <PagedTable
          page={page}
          paging={paging}
          total={getKnownTotal(info, request) ?? <CountedTotal view="executionCount" filter={filter} />}
          columns={createExecutionColumns(time)}
          getKey={getExecutionKey}
          empty={page.listedSince ? "Nothing is listed." : formatEmptyList(request, request.status)}
        />
      )}
    </Panel>
  );
}

export function Work(): JSX.Element {
  const { tenantId, pipeline, instance, parentExecutionId, status: list = "queued", order } = useViewContext().route;
  const hasRingOrder = list === "queued" && (pipeline ?? instance ?? parentExecutionId) === undefined;
  const filter: WorkFilter = {
    tenantId,
    pipeline,
    instance,
    parentExecutionId,
    status: list === "all" ? undefined : (list as ExecutionStatus),
    order: (order as WorkFilter["order"]) ?? (hasRingOrder ? undefined : "newest"),
  };
  return (
    <>
      <div class="toolbar">
        <Choice label="Which work" options={LISTS} value={list} onChoose={(status) => navigate({ status })} />
        <FilterForm filter={filter} hasRingOrder={hasRingOrder} />
      </div>
      {filter.order === undefined ? <QueueList filter={filter} /> : <ExecutionList filter={filter} />}
    </>
  );
}
