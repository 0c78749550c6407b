// Keeps the rows of a live table in position while the user aims at one, so that a click cannot hit another row.
import type { HTMLAttributes } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";

/** How long rows stay in position after the pointer last moved over them. Over an action there is no limit. */
const HOLD_MS = 2_000;

const findRow = ({ target }: Event): Element | null => (target as Element).closest("tr");

/** Returns the rows to show, and the attributes for the element around the table. */
export function useRowHold<Row>(rows: readonly Row[]): [readonly Row[], HTMLAttributes<HTMLDivElement>] {
  const [heldRows, setHeldRows] = useState<readonly Row[]>();
  const container = useRef<HTMLDivElement>(null);
  const timer = useRef<number | undefined>(undefined);
  const aimedRow = useRef<Element | null>(null);
  const release = (): void => {
    clearTimeout(timer.current);
    aimedRow.current = null;
    setHeldRows(undefined);
  };
  const hold = (event: PointerEvent): void => {
    const isMouse = event.pointerType === "mouse";
    if (event.type === "pointermove" || !isMouse) aimedRow.current = findRow(event);
    clearTimeout(timer.current);
    setHeldRows(heldRows ?? rows);
    if (!isMouse || (event.target as Element).closest(".action") === null)
      timer.current = window.setTimeout(release, HOLD_MS);
  };
  // A banner can still move the whole table. A click on a row that the pointer did not move to is ignored.
  const checkClick = (event: MouseEvent): void => {
    const isMisdirected = event.detail > 0 && (aimedRow.current ?? findRow(event)) !== findRow(event);
    aimedRow.current = null;
    if (!isMisdirected) return release();
    event.preventDefault();
    event.stopPropagation();
  };

  useLayoutEffect(() => {
    if (heldRows === undefined) return undefined;
    const panels = [...document.querySelectorAll<HTMLElement>("main .panel")];
    const earlierPanels = panels.slice(0, panels.indexOf(container.current!.closest(".panel")!));
    for (const panel of earlierPanels) panel.style.height = `${panel.getBoundingClientRect().height}px`;
    const listeners = new AbortController();
    for (const type of ["keydown", "popstate"]) addEventListener(type, release, { signal: listeners.signal });
    return () => {
      listeners.abort();
      for (const panel of earlierPanels) panel.style.height = "";
    };
  }, [heldRows]);

  return [
    heldRows ?? rows,
    {
      ref: container,
      onPointerMove: hold,
      onPointerDown: hold,
      onPointerLeave: ({ pointerType }) => pointerType === "mouse" && release(),
      onWheel: release,
      onClickCapture: checkClick,
    },
  ];
}
