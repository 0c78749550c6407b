// The details of one execution. The drawer covers nothing: it is beside the section, or replaces it on a narrow screen.
import type { ComponentChildren, JSX } from "preact";
import { useLayoutEffect, useMemo, useRef } from "preact/hooks";
import type { ExecutionInfo } from "../../../protocol/results.ts";
import { ExecutionAction } from "./actions.tsx";
import { Badge, Empty, Execution, Link, selectExecution, Tenant, Text } from "./components.tsx";
import type { ChildrenProps } from "./components.tsx";
import { Children } from "./execution-children.tsx";
import { DrawerSection, ErrorText, JsonText } from "./execution-content.tsx";
import { History } from "./execution-history.tsx";
import { Log } from "./execution-log.tsx";
import { explainStatus } from "./explain.tsx";
import { TenantSearch } from "./find.tsx";
import { formatDateTime, formatExecutionClass, formatTimeUntil } from "./format.ts";
import { saveFocus } from "./keyboard.ts";
import { QueryBadge, QueryResult } from "./panel.tsx";
import { useOperation } from "./query.ts";
import { navigate, resetRoute } from "./route.ts";
import { useSnapshot } from "./snapshot.ts";
import type { LoadedSnapshot } from "./snapshot.ts";
import { useViewContext } from "./view-context.ts";

function listFields(execution: ExecutionInfo, now: number): Record<string, ComponentChildren> {
  const { tenantId, instance, schedule, attempts, run, parentExecutionId, heldBehind, finishedAtUtc } = execution;
  const renderLink = (section: string, value: string, fields: object = {}): JSX.Element => (
    <Link class="link" to={resetRoute({ section, tenantId, ...fields })}>
      <Text value={value} />
    </Link>
  );
  return {
    Pipeline: execution.pipeline,
    Class: formatExecutionClass(execution.executionClass),
    Submitted: formatDateTime(execution.submittedAtUtc),
    Finished: finishedAtUtc && formatDateTime(finishedAtUtc),
    Attempts: `${attempts}${run > 1 ? `, in ${run} runs` : ""}`,
    Instance: instance && renderLink("state", instance, { instance }),
    Behind: heldBehind && <Execution tenantId={tenantId} id={heldBehind} />,
    Schedule: schedule && renderLink("schedules", schedule.scheduleId),
    "Pool key": execution.poolKey,
    Member: execution.leasedOnMemberId,
    "Lease left": execution.leaseExpiresAtUtc && formatTimeUntil(execution.leaseExpiresAtUtc, now),
    Parent: parentExecutionId && <Execution tenantId={tenantId} id={parentExecutionId} />,
  };
}

function Input({ execution: { tenantId, executionId } }: { execution: ExecutionInfo }): JSX.Element {
  const query = useOperation("input", { tenantId, executionId }, { intervalMs: null });
  return (
    <DrawerSection title="Input" query={query}>
      {({ input, isErased }) => (isErased ? <p class="note">It was removed.</p> : <JsonText value={input} />)}
    </DrawerSection>
  );
}

