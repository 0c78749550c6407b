// The controllers that reply, and their faults.
import type { JSX } from "preact";
import type { ControllerReport, Fault } from "../../../protocol/controller-list.ts";
import { getJson } from "./api.ts";
import { Badge, Text } from "./components.tsx";
import { formatCount, formatDateTime } from "./format.ts";
import { Panel } from "./panel.tsx";
import { useQuery } from "./query.ts";
import { Table } from "./table.tsx";
import type { Column } from "./table.tsx";
import { useViewContext } from "./view-context.ts";

const INTERVAL_MS = 3_000;
/** A failed disk can give each of a thousand pools a fault. */
const MAX_SHOWN_FAULTS = 10;

function FaultItem({ fault: { kind, severity, pool, message, since } }: { fault: Fault }): JSX.Element {
  return (
    <li>
      <span class="line">
        <Badge kind={severity === "warning" ? "warning" : "bad"}>{severity}</Badge>
        <code>{kind}</code>
        <span class="note">
          {pool !== null && `in pool ${pool}, `}since {formatDateTime(since)}
        </span>
      </span>
      <bdi>{message}</bdi>
    </li>
  );
}

/** A controller of release 0.1.0 replies without `faults` and `isReady`. */
function renderProblems({ problem, faults }: Partial<ControllerReport>): JSX.Element {
  if (faults === undefined) return <bdi class="wrapped">{problem ?? "not reported by this release"}</bdi>;
  const isProblemListed = problem === null || faults.some(({ message }) => problem!.endsWith(message));
  if (faults.length === 0 && isProblemListed) return <span class="note">none</span>;
  return (
    <ul class="wrapped faults">
      {!isProblemListed && <li class="bad">{problem}</li>}
      {faults.slice(0, MAX_SHOWN_FAULTS).map((fault) => (
        <FaultItem fault={fault} />
      ))}
      {faults.length > MAX_SHOWN_FAULTS && (
        <li class="note">and {formatCount(faults.length - MAX_SHOWN_FAULTS)} more, of at most this severity</li>
      )}
    </ul>
  );
}

function renderStatus({ problem, isReady = problem === null }: Partial<ControllerReport>): JSX.Element {
  if (!isReady) return <Badge kind="bad">not ready</Badge>;
  return problem === null ? <Badge kind="good">ready</Badge> : <Badge kind="warning">needs attention</Badge>;
}

export function Controllers(): JSX.Element {
  const leaderId = useViewContext().info?.controllerId ?? null;
  const query = useQuery(
    "controllers",
    (signal) => getJson<{ controllers: ControllerReport[] }>("v1/controllers", {}, signal),
    { intervalMs: INTERVAL_MS },
  );
  const columns: Column<ControllerReport>[] = [
    {
      title: "Controller",
      render: ({ controllerId }) => (
        <span class="badges">
          <span class="code">
            <Text value={controllerId} />
          </span>
          {controllerId === leaderId && <Badge kind="next">leader of this pool</Badge>}
        </span>
      ),
    },
    { title: "Host", render: ({ host }) => <Text value={host} /> },
    { title: "Status", render: renderStatus },
    { title: "Pools led", kind: "number", render: ({ leads }) => formatCount(leads) },
    { title: "Pools followed", kind: "number", render: ({ follows }) => formatCount(follows) },
    { title: "Faults", kind: "fill", render: renderProblems },
  ];
  const isLeaderMissing = leaderId !== null && query.data?.controllers.every((each) => each.controllerId !== leaderId);
  return (
    <Panel
      title="Controllers"
      note="those that reply over the broker; one that is stopped or disconnected is not listed"
      query={query}
      partial={isLeaderMissing && `This pool’s last known leader, ${leaderId}, did not reply.`}
    >
      {({ controllers }) => (
        <Table
          rows={controllers}
          columns={columns}
          getKey={(each) => each.controllerId}
          empty="No controller replied."
        />
      )}
    </Panel>
  );
}
