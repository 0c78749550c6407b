// The states of a `PoolHost`.
import type { Rejection } from "../../../protocol/errors.ts";
import type { Loop } from "../loop/loop.ts";
import type { Term } from "./term.ts";

/** A `term` that its loop has left continues after the next load, unless another controller has been elected since. */
export type HostState =
  | { readonly name: "loading" }
  | { readonly name: "standby" }
  | { readonly name: "leader"; readonly term: Term; readonly loop: Loop }
  /** The loop has thrown, or the projections were rebuilt. It is still reported as the leader. */
  | { readonly name: "reloading"; readonly term: Term }
  /** It loads again after a backoff. */
  | { readonly name: "faulted"; readonly fault: Rejection; readonly term: Term | undefined }
  | { readonly name: "halted"; readonly fault: Rejection }
  /** It executes the pool's deletion, or waits for the controller that does. It is reported as loading. */
  | { readonly name: "deleting" };

export function getTerm(state: HostState): Term | undefined {
  return "term" in state ? state.term : undefined;
}
