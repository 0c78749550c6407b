// The frame around every section of one pool: navigation, connection status, the slider, the drawer and dialogs.
import type { JSX } from "preact";
import { useEffect, useLayoutEffect, useMemo, useState } from "preact/hooks";
import { Link, selectExecution } from "./components.tsx";
import { Dialog } from "./dialog.tsx";
import type { Action } from "./dialog.tsx";
import { ExecutionDrawer } from "./execution-drawer.tsx";
import { FIND_ACTION } from "./find.tsx";
import { formatTime } from "./format.ts";
import { Header } from "./header.tsx";
import { useFocusRestoration, useKeyboardShortcuts } from "./keyboard.ts";
import { useQuery } from "./query.ts";
import { navigate, resetRoute } from "./route.ts";
import type { Route } from "./route.ts";
import { SECTIONS } from "./sections.ts";
import type { Section } from "./sections.ts";
import { createTimeAction, PastBanner, Slider } from "./slider.tsx";
import { fetchSnapshot, LIVE_INTERVAL_MS } from "./snapshot.ts";
import { RefreshContext, ViewContext } from "./view-context.ts";

const NOTICE_MS = 8_000;
const MODE_LABELS = {
  connecting: "Connecting…",
  live: "Live",
  stale: "No response",
  paused: "Updates paused",
  replaying: "Replaying…",
  past: "Back to now",
};

export interface FrameProps {
  readonly pool: string;
  readonly pools: readonly string[];
  readonly route: Route;
  readonly onSignOut: () => void;
}

function Navigation({ pool, pools, route, section }: FrameProps & { section: Section }): JSX.Element {
  useLayoutEffect(() => {
    document.title = `${section.title} · ${pool} · Leasehold`;
    document.querySelector("nav [aria-current]")!.scrollIntoView({ block: "nearest", inline: "center" });
    scrollTo(0, 0);
  }, [section]);
  const past = section.supportsPast ? { at: route.at, time: route.time } : {};
  return (
    <>
      <select
        aria-label="Pool"
        value={pool}
        onChange={({ currentTarget }) => navigate(resetRoute({ pool: currentTarget.value, section: route.section }))}
      >
        {pools.map((name) => (
          <option value={name}>{name}</option>
        ))}
      </select>
      <nav aria-label="Sections">
        {SECTIONS.map(({ id, title, supportsPast }) => (
          <Link
            to={resetRoute({ section: id, ...(supportsPast && past) })}
            aria-current={id === section.id ? "page" : undefined}
          >
            {title}
          </Link>
        ))}
      </nav>
    </>
  );
}

export function Frame(props: FrameProps): JSX.Element {
  const { pool, route, onSignOut } = props;
  const [isPaused, setPaused] = useState(false);
  const [dialog, setDialog] = useState<{ action: Action; key: symbol }>();
  const [notice, setNotice] = useState<{ message: string }>();
  const [refreshCount, setRefreshCount] = useState(0);
  const refresh = useMemo(() => ({ isPaused, refreshCount }), [isPaused, refreshCount]);
  const section = SECTIONS.find(({ id }) => id === route.section) ?? SECTIONS[0]!;
  const at = (section.supportsPast && Number(route.at)) || undefined;
  const time = at !== undefined && route.time !== undefined ? Number(route.time) : undefined;
  const status = useQuery([at, time], (signal) => fetchSnapshot(pool, [], { at, time }, signal), {
    intervalMs: LIVE_INTERVAL_MS,
    isPast: at !== undefined,
    refresh,
  });
  const { data: snapshot, error, isStale, isLoading, receivedAt } = status;
  const clockOffsetMs = snapshot?.isPast === false ? snapshot.time - receivedAt! : 0;

  const isLive = at === undefined && !isPaused;
  const confirm = (action: Action): void => setDialog({ action, key: Symbol() });
  const toggleLive = (): void => {
    setPaused(isLive);
    navigate({ at: undefined, time: undefined });
  };
  const pickTime = (): void => {
    if (section.supportsPast) confirm(createTimeAction(pool, snapshot?.time ?? Date.now()));
  };
  useKeyboardShortcuts({
    "/": () => confirm(FIND_ACTION),
    t: pickTime,
    l: toggleLive,
    Escape: () => navigate(route.storyExecutionId === undefined ? { tenantId: undefined } : selectExecution()),
  });
  useFocusRestoration();
  useEffect(() => {
    const timer = setTimeout(() => setNotice(undefined), NOTICE_MS);
    return () => clearTimeout(timer);
  }, [notice]);

  const getMode = (): keyof typeof MODE_LABELS => {
    if (at !== undefined) return isLoading ? "replaying" : "past";
    if (isPaused) return "paused";
    return error || isStale ? "stale" : isLoading ? "connecting" : "live";
  };
  const mode = getMode();
  return (
    <RefreshContext.Provider value={refresh}>
      <ViewContext.Provider value={{ pool, route, at, time, info: snapshot?.info, clockOffsetMs, confirm }}>
        <div class={`frame is-${mode}`}>
          <div class="chrome">
            <Header onSignOut={onSignOut}>
              <Navigation {...props} section={section} />
              <button
                class="mode"
                aria-keyshortcuts="l"
                title={isLive ? "Pause updates (L)" : "Follow the pool (L)"}
                onClick={toggleLive}
              >
                {MODE_LABELS[mode]}
              </button>
              <button class="find" aria-keyshortcuts="/" onClick={() => confirm(FIND_ACTION)}>
                Find <kbd aria-hidden="true">/</kbd>
              </button>
            </Header>
            {section.supportsPast && snapshot && <Slider snapshot={snapshot} at={at} onPickTime={pickTime} />}
          </div>
          {(error || isStale) && (
            <p class="banner is-bad" role="alert">
              {snapshot ? `This is not up to date since ${formatTime(receivedAt!)}` : "This cannot be shown"}:{" "}
              <bdi>{error?.message ?? "the controller does not respond"}</bdi>. Trying again.
            </p>
          )}
          {snapshot?.isPast && !isLoading && <PastBanner snapshot={snapshot} requestedTime={time} />}
          {snapshot?.info.isPaused && <p class="banner">The pool is paused, so no execution is granted.</p>}
          <div class="workspace">
            <main tabIndex={-1}>
              <section.Component />
            </main>
            <ExecutionDrawer />
          </div>
          {dialog && (
            <Dialog
              key={dialog.key}
              action={dialog.action}
              onClose={() => setDialog(undefined)}
              onResult={(message) => {
                setNotice({ message });
                setRefreshCount((count) => count + 1);
              }}
            />
          )}
          <div class="notice" role="status">
            {notice && <p>{notice.message}</p>}
          </div>
        </div>
      </ViewContext.Provider>
    </RefreshContext.Provider>
  );
}
