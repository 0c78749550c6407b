// One ring: the tenant at the top gets the next free member of the ring's kind.
import type { JSX } from "preact";
import { useRef } from "preact/hooks";
import { ROTATION_LIMITS } from "../../../protocol/limits.ts";
import type { Rotation } from "../../../protocol/results.ts";
import { getColorClass } from "./colors.ts";
import { Badge, Id, Link, selectTenant, Tenant } from "./components.tsx";
import { BLOCK_REASON_LABELS, formatCompactCount, formatCount, formatQuantity } from "./format.ts";
import { Panel } from "./panel.tsx";
import type { Query } from "./query.ts";
import { navigate } from "./route.ts";
import type { LoadedSnapshot } from "./snapshot.ts";

const MAX_DRAWN = 7;

type RingSnapshot = LoadedSnapshot<"rotation">;

function formatKind({ memberCount, pipelines, pipelineCount }: Rotation["rings"][number]): string {
  if (memberCount === 0) return "Work without a member";
  const more = pipelineCount > pipelines.length ? ` and ${formatCount(pipelineCount - pipelines.length)} more` : "";
  return `${formatQuantity(memberCount, "member")} for ${pipelines.join(", ") || "any pipeline"}${more}`;
}

function RingSelects({ snapshot: { rotation, request } }: { snapshot: RingSnapshot }): JSX.Element {
  const { poolKey, poolKeys, kindId, rings } = rotation;
  const hasKeys = poolKeys.length > 1 || poolKey !== null;
  return (
    <div class="ring-selects">
      {hasKeys && (
        <select
          aria-label="Pool key"
          value={poolKey ?? ""}
          onChange={({ currentTarget }) => navigate({ poolKey: currentTarget.value || undefined, kindId: undefined })}
        >
          {[...new Set([...poolKeys, poolKey])].map((key) => (
            <option value={key ?? ""}>{key === null ? "No pool key" : `Key ${key}`}</option>
          ))}
          {!poolKeys.includes(null) && request.poolKey !== undefined && (
            <option value="">The first key with work</option>
          )}
        </select>
      )}
      {(rings.length > 1 || request.kindId !== undefined) && (
        <select
          aria-label="Kind of member"
          value={kindId ?? request.kindId}
          onChange={({ currentTarget }) => navigate({ kindId: currentTarget.value || undefined })}
        >
          {rings.map((ring) => (
            <option value={ring.kindId}>{formatKind(ring)}</option>
          ))}
          {kindId === null && <option value={request.kindId}>A ring without work</option>}
          {rings.length === 0 && <option value="">The first ring with work</option>}
        </select>
      )}
    </div>
  );
}

function formatCaption({ rotation: { inRing, braked, seats }, info }: RingSnapshot): string {
  if (inRing === 0) return braked > 0 ? "Nobody may run" : "Nobody waits";
  if (seats[0]!.blockedBy === "no_member") return "No member takes this work";
  return info.isPaused ? "Paused; then" : "Next turn";
}

function RingDiagram({ snapshot }: { snapshot: RingSnapshot }): JSX.Element {
  const { seats, inRing } = snapshot.rotation;
  const drawn = seats.slice(0, Math.min(inRing, MAX_DRAWN));
  const next = drawn[0]?.blockedBy === "no_member" ? undefined : drawn[0];
  const step = 360 / (drawn.length + (inRing > drawn.length ? 1 : 0));

  // Each tenant must rotate the shorter way to its new position, so its angle continues from the previous one.
  const angles = useRef(new Map<string, number>());
  angles.current = new Map(
    drawn.map(({ tenantId }, index) => {
      const revolutions = Math.round(((angles.current.get(tenantId) ?? index * step) - index * step - 1) / 360);
      return [tenantId, index * step + revolutions * 360];
    }),
  );

  return (
    <div class={`ring ${drawn.length >= 5 ? "is-full" : ""}`} data-tenant-count={drawn.length}>
      <div class="centre" data-next={next?.tenantId}>
        <span class="note">{formatCaption(snapshot)}</span>
        {next && (
          <strong>
            <Id value={next.tenantId} />
          </strong>
        )}
        {next && next.weight > 1 && snapshot.info.settings.scheduling === "round-robin" && (
          <span class="note">
            grant {formatCount(Math.min(next.grantsThisTurn + 1, next.weight))} of {formatCount(next.weight)}
          </span>
        )}
      </div>
      {drawn
        .toSorted((a, b) => (a.tenantId < b.tenantId ? -1 : 1))
        .map((entry) => (
          <Link
            key={entry.tenantId}
            class={`ring-tenant ${getColorClass(entry.tenantId)} ${entry === next ? "is-next" : ""}`}
            style={{ "--angle": `${angles.current.get(entry.tenantId)}deg` }}
            aria-label={`${entry.tenantId}: ${formatCount(entry.queued)} queued, ${formatQuantity(drawn.indexOf(entry), "tenant")} ahead`}
            to={selectTenant(entry.tenantId)}
          >
            <b>{formatCompactCount(entry.queued)}</b>
            <Id value={entry.tenantId} />
          </Link>
        ))}
      {inRing > drawn.length && (
        <span class="ring-tenant is-rest" style={{ "--angle": `${-step}deg` }}>
          <b>+{formatCompactCount(inRing - drawn.length)}</b>
        </span>
      )}
    </div>
  );
}

function BlockedTenants({ rotation: { seats, inRing, braked } }: { rotation: Rotation }): JSX.Element {
  const entries = seats.slice(Math.min(inRing, ROTATION_LIMITS.inRing));
  return (
    <ul class="rows" aria-label="Out of the ring">
      {entries.map(({ tenantId, queued, blockedBy }) => (
        <li key={tenantId}>
          <Tenant id={tenantId} />
          <span class="note">{formatCount(queued)} queued</span>
          <Badge kind="warning">{BLOCK_REASON_LABELS[blockedBy!]}</Badge>
        </li>
      ))}
      {braked > entries.length && <li class="note">and {formatCount(braked - entries.length)} more out of the ring</li>}
    </ul>
  );
}

function formatOtherRings({ poolKeys, rings, ringCount, kindId }: Rotation): string | false {
  if (rings.some((ring) => ring.memberCount === 0 && ring.kindId !== kindId))
    return "Other work has no member. Select it above.";
  if (ringCount > rings.length) return `Only ${rings.length} of ${formatCount(ringCount)} rings can be selected.`;
  return (ringCount > 1 || poolKeys.length > 1) && "Each pool key and each kind of member has its own ring.";
}

export function Ring({ query }: { query: Query<RingSnapshot> }): JSX.Element {
  const { data } = query;
  const order = data?.info.settings.scheduling === "fair-share" ? "by fair share" : "taking turns";
  const note = data && `${formatQuantity(data.rotation.inRing, "tenant")} ${order}`;
  return (
    <Panel title="Ring" note={note} query={query} partial={data && formatOtherRings(data.rotation)}>
      {(snapshot) => (
        <>
          <RingSelects snapshot={snapshot} />
          <RingDiagram snapshot={snapshot} />
          {snapshot.rotation.braked > 0 && <BlockedTenants rotation={snapshot.rotation} />}
        </>
      )}
    </Panel>
  );
}
