import { useLayoutEffect, useRef } from "preact/hooks";

/** Single-key shortcuts. They are disabled while an input has the focus or a dialog is open. */
export function useKeyboardShortcuts(actions: Record<string, () => void>): void {
  const latest = useRef(actions);
  latest.current = actions;
  useLayoutEffect(() => {
    const handleKeyDown = (event: KeyboardEvent): void => {
      const isInInput = (event.target as Element).closest("dialog, select, input:not([type=range])") !== null;
      const action = latest.current[event.key];
      if (action === undefined || isInInput || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      action();
    };
    addEventListener("keydown", handleKeyDown);
    return () => removeEventListener("keydown", handleKeyDown);
  }, []);
}

/** Returns a function that focuses what has the focus now or, if that has been removed, the nearest region around it. */
export function saveFocus(): () => void {
  const focused = document.activeElement === document.body ? null : (document.activeElement as HTMLElement | null);
  const candidates = [focused, focused?.closest<HTMLElement>(".panel, .drawer"), document.querySelector("main")];
  return () => candidates.find((each) => each?.checkVisibility())?.focus({ preventScroll: true });
}

/** A browser drops the focus from an element that moves or is removed. This restores it after each render. */
export function useFocusRestoration(): void {
  const restoreFocus = document.activeElement === document.body ? undefined : saveFocus();
  useLayoutEffect(() => {
    if (document.activeElement === document.body) restoreFocus?.();
  });
}
