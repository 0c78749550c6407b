// Components that the panels share. User-supplied strings are in a `bdi`, so that right-to-left text does not reorder
// adjacent text.
import type { ComponentChildren, JSX } from "preact";
import type { WorkFilter } from "../types.ts";
import { getColorClass } from "./colors.ts";
import { formatHref, getRoute, navigate, resetRoute } from "./route.ts";
import type { Route } from "./route.ts";

export function selectExecution(tenantId?: string, executionId?: string): Route {
  return { storyTenantId: tenantId, storyExecutionId: executionId };
}

/** Opens one of the sections that support the past, at the position that the page shows. */
export function selectSection(section: string, fields: Route = {}): Route {
  const { at, time } = getRoute();
  return resetRoute({ section, at, time, ...fields });
}

export function selectTenant(tenantId?: string): Route {
  return selectSection("work", { tenantId });
}

export interface LinkProps extends ChildrenProps {
  /** The change to the route. */
  readonly to: Route;
  readonly class?: string | undefined;
  readonly style?: Record<string, string>;
  readonly title?: string;
  readonly "aria-label"?: string;
  readonly "aria-current"?: "page" | undefined;
}

export function Link({ to, ...attributes }: LinkProps): JSX.Element {
  const handleClick = (event: MouseEvent): void => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    navigate(to);
  };
  return <a {...attributes} href={formatHref(to)} onClick={handleClick} />;
}

export interface ChildrenProps {
  readonly children?: ComponentChildren;
}

export const Empty = ({ children }: ChildrenProps): JSX.Element => <p class="empty">{children}</p>;

export function Text({ value }: { value: string }): JSX.Element {
  return (
    <bdi class="text" title={value}>
      {value}
    </bdi>
  );
}

/** Names an execution, an instance or a schedule together with its tenant. */
export function TenantScopedName({ tenantId, name }: { tenantId: string; name: string }): JSX.Element {
  return (
    <>
      <Text value={name} /> <span class="note">of tenant</span> <Text value={tenantId} />
    </>
  );
}

export function Badge({ kind, children }: ChildrenProps & { kind: string }): JSX.Element {
  return <span class={`badge is-${kind}`}>{children ?? kind}</span>;
}

/** Truncates in the middle, because ids that were generated together differ at their ends. */
export function Id({ value }: { value: string }): JSX.Element {
  const [, start, end] = /^(.{5,})([ -~]{4})$/u.exec(value) ?? [];
  if (start === undefined) return <Text value={value} />;
  return (
    <bdi class="id" title={value}>
      <span class="text">{start}</span>
      {end}
    </bdi>
  );
}

export function Tenant({ id }: { id: string }): JSX.Element {
  return (
    <Link class={`tenant ${getColorClass(id)}`} aria-label={id} to={selectTenant(id)}>
      <Id value={id} />
    </Link>
  );
}

export function Execution({ tenantId, id }: { tenantId: string; id: string }): JSX.Element {
  return (
    <Link class="link code" aria-label={id} to={selectExecution(tenantId, id)}>
      <Id value={id} />
    </Link>
  );
}

export function FilterSummary({ filter }: { filter: WorkFilter }): JSX.Element {
  const { tenantId: tenant, pipeline, instance, parentExecutionId: parent } = filter;
  return (
    <span>
      {tenant === undefined && "all tenants"}
      {Object.entries({ tenant, pipeline, instance, parent }).map(
        ([name, value]) =>
          value !== undefined && (
            <>
              {name !== "tenant" && ", "}
              {name} <Text value={value} />
            </>
          ),
      )}
    </span>
  );
}

export function Choice<Value>(props: {
  label: string;
  options: Record<string, Value>;
  value: Value;
  onChoose: (value: Value) => void;
}): JSX.Element {
  return (
    <div class="choice" role="group" aria-label={props.label}>
      {Object.entries(props.options).map(([name, value]) => (
        <button aria-pressed={value === props.value} onClick={() => props.onChoose(value)}>
          {name}
        </button>
      ))}
    </div>
  );
}
