// One instance's state, with the actions that repair it.
import type { JSX } from "preact";
import type { Page, PausedInstance, StateEntry } from "../../../protocol/results.ts";
import { callOperation, getJson } from "./api.ts";
import { Badge, Id, Link, TenantScopedName, Text } from "./components.tsx";
import { ActionButton } from "./dialog.tsx";
import { formatQuantity } from "./format.ts";
import { Panel } from "./panel.tsx";
import { useQuery } from "./query.ts";
import { PagedTable, usePaging } from "./table.tsx";
import type { Column } from "./table.tsx";
import { useViewContext } from "./view-context.ts";
import { PauseButton } from "./pause-button.tsx";

/** A read of state makes a busy pool write a checkpoint. */
export const STATE_INTERVAL_MS = 10_000;
const PAGE_SIZE = 25;
const MAX_PREVIEW_CHARS = 200;

export interface InstanceRef {
  readonly tenantId: string;
  readonly instance: string;
}

/** Without `entry`, it adds one. */
function WriteButton({ tenantId, instance, entry }: InstanceRef & { entry?: StateEntry }): JSX.Element {
  const { pool } = useViewContext();
  return (
    <ActionButton
      label={entry ? "Edit" : "Add"}
      target={entry?.name ?? "a value"}
      action={{
        title: entry ? "Edit this value" : "Add a value",
        verb: "Write value",
        subject: <TenantScopedName tenantId={tenantId} name={instance} />,
        body: (
          <>
            <label>
              Name
              <input
                name="name"
                required
                readOnly={entry !== undefined}
                defaultValue={entry?.name}
                autocomplete="off"
              />
            </label>
            <label>
              Value
              <textarea name="value" class="code" rows={8} spellcheck={false} defaultValue={entry?.value} />
            </label>
            <p class="note">
              This replaces whatever the name has by then, so pause the instance first. It is rejected while an
              execution or a container has the instance.
              {entry?.value.includes("\r") && " The value’s carriage returns are written as line feeds."}
            </p>
          </>
        ),
        async run({ getField }) {
          const [name, value] = [getField("name"), getField("value")];
          if (value === entry?.value.replaceAll(/\r\n?/g, "\n")) return "Nothing changed: the value was not edited.";
          await callOperation(pool, "setState", { tenantId, instance, name, value });
          return "The value is written.";
        },
      }}
    />
  );
}

function DeleteButton({ tenantId, instance, name }: InstanceRef & { name: string }): JSX.Element {
  const { pool } = useViewContext();
  return (
    <ActionButton
      label="Delete"
      target={name}
      action={{
        title: "Delete this value?",
        verb: "Delete value",
        isDangerous: true,
        subject: <TenantScopedName tenantId={tenantId} name={instance} />,
        body: (
          <p>
            The instance’s next execution reads no value for <Text value={name} />.
          </p>
        ),
        async run() {
          await callOperation(pool, "setState", { tenantId, instance, name, value: null });
          return "The value is deleted.";
        },
      }}
    />
  );
}

function renderValue({ value }: StateEntry): JSX.Element {
  if (value === "") return <span class="note">an empty string</span>;
  const omittedCount = value.length - MAX_PREVIEW_CHARS;
  return (
    <span class="wrapped">
      <bdi class="code">{value.slice(0, MAX_PREVIEW_CHARS)}</bdi>
      {omittedCount > 0 && <span class="note"> … and {formatQuantity(omittedCount, "more character")}</span>}
    </span>
  );
}

export function InstanceState(ref: InstanceRef): JSX.Element {
  const { pool } = useViewContext();
  const paging = usePaging();
  const fields = { ...ref, limit: PAGE_SIZE, after: paging.after };
  const query = useQuery(
    [pool, fields],
    async (signal) => {
      const [page, pauses] = await Promise.all([
        getJson<Page<StateEntry>>(`v1/pools/${pool}/state`, fields, signal),
        getJson<Page<PausedInstance>>(`v1/pools/${pool}/pausedInstances`, ref, signal),
      ]);
      return { page, isPaused: pauses.entries.length > 0 };
    },
    { intervalMs: STATE_INTERVAL_MS },
  );
  const columns: Column<StateEntry>[] = [
    { title: "Name", kind: "name", render: ({ name }) => <Id value={name} /> },
    { title: "Value", kind: "fill", render: renderValue },
    {
      title: "Actions",
      kind: "action",
      render: (entry) => (
        <>
          <WriteButton {...ref} entry={entry} />
          <DeleteButton {...ref} name={entry.name} />
        </>
      ),
    },
  ];
  return (
    <>
      <p>
        <Link class="link" to={{ instance: undefined }}>
          ← The instances of this tenant
        </Link>
      </p>
      <Panel
        title="State"
        note={
          <span class="instance-name">
            <TenantScopedName tenantId={ref.tenantId} name={ref.instance} />{" "}
            {query.data?.isPaused && <Badge kind="warning">paused</Badge>}
          </span>
        }
        query={query}
        tools={
          query.data && (
            <span>
              <WriteButton {...ref} />
              <PauseButton target={ref} isPaused={query.data.isPaused} />
            </span>
          )
        }
      >
        {({ page }) => (
          <PagedTable
            page={page}
            paging={paging}
            columns={columns}
            getKey={({ name }) => name}
            empty="This instance has no state."
          />
        )}
      </Panel>
    </>
  );
}
