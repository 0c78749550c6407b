// What the frame provides to every section.
import { createContext } from "preact";
import { useContext } from "preact/hooks";
import type { PoolInfo } from "../../../protocol/results.ts";
import type { Action } from "./dialog.tsx";
import type { Route } from "./route.ts";

export interface ViewState {
  readonly pool: string;
  readonly route: Route;
  /** The selected past position. It is undefined in a section without `supportsPast`. */
  readonly at: number | undefined;
  /** With `at`: the selected time, if it is not that of the event. */
  readonly time: number | undefined;
  /** The pool at `at`. It is undefined until the first response, and sections are shown without it too. */
  readonly info: PoolInfo | undefined;
  /** How far the controller's clock is ahead of the browser's. It is 0 until there is a response for the present. */
  readonly clockOffsetMs: number;
  /** Opens the action dialog. */
  readonly confirm: (action: Action) => void;
}

export interface RefreshState {
  readonly isPaused: boolean;
  /** Incremented after each action, which reloads every query. */
  readonly refreshCount: number;
}

export const ViewContext = createContext<ViewState | undefined>(undefined);
export const RefreshContext = createContext<RefreshState>({ isPaused: false, refreshCount: 0 });

export function useViewContext(): ViewState {
  return useContext(ViewContext)!;
}
