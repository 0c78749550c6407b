// The cancel, interrupt and retry actions of one execution.
import type { JSX } from "preact";
import type { ExecutionInfo } from "../../../protocol/results.ts";
import { callOperation } from "./api.ts";
import { TenantScopedName } from "./components.tsx";
import { ActionButton } from "./dialog.tsx";
import type { Action } from "./dialog.tsx";
import { useViewContext } from "./view-context.ts";

/** `attempts` and `run` pin an action to what the user saw, so that it cannot affect a successor. */
type Target = Pick<ExecutionInfo, "tenantId" | "executionId" | "status"> &
  Partial<Pick<ExecutionInfo, "attempts" | "run">>;
type ActionParts = Pick<Action, "body" | "run"> & { readonly label: string };

const RESULT_MESSAGES = {
  cancelled: "The execution was cancelled.",
  interrupted: "The interrupt was requested. The execution runs until its work stops or its lease expires.",
  retried: "The execution will run again.",
  already_leased: "Nothing changed: the execution is running by now. Interrupt it instead.",
  already_finished: "Nothing changed: the execution had finished.",
  already_interrupted: "Nothing changed: the execution is already being cancelled.",
  not_leased: "Nothing changed: that attempt is no longer running.",
  not_failed: "Nothing changed: the execution has been retried already.",
  not_found: "Nothing changed: there is no such execution.",
};

function createActionParts(pool: string, { tenantId, executionId, status, attempts, run }: Target): ActionParts {
  const ref = { tenantId, executionId };
  if (status === "failed" || status === "cancelled")
    return {
      label: "Retry",
      body: <p>It joins the queue again under the same id, with its retries restored.</p>,
      run: async () => RESULT_MESSAGES[await callOperation(pool, "retry", { ...ref, run })],
    };
  if (status !== "leased")
    return {
      label: "Cancel",
      body: <p>It does not run, nor do any children that it waits for. You can retry it later.</p>,
      run: async () => RESULT_MESSAGES[await callOperation(pool, "cancel", ref)],
    };
  return {
    label: "Interrupt",
    body: (
      <>
        <p>This aborts the signal of attempt {attempts}. The work decides when it stops.</p>
        <label class="option">
          <input type="radio" name="outcome" value="cancel" defaultChecked />
          Cancel it, unless it still succeeds
        </label>
        <label class="option">
          <input type="radio" name="outcome" value="requeue" />
          Requeue it, without using a retry
        </label>
      </>
    ),
    async run({ getField }) {
      const requeue = getField("outcome") === "requeue";
      return RESULT_MESSAGES[await callOperation(pool, "interrupt", { ...ref, attempt: attempts, requeue })];
    },
  };
}

export function ExecutionAction({ target }: { target: Target }): JSX.Element | null {
  const { pool } = useViewContext();
  if (target.status === "completed") return null;
  const { label, ...parts } = createActionParts(pool, target);
  const action = {
    ...parts,
    title: `${label} this execution?`,
    verb: `${label} execution`,
    subject: <TenantScopedName tenantId={target.tenantId} name={target.executionId} />,
    isDangerous: true,
  };
  return <ActionButton label={label} target={target.executionId} action={action} />;
}
