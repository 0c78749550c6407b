// Pauses or resumes the pool, a tenant, an instance or a schedule.
import type { JSX } from "preact";
import type { Fields } from "../../../protocol/operations.ts";
import { callOperation } from "./api.ts";
import { TenantScopedName, Text } from "./components.tsx";
import { ActionButton } from "./dialog.tsx";
import { useViewContext } from "./view-context.ts";

const EFFECTS = {
  pool: {
    pause: "No execution is granted to any tenant. Running work continues, and submits are still accepted.",
    resume: "Executions are granted again. Tenants that have a pause of their own stay paused.",
  },
  tenant: {
    pause: "None of its executions is granted. Running work continues, and its submits are still accepted.",
    resume: "Its executions are granted again, unless the whole pool is paused.",
  },
  instance: {
    pause: "None of its executions is granted. Running work continues. Only an operator can resume it.",
    resume: "Its executions are granted again, unless its tenant or the pool is paused.",
  },
  schedule: {
    pause: "It does not tick. Executions that it has submitted still run. Only an operator can resume it.",
    resume: "It continues with its next tick. The ticks of the pause are not run.",
  },
};

export function PauseButton({ target, isPaused }: { target: Fields<"unpause">; isPaused: boolean }): JSX.Element {
  const { pool } = useViewContext();
  const { tenantId, instance, scheduleId } = target;
  const noun = (scheduleId && "schedule") || (instance && "instance") || (tenantId && "tenant") || "pool";
  const name = scheduleId ?? instance;
  const label = isPaused ? "Resume" : "Pause";
  return (
    <ActionButton
      label={noun === "pool" ? `${label} pool` : label}
      target={noun === "pool" ? pool : `${noun} ${name ?? tenantId}`}
      action={{
        title: `${label} this ${noun}?`,
        verb: `${label} ${noun}`,
        subject: name ? <TenantScopedName tenantId={tenantId!} name={name} /> : <Text value={tenantId ?? pool} />,
        body: (
          <>
            <p>{EFFECTS[noun][isPaused ? "resume" : "pause"]}</p>
            {!isPaused && (
              <label>
                Reason, for the ledger (optional)
                <input name="reason" maxLength={1024} autocomplete="off" />
              </label>
            )}
          </>
        ),
        async run({ getField }) {
          if (isPaused) await callOperation(pool, "unpause", target);
          else await callOperation(pool, "pause", { ...target, reason: getField("reason").trim() || undefined });
          return `The ${noun} is ${isPaused ? "resumed" : "paused"}.`;
        },
      }}
    />
  );
}
