// The page's route, kept in the URL fragment so that it survives a reload, works with Back and can be shared.
import { useLayoutEffect, useState } from "preact/hooks";
import { formatQuery } from "./api.ts";

/** `pool`, `section`, `at`, `time` and the open execution belong to the frame. Each section defines its other fields. */
export type Route = Readonly<Record<string, string | undefined>>;

/** Browsers rate-limit `replaceState`, and a dragged slider would exceed that limit. */
const REPLACE_DELAY_MS = 200;
/** The route of a tab that shows the sign-in form. It is in local storage, because a link may open in another tab. */
const PENDING_ROUTE_KEY = "leasehold.pendingRoute";
const PENDING_ROUTE_TTL_MS = 15 * 60_000;

let currentRoute: Route = {};
let replaceTimer: number | undefined;
const listeners = new Set<(route: Route) => void>();

function setRoute(route: Route): void {
  clearTimeout(replaceTimer);
  replaceTimer = undefined;
  currentRoute = route;
  for (const listener of listeners) listener(route);
}

export const getRoute = (): Route => currentRoute;
export const formatHref = (change: Route): string => `#${formatQuery({ ...currentRoute, ...change })}`;
const replaceAddress = (): void => history.replaceState(null, "", formatHref({}));

/** Merges `change` into the route. An undefined value removes its field. */
export function navigate(change: Route, { shouldReplace = false } = {}): void {
  if (formatHref(change) === formatHref({})) return;
  if (replaceTimer !== undefined && !shouldReplace) replaceAddress();
  setRoute({ ...currentRoute, ...change });
  if (shouldReplace) replaceTimer = window.setTimeout(replaceAddress, REPLACE_DELAY_MS);
  else history.pushState(null, "", formatHref({}));
}

/** Returns a change that sets `fields` and removes every other field except the pool. */
export function resetRoute(fields: Route): Route {
  const removed = Object.fromEntries(Object.keys(currentRoute).map((name) => [name, undefined]));
  return { ...removed, pool: currentRoute.pool, ...fields };
}

export function savePendingRoute(route: Route): void {
  if (route.pool === undefined) return;
  localStorage.setItem(PENDING_ROUTE_KEY, JSON.stringify({ route, expiresAt: Date.now() + PENDING_ROUTE_TTL_MS }));
}

export function takePendingRoute(): Route | undefined {
  const pending = JSON.parse(localStorage.getItem(PENDING_ROUTE_KEY) ?? "null") as {
    route: Route;
    expiresAt: number;
  } | null;
  localStorage.removeItem(PENDING_ROUTE_KEY);
  return pending !== null && pending.expiresAt > Date.now() ? pending.route : undefined;
}

/** Reads the route from the address. Removes the token of a sign-in link from the address, and returns it. */
export function loadRoute(): string | undefined {
  const fields = [...new URLSearchParams(location.hash.slice(1))].filter(([, value]) => value !== "");
  const { token, ...route } = Object.fromEntries(fields);
  if (token === undefined) {
    setRoute(route);
    return undefined;
  }
  const pendingRoute = takePendingRoute();
  setRoute([route, currentRoute, pendingRoute].find((each) => each?.pool !== undefined) ?? route);
  replaceAddress();
  return token;
}

export function useRoute(): Route {
  const [, setState] = useState(currentRoute);
  useLayoutEffect(() => {
    listeners.add(setState);
    return () => void listeners.delete(setState);
  }, []);
  return currentRoute;
}
