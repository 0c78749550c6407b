// The Schedules section.
import type { JSX } from "preact";
import type { Fields } from "../../../protocol/operations.ts";
import type { Page, ScheduleInfo } from "../../../protocol/results.ts";
import { callOperation, getJson } from "./api.ts";
import { Badge, Id, Link, selectExecution, Tenant, TenantScopedName, Text } from "./components.tsx";
import { ActionButton } from "./dialog.tsx";
import { formatCount, formatDateTime, formatTimeSince, formatTimeUntil } from "./format.ts";
import { Panel } from "./panel.tsx";
import { useOperation, useResponseTime } from "./query.ts";
import { navigate } from "./route.ts";
import { PagedTable, usePaging } from "./table.tsx";
import type { Column } from "./table.tsx";
import { useViewContext } from "./view-context.ts";
import { formatPeriod } from "./format-units.ts";
import { PauseButton } from "./pause-button.tsx";
import { TenantInput } from "./tenant-input.tsx";

const PAGE_SIZE = 25;

/** Like the SDK's ids, it begins with the time, which keeps the controller's duplicate check cheap. */
function createExecutionId(now: number): string {
  return Math.floor(now).toString(36) + crypto.getRandomValues(new Uint8Array(6)).toHex();
}

const serializeWork = ({ tenantId, scheduleId, submit }: ScheduleInfo): string =>
  JSON.stringify([tenantId, scheduleId, submit]);

interface ScheduleActionsProps {
  readonly schedule: ScheduleInfo;
  /** The request for the page that lists `schedule`. */
  readonly pageFields: Fields<"schedules">;
}

function ScheduleActions({ schedule, pageFields }: ScheduleActionsProps): JSX.Element {
  const { pool, clockOffsetMs } = useViewContext();
  const { tenantId, scheduleId, submit, isPaused } = schedule;
  const subject = <TenantScopedName tenantId={tenantId} name={scheduleId} />;
  // One id for each dialog, so that a second attempt after a timeout does not submit twice.
  const executionId = createExecutionId(Date.now() + clockOffsetMs);
  return (
    <>
      <ActionButton
        label="Run now"
        target={scheduleId}
        action={{
          title: "Submit this schedule’s work now?",
          verb: "Submit work",
          subject,
          body: (
            <p>
              One execution of <Text value={submit.pipeline} /> is submitted with the schedule’s input and options, but
              no delay. It is not a tick: its <code>lease.schedule</code> is null, and the next tick neither moves nor
              waits for it.
            </p>
          ),
          async run({ signal }) {
            // The row can be old, and its input may have been replaced or erased since.
            const { entries } = await getJson<Page<ScheduleInfo>>(`v1/pools/${pool}/schedules`, pageFields, signal);
            if (!entries.map(serializeWork).includes(serializeWork(schedule)))
              return "Nothing was submitted: the schedule has changed or left this page.";
            const submitted = await callOperation(pool, "submit", {
              ...submit,
              delayMs: undefined,
              tenantId,
              executionId,
            });
            navigate(selectExecution(tenantId, submitted.executionId));
            return submitted.executionId === executionId
              ? "The work is submitted."
              : "Nothing was added: an execution with the same dedupe key is waiting.";
          },
        }}
      />
      <PauseButton target={{ tenantId, scheduleId }} isPaused={isPaused} />
      <ActionButton
        label="Remove"
        target={scheduleId}
        action={{
          title: "Remove this schedule?",
          verb: "Remove schedule",
          isDangerous: true,
          subject,
          body: (
            <p>
              Its definition and its input are removed, and the executions that it has submitted are kept. A service
              that ensures it at its start will create it again.
            </p>
          ),
          async run() {
            const result = await callOperation(pool, "removeSchedule", { tenantId, scheduleId });
            return result === "removed" ? "The schedule is removed." : "Nothing changed: there is no such schedule.";
          },
        }}
      />
    </>
  );
}

function renderName({ scheduleId, submit }: ScheduleInfo): JSX.Element {
  return (
    <span class="two-lines">
      <Id value={scheduleId} />
      <span class="note">
        <Text value={`runs ${submit.pipeline}`} />
      </span>
    </span>
  );
}

function renderTiming({ cron, everyMs, timeZone }: ScheduleInfo): JSX.Element {
  if (cron === null) return <span>every {formatPeriod(everyMs!)}</span>;
  return (
    <span class="two-lines">
      <Text value={cron} />
      <span class="note">
        <Text value={timeZone!} />
      </span>
    </span>
  );
}

function renderNextTick({ isPaused, nextTickAtUtc }: ScheduleInfo, now: number): JSX.Element {
  if (isPaused) return <Badge kind="warning">paused</Badge>;
  if (nextTickAtUtc === null) return <span class="note">none</span>;
  return (
    <time dateTime={nextTickAtUtc} title={formatDateTime(nextTickAtUtc)}>
      {Date.parse(nextTickAtUtc) > now ? `in ${formatTimeUntil(nextTickAtUtc, now)}` : "due"}
    </time>
  );
}

function renderLastTick(schedule: ScheduleInfo, now: number): JSX.Element {
  const { tenantId, lastTickAtUtc, lastSkipped, skippedCount, lastExecutionId } = schedule;
  if (lastTickAtUtc === null) return <span class="note">never</span>;
  return (
    <span class="last-tick">
      <time dateTime={lastTickAtUtc} title={formatDateTime(lastTickAtUtc)}>
        {formatTimeSince(lastTickAtUtc, now)} ago
      </time>
      {lastSkipped !== null && (
        <Badge kind="warning">
          {formatCount(skippedCount)} skipped: {lastSkipped}
        </Badge>
      )}
      {lastExecutionId !== null && (
        <Link class="link" to={selectExecution(tenantId, lastExecutionId)}>
          last run
        </Link>
      )}
    </span>
  );
}

export function SchedulesSection(): JSX.Element {
  const { tenantId } = useViewContext().route;
  const paging = usePaging(tenantId);
  const pageFields = { tenantId, limit: PAGE_SIZE, after: paging.after };
  const query = useOperation("schedules", pageFields);
  const now = useResponseTime(query);
  const columns: Column<ScheduleInfo>[] = [
    { title: "Schedule", kind: "name", render: renderName },
    { title: "Tenant", render: (schedule) => <Tenant id={schedule.tenantId} /> },
    { title: "Timing", render: renderTiming },
    { title: "Next tick", render: (schedule) => renderNextTick(schedule, now) },
    { title: "Last tick", kind: "fill", render: (schedule) => renderLastTick(schedule, now) },
    {
      title: "Actions",
      kind: "action",
      render: (schedule) => <ScheduleActions schedule={schedule} pageFields={pageFields} />,
    },
  ];
  return (
    <Panel
      title="Schedules"
      note={tenantId === undefined ? "of all tenants" : "of one tenant"}
      query={query}
      tools={<TenantInput label="Exact tenant id" />}
    >
      {(page) => (
        <PagedTable
          page={page}
          paging={paging}
          columns={columns}
          getKey={(schedule) => `${schedule.tenantId}\n${schedule.scheduleId}`}
          empty={tenantId === undefined ? "No tenant has a schedule." : "No schedule has exactly this tenant id."}
        />
      )}
    </Panel>
  );
}
