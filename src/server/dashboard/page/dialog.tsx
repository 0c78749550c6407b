// The modal dialog of every action and form. It stays open until the controller has responded, and shows a failure.
import type { ComponentChildren, JSX, TargetedSubmitEvent } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { ApiError } from "./api.ts";
import { saveFocus } from "./keyboard.ts";
import { useViewContext } from "./view-context.ts";

export interface ActionRun {
  /** Returns the value of the body's input with this `name`, or "" for an unchecked box. */
  readonly getField: (name: string) => string;
  /** Aborted when the user closes the dialog. */
  readonly signal: AbortSignal;
  readonly setProgress: (progress: ComponentChildren) => void;
}

export interface Action {
  readonly title: string;
  /** The label of the submit button. */
  readonly verb: string;
  /** What the action applies to. */
  readonly subject?: ComponentChildren;
  /** Its effect, and any inputs. */
  readonly body: ComponentChildren;
  /** Focuses "Back" and colors the submit button red. */
  readonly isDangerous?: boolean;
  /** Resolves with a message that states the result, after which every query reloads. */
  readonly run: (run: ActionRun) => Promise<string | void> | void;
}

function formatActionError(error: Error): string {
  const isOutcomeUnknown = error instanceof ApiError && (error.status === 0 || error.status >= 500);
  return isOutcomeUnknown
    ? `Not confirmed: ${error.message}. The request may still take effect.`
    : `Failed: ${error.message}`;
}

export interface DialogProps {
  readonly action: Action;
  readonly onClose: () => void;
  /** Also called if the result arrives after the dialog was closed. */
  readonly onResult: (message: string) => void;
}

export function Dialog({ action, onClose, onResult }: DialogProps): JSX.Element {
  const { title, verb, subject, body, isDangerous, run } = action;
  const dialog = useRef<HTMLDialogElement>(null);
  const [closed] = useState(() => new AbortController());
  const [progress, setProgress] = useState<ComponentChildren>();
  const [problem, setProblem] = useState<string>();
  const isPending = progress !== undefined;
  const [restoreFocus] = useState(saveFocus);
  useLayoutEffect(() => {
    dialog.current!.showModal();
    // Back to another pool unmounts the dialog, which must stop its action as closing does.
    return () => closed.abort();
  }, []);
  // The native `close` event is asynchronous, and could close the next dialog if a shortcut has opened one meanwhile.
  const close = (): void => {
    if (closed.signal.aborted) return;
    closed.abort();
    dialog.current?.close();
    restoreFocus();
    onClose();
  };
  const submit = async (event: TargetedSubmitEvent<HTMLFormElement>): Promise<void> => {
    event.preventDefault();
    if (isPending) return;
    const form = new FormData(event.currentTarget);
    const getField = (name: string): string => (form.get(name) as string | null) ?? "";
    setProblem(undefined);
    setProgress("Waiting for the controller…");
    try {
      const message = await run({ getField, signal: closed.signal, setProgress });
      close();
      if (message !== undefined) onResult(message);
    } catch (error) {
      setProgress(undefined);
      (closed.signal.aborted ? onResult : setProblem)(formatActionError(error as Error));
    }
  };
  return (
    <dialog ref={dialog} aria-label={title} onCancel={close} onClose={close}>
      <form onSubmit={(event) => void submit(event)}>
        <h2>{title}</h2>
        {subject && <p class="subject">{subject}</p>}
        {body}
        {isPending && (
          <div class="note" role="status">
            {progress}
          </div>
        )}
        {problem && (
          <p class="bad" role="alert">
            {problem}
          </p>
        )}
        <footer>
          <button type="button" autofocus={isDangerous} onClick={close}>
            {isPending ? "Close" : "Back"}
          </button>
          <button class={isDangerous ? "danger" : "primary"} aria-disabled={isPending}>
            {verb}
          </button>
        </footer>
      </form>
    </dialog>
  );
}

export interface ActionButtonProps {
  readonly label: string;
  /** Completes the button's accessible name, as in "Cancel e1". */
  readonly target: string;
  readonly action: Action;
}

/** Renders nothing at a past position, where it would act on a current state that the page does not show. */
export function ActionButton({ label, target, action }: ActionButtonProps): JSX.Element | null {
  const { at, confirm } = useViewContext();
  if (at !== undefined) return null;
  return (
    <button class="act" aria-label={`${label} ${target}`} onClick={() => confirm(action)}>
      {label}
    </button>
  );
}
