// Finding a tenant or an execution by its id.
import type { JSX } from "preact";
import { useLayoutEffect } from "preact/hooks";
import type { ExecutionSearch } from "../types.ts";
import { getJson } from "./api.ts";
import { Empty, Link, selectExecution, selectTenant, Text } from "./components.tsx";
import type { Action } from "./dialog.tsx";
import { QueryResult } from "./panel.tsx";
import { useQuery } from "./query.ts";
import { navigate } from "./route.ts";
import { useViewContext } from "./view-context.ts";

/** Removes what a paste adds around an id. Whitespace is kept if the id is in double quotes. */
export function parseTypedId(text: string): string | undefined {
  const trimmed = text.trim();
  return (/^"(\s.*|.*\s)"$/s.exec(trimmed)?.[1] ?? trimmed) || undefined;
}

export const formatTypedId = (id = ""): string => (/^\s|\s$/.test(id) ? `"${id}"` : id);

export const FIND_ACTION: Action = {
  title: "Find",
  verb: "Show",
  body: (
    <>
      <label>
        Execution
        <input name="execution" autocomplete="off" spellcheck={false} />
      </label>
      <label>
        Tenant
        <input name="tenant" autocomplete="off" spellcheck={false} />
      </label>
      <p class="note">Either id is enough. A tenant alone shows its work.</p>
    </>
  ),
  run({ getField }) {
    const [tenantId, executionId] = [parseTypedId(getField("tenant")), parseTypedId(getField("execution"))];
    if ((tenantId ?? executionId) === undefined) throw new Error("enter an execution id or a tenant id");
    navigate(executionId === undefined ? selectTenant(tenantId) : selectExecution(tenantId, executionId));
  },
};

/** Opens the execution if only one tenant has the id, and otherwise lists the tenants. */
export function TenantSearch({ executionId }: { executionId: string }): JSX.Element {
  const { pool } = useViewContext();
  const query = useQuery(
    executionId,
    (signal) => getJson<ExecutionSearch>(`dashboard/pools/${pool}/search`, { executionId }, signal),
    {
      intervalMs: null,
    },
  );
  useLayoutEffect(() => {
    const { tenantIds, isComplete } = query.data ?? {};
    if (isComplete && tenantIds!.length === 1) navigate({ storyTenantId: tenantIds![0] }, { shouldReplace: true });
  }, [query.data]);
  return (
    <QueryResult query={query}>
      {({ tenantIds, isComplete }) => (
        <>
          {tenantIds.length === 0 && isComplete && <Empty>No tenant has an execution with this id.</Empty>}
          {tenantIds.length > 0 && <p class="note">These tenants have an execution with this id:</p>}
          <ul class="matches">
            {tenantIds.map((tenantId) => (
              <li>
                <Link class="link" to={selectExecution(tenantId, executionId)}>
                  <Text value={tenantId} />
                </Link>
              </li>
            ))}
          </ul>
          {!isComplete && (
            <p class="note">The search is incomplete. To look in one tenant, enter its id in Find too.</p>
          )}
        </>
      )}
    </QueryResult>
  );
}