function Details({
  execution,
  snapshot,
}: {
  execution: ExecutionInfo;
  snapshot: LoadedSnapshot<"execution">;
}): JSX.Element {
  const { tenantId, status, error, lateError, progress, output, isErased, run, attempts } = execution;
  const explanation = explainStatus(execution, snapshot.time);
  // A retry continues the log and can replace the input, and an erasure removes what has been loaded.
  const contentKey = `${run} ${isErased}`;
  return (
    <div class="details">
      <p class="line">
        <Badge kind={status} />
        <Tenant id={tenantId} />
        <ExecutionAction target={execution} />
      </p>
      {explanation && (
        <p class={`callout ${execution.blockedBy || execution.interruption ? "is-warning" : ""}`}>{explanation}</p>
      )}
      {isErased && <p class="callout">An erasure or content retention has removed some or all of its content.</p>}
      <dl class="fields">
        {Object.entries(listFields(execution, snapshot.time)).map(
          ([name, value]) =>
            value !== null && (
              <>
                <dt>{name}</dt>
                <dd>{typeof value === "string" ? <bdi>{value}</bdi> : value}</dd>
              </>
            ),
        )}
      </dl>
      {Object.entries({
        [status === "failed" ? "Error" : "Last error"]: error && <ErrorText error={error} />,
        "Error after its lease": lateError && <ErrorText error={lateError} />,
        Progress: progress !== null && status !== "waiting" && <JsonText value={progress} />,
        Output: output !== null && <JsonText value={output} />,
      }).map(
        ([title, content]) =>
          content && (
            <section key={title} aria-label={title}>
              <h3>{title}</h3>
              {content}
            </section>
          ),
      )}
      {(execution.children !== null || run > 1) && <Children parent={execution} />}
      {attempts > 0 && <Log key={`log ${contentKey}`} execution={execution} />}
      <History key={`history ${contentKey} ${snapshot.request.at}`} execution={execution} snapshot={snapshot} />
      <Input key={`input ${contentKey}`} execution={execution} />
    </div>
  );
}

function DrawerHeader({ executionId, children }: ChildrenProps & { executionId: string }): JSX.Element {
  return (
    <header>
      <h2 class="code">
        <bdi>{executionId}</bdi>
      </h2>
      {children}
      <button aria-label="Close" onClick={() => navigate(selectExecution())}>
        ✕
      </button>
    </header>
  );
}

function ExecutionView({ tenantId, executionId }: { tenantId: string; executionId: string }): JSX.Element {
  const query = useSnapshot(["execution"], { storyTenantId: tenantId, storyExecutionId: executionId });
  return (
    <>
      <DrawerHeader executionId={executionId}>
        <QueryBadge query={query} />
      </DrawerHeader>
      <QueryResult query={query}>
        {(snapshot) =>
          snapshot.execution === null ? (
            <Empty>
              Tenant <Text value={tenantId} />{" "}
              {snapshot.isPast ? "had no such execution then" : "has no such execution"}
              {snapshot.start > 0 && ", or retention has removed it"}.
            </Empty>
          ) : (
            <Details execution={snapshot.execution} snapshot={snapshot} />
          )
        }
      </QueryResult>
    </>
  );
}

export function ExecutionDrawer(): JSX.Element | null {
  const { storyTenantId: tenantId, storyExecutionId: executionId, section } = useViewContext().route;
  const drawer = useRef<HTMLElement>(null);
  const isOpen = executionId !== undefined;
  // Saved during the render, while the section is still visible.
  const opener = useMemo(() => ({ restoreFocus: saveFocus(), scrollY, section }), [isOpen]);
  const restoreSection = useRef<(currentSection: string | undefined) => void>(undefined);
  useLayoutEffect(() => {
    restoreSection.current?.(section);
    restoreSection.current = undefined;
    if (!isOpen) return;
    const isSectionHidden = !document.querySelector("main")!.checkVisibility();
    if (isSectionHidden) scrollTo(0, 0);
    restoreSection.current = (currentSection) => {
      if (isSectionHidden && currentSection === opener.section) scrollTo(0, opener.scrollY);
      opener.restoreFocus();
    };
  }, [isOpen]);
  useLayoutEffect(() => {
    drawer.current?.focus({ preventScroll: true });
    drawer.current?.scrollTo(0, 0);
  }, [tenantId, executionId]);
  if (!isOpen) return null;
  return (
    <aside ref={drawer} class="drawer" aria-label="Execution" tabIndex={-1}>
      {tenantId === undefined ? (
        <>
          <DrawerHeader executionId={executionId} />
          <TenantSearch key={executionId} executionId={executionId} />
        </>
      ) : (
        <ExecutionView key={`${tenantId}\n${executionId}`} tenantId={tenantId} executionId={executionId} />
      )}
    </aside>
  );
}
