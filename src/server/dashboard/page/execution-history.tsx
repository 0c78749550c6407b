// The events of one execution.
import type { JSX } from "preact";
import type { ExecutionInfo } from "../../../protocol/results.ts";
import type { ExecutionHistory, HistoryStep, Snapshot } from "../types.ts";
import { getJson } from "./api.ts";
import { Link, Text } from "./components.tsx";
import { DrawerSection, ErrorText } from "./execution-content.tsx";
import { formatCount, formatDate, formatPreciseTime, formatQuantity } from "./format.ts";
import { useIncrementalQuery } from "./query.ts";
import { getRoute, resetRoute } from "./route.ts";
import type { Route } from "./route.ts";
import { SECTIONS } from "./sections.ts";
import { useViewContext } from "./view-context.ts";

const MAX_SHOWN_STEPS = 300;
/** Running work can write state without a change to the execution's fields, so its history is polled. */
const RUNNING_INTERVAL_MS = 3_000;

interface LoadedHistory extends ExecutionHistory {
  readonly omittedCount: number;
}

/** Over the limit, it omits the oldest steps that have no error, and never the first step. */
function appendHistory(previous: LoadedHistory | undefined, more: ExecutionHistory): LoadedHistory {
  const steps = [...(previous?.steps ?? []), ...more.steps];
  let omittedCount = previous?.omittedCount ?? 0;
  for (; steps.length > MAX_SHOWN_STEPS; omittedCount += 1) {
    const index = steps.findIndex(({ error }, each) => each > 0 && error === undefined);
    steps.splice(index > 0 && index < MAX_SHOWN_STEPS / 2 ? index : 1, 1);
  }
  return { ...more, steps, omittedCount };
}

/** From a section that has no past, it goes to the overview. */
function selectPosition(position: number): Route {
  const { section, storyTenantId, storyExecutionId } = getRoute();
  const change = { at: String(position), time: undefined, storyTenantId, storyExecutionId };
  return SECTIONS.some(({ id, supportsPast }) => id === section && supportsPast) ? change : resetRoute(change);
}

function Step({
  step,
  execution,
  hasDate,
}: {
  step: HistoryStep;
  execution: ExecutionInfo;
  hasDate: boolean;
}): JSX.Element {
  const { position, at, type, text, actor, error } = step;
  const subject = `execution ${JSON.stringify(execution.executionId)} of ${JSON.stringify(execution.tenantId)}`;
  return (
    <li>
      {hasDate && <time class="note">{formatDate(at)}</time>}
      <span class="line">
        <b>{type}</b>
        <span class="note">{actor !== null && <Text value={`by ${actor}`} />}</span>
        <Link
          class="link"
          title={`Show the pool as it was at position ${formatCount(position)}`}
          to={selectPosition(position)}
        >
          {formatPreciseTime(at)}
        </Link>
      </span>
      <bdi>{text.replaceAll(subject, "the execution")}</bdi>
      {error && <ErrorText error={error} />}
    </li>
  );
}

export function History({ execution, snapshot }: { execution: ExecutionInfo; snapshot: Snapshot }): JSX.Element {
  const { pool } = useViewContext();
  const { tenantId, executionId, status, attempts, interruption, submittedAtUtc: since } = execution;
  const query = useIncrementalQuery<LoadedHistory>(
    [status, attempts, interruption],
    async (previous, signal) => {
      const fields = {
        tenantId,
        executionId,
        since,
        until: execution.finishedAtUtc,
        at: snapshot.info.position,
        after: previous?.scannedThrough,
        grantPosition: previous?.steps.findLast(({ type }) => type === "LeaseGranted")?.position,
      };
      return appendHistory(previous, await getJson(`dashboard/pools/${pool}/story`, fields, signal));
    },
    { intervalMs: status === "leased" ? RUNNING_INTERVAL_MS : null, isPast: snapshot.isPast },
  );
  return (
    <DrawerSection title="History" query={query}>
      {({ steps, omittedCount, hasMore, scannedThrough }) => (
        <>
          {snapshot.start > 0 && steps[0]?.type !== "ExecutionQueued" && (
            <p class="note">Retention has removed its earlier events.</p>
          )}
          {omittedCount > 0 && (
            <p class="note">
              {formatQuantity(omittedCount, "earlier event")} omitted; <code>leasehold audit show</code> has all.
            </p>
          )}
          <ol class="steps">
            {steps.map((step, index) => (
              <Step
                key={step.position}
                step={step}
                execution={execution}
                hasDate={index === 0 || formatDate(step.at) !== formatDate(steps[index - 1]!.at)}
              />
            ))}
          </ol>
          {hasMore && <p class="note">Reading the ledger, at event {formatCount(scannedThrough)}…</p>}
        </>
      )}
    </DrawerSection>
  );
}
