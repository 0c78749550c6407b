// The page's entry point: sign-in and pool selection.
import { options, render } from "preact";
import type { JSX, TargetedSubmitEvent } from "preact";
import { useEffect, useLayoutEffect, useState } from "preact/hooks";
import { getJson, getStoredToken, storeToken } from "./api.ts";
import { escapeTextNodes } from "./escape-text.ts";
import { Frame } from "./frame.tsx";
import { useQuery } from "./query.ts";
import { Header } from "./header.tsx";
import { Empty } from "./components.tsx";
import { loadRoute, navigate, resetRoute, savePendingRoute, takePendingRoute, useRoute } from "./route.ts";

const POOLS_INTERVAL_MS = 3_000;

function SignIn({ problem, onToken }: { problem: string | undefined; onToken: (token: string) => void }): JSX.Element {
  const route = useRoute();
  useEffect(() => savePendingRoute(route), [route]);
  const submit = (event: TargetedSubmitEvent<HTMLFormElement>): void => {
    event.preventDefault();
    takePendingRoute();
    onToken((new FormData(event.currentTarget).get("token") as string).trim());
  };
  return (
    <>
      <Header />
      <form class="panel sign-in" onSubmit={submit}>
        <h2>Sign in</h2>
        <p>
          Open the link that <code>leasehold dashboard</code> prints, or paste the operators’ token. It is in{" "}
          <code>http-token</code>, in the controller’s data directory.
        </p>
        <label>
          Token
          <input name="token" type="password" required autofocus autocomplete="off" />
        </label>
        {problem && (
          <p class="bad" role="alert">
            Not signed in: {problem}.
          </p>
        )}
        <button class="primary">Sign in</button>
      </form>
    </>
  );
}

interface MissingPoolProps {
  readonly pool: string | undefined;
  readonly pools: readonly string[];
  readonly onSelect: (pool: string) => void;
}

function MissingPool({ pool, pools, onSelect }: MissingPoolProps): JSX.Element {
  if (pool === undefined)
    return (
      <>
        There is no pool yet. <code>leasehold pool set etl</code> makes one.
      </>
    );
  return (
    <>
      There is no pool <code>{pool}</code>. It may have been deleted.
      {pools.map((name) => (
        <>
          {" "}
          <button onClick={() => onSelect(name)}>Show {name}</button>
        </>
      ))}
    </>
  );
}

function Pools({ onSignOut }: { onSignOut: (problem?: string) => void }): JSX.Element {
  const route = useRoute();
  const { data, error } = useQuery(null, (signal) => getJson<{ pools: string[] }>("v1/pools", {}, signal), {
    intervalMs: POOLS_INTERVAL_MS,
  });
  const pools = data?.pools ?? [];
  // A deleted pool is not replaced by another, which would get the operator's next action.
  const pool = pools.find((name) => name === (route.pool ?? name));
  useEffect(() => {
    if (error?.status === 401 || error?.status === 403) onSignOut(error.message);
  }, [error]);
  // Otherwise a new pool that sorts first would replace the selected one.
  useEffect(() => {
    if (pool !== undefined && pool !== route.pool) navigate({ pool }, { shouldReplace: true });
  }, [pool, route.pool]);

  if (pool !== undefined)
    return <Frame key={pool} pool={pool} pools={pools} route={route} onSignOut={() => onSignOut()} />;
  return (
    <>
      <Header onSignOut={() => onSignOut()} />
      <Empty>
        {error?.message ??
          (data ? (
            <MissingPool pool={route.pool} pools={pools} onSelect={(name) => navigate(resetRoute({ pool: name }))} />
          ) : (
            "Loading…"
          ))}
      </Empty>
    </>
  );
}

function App(): JSX.Element {
  const [{ token, problem }, setSession] = useState<{ token: string | null; problem?: string | undefined }>({
    token: getStoredToken(),
  });
  const switchToken = (next: string | null, reason?: string): void => {
    storeToken(next);
    setSession({ token: next, problem: reason });
  };
  // Opening a link in a tab that already has the page changes only the fragment.
  useLayoutEffect(() => {
    addEventListener("popstate", () => {
      const linkToken = loadRoute();
      if (linkToken !== undefined) switchToken(linkToken);
    });
  }, []);
  return token === null ? (
    <SignIn problem={problem} onToken={switchToken} />
  ) : (
    <Pools key={token} onSignOut={(reason) => switchToken(null, reason)} />
  );
}

options.vnode = escapeTextNodes;
storeToken(loadRoute() ?? getStoredToken());
render(<App />, document.body.appendChild(document.createElement("div")));
