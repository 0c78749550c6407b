import type { JSX } from "preact";
import { useLayoutEffect, useState } from "preact/hooks";
import type { ChildrenProps } from "./components.tsx";

const THEME_KEY = "leasehold.theme";

/** Follows the system theme until the user selects the other one. */
function ThemeButton(): JSX.Element {
  const [selectedTheme, setSelectedTheme] = useState(() => localStorage.getItem(THEME_KEY));
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const other = (selectedTheme ?? systemTheme) === "dark" ? "light" : "dark";
  useLayoutEffect(() => {
    document.documentElement.style.colorScheme = selectedTheme ?? "";
    if (selectedTheme === null) localStorage.removeItem(THEME_KEY);
    else localStorage.setItem(THEME_KEY, selectedTheme);
  }, [selectedTheme]);
  return (
    <button
      class="theme"
      aria-label={`Use the ${other} theme`}
      title={`Use the ${other} theme`}
      onClick={() => setSelectedTheme(other === systemTheme ? null : other)}
    />
  );
}

export function Header({ children, onSignOut }: ChildrenProps & { onSignOut?: () => void }): JSX.Element {
  return (
    <header class="top">
      <h1>
        <img src="dashboard/icon.svg" alt="" width={26} height={26} />
        Leasehold
      </h1>
      {children ?? <span class="spacer" />}
      <ThemeButton />
      {onSignOut && <button onClick={onSignOut}>Sign out</button>}
    </header>
  );
}
