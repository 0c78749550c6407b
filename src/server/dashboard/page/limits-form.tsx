// The dialog that edits one tenant's limits, or the defaults of all.
import type { JSX } from "preact";
import type { Fields } from "../../../protocol/operations.ts";
import type { PoolInfo } from "../../../protocol/results.ts";
import { callOperation } from "./api.ts";
import { Text } from "./components.tsx";
import { ActionButton } from "./dialog.tsx";
import { useViewContext } from "./view-context.ts";

type Limits = PoolInfo["tenantDefaults"];
type LimitChange = NonNullable<Fields<"configure">["tenantDefaults"]>;

const MEBIBYTE = 2 ** 20;
const NUMBER_INPUTS = [
  { name: "weight", label: "Weight", min: 1, step: 1 },
  { name: "maxConcurrent", label: "Max. concurrent leases", min: 0, step: 1 },
  { name: "maxQueued", label: "Max. backlog, in executions", min: 0, step: 1 },
  { name: "maxQueuedBytes", label: "Max. backlog, in MiB", min: 0, step: "any" },
  { name: "rateMax", label: "Rate limit: grants", min: 1, step: 1 },
  { name: "rateSeconds", label: "per seconds", min: 0.001, step: "any" },
] as const;

type FormValues = Record<(typeof NUMBER_INPUTS)[number]["name"] | "poolKeys", string>;

/** A limit that is absent or null is an empty string. */
function toFormValues(limits: Partial<Limits>): FormValues {
  const formatNumber = (value: number | null | undefined, unit = 1): string =>
    typeof value === "number" ? String(value / unit) : "";
  return {
    weight: formatNumber(limits.weight),
    maxConcurrent: formatNumber(limits.maxConcurrent),
    maxQueued: formatNumber(limits.maxQueued),
    maxQueuedBytes: formatNumber(limits.maxQueuedBytes, MEBIBYTE),
    rateMax: formatNumber(limits.rateLimit?.max),
    rateSeconds: formatNumber(limits.rateLimit?.perMs, 1_000),
    poolKeys: limits.poolKeys?.join("\n") ?? "",
  };
}

/** Has only the limits that the user has edited, so that it does not undo another operator's change to the others. */
function buildChange(initial: FormValues, getField: (name: keyof FormValues) => string): LimitChange {
  const isEdited = (name: keyof FormValues): boolean => getField(name) !== initial[name];
  const parseNumber = (name: keyof FormValues, unit = 1): number | null =>
    getField(name) === "" ? null : Math.round(Number(getField(name)) * unit);
  const change: LimitChange = {};
  for (const name of ["weight", "maxConcurrent", "maxQueued"] as const)
    if (isEdited(name)) change[name] = parseNumber(name);
  if (isEdited("maxQueuedBytes")) change.maxQueuedBytes = parseNumber("maxQueuedBytes", MEBIBYTE);
  if (isEdited("rateMax") || isEdited("rateSeconds")) {
    const [max, perMs] = [parseNumber("rateMax"), parseNumber("rateSeconds", 1_000)];
    if ((max === null) !== (perMs === null)) throw new Error("a rate limit needs both its grants and its seconds");
    change.rateLimit = max === null ? null : { max, perMs: perMs! };
  }
  if (isEdited("poolKeys")) change.poolKeys = getField("poolKeys").match(/[^\r\n]+/g);
  return change;
}

export interface LimitsButtonProps {
  readonly label: string;
  /** Without it, the button edits the pool's `tenantDefaults`. */
  readonly tenantId?: string;
  /** The values that the form starts with. */
  readonly limits: Partial<Limits>;
}

export function LimitsButton({ label, tenantId, limits }: LimitsButtonProps): JSX.Element {
  const { pool, info } = useViewContext();
  const initial = toFormValues(limits);
  const defaults = tenantId !== undefined && info !== undefined ? toFormValues(info.tenantDefaults) : undefined;
  const getPlaceholder = (name: keyof FormValues): string =>
    defaults === undefined ? "default" : `default: ${defaults[name].replaceAll("\n", ", ") || "none"}`;
  return (
    <ActionButton
      label={label}
      target={tenantId === undefined ? `of pool ${pool}` : `of tenant ${tenantId}`}
      action={{
        title: tenantId === undefined ? "Edit the default limits" : "Edit this tenant’s limits",
        verb: "Save limits",
        subject: tenantId !== undefined && <Text value={tenantId} />,
        body: (
          <>
            <div class="limit-inputs">
              {NUMBER_INPUTS.map(({ name, label: inputLabel, min, step }) => (
                <label>
                  {inputLabel}
                  <input
                    {...{ name, min, step }}
                    type="number"
                    defaultValue={initial[name]}
                    placeholder={getPlaceholder(name)}
                  />
                </label>
              ))}
            </div>
            <label>
              Pool keys that its tokens may name, one on each line
              <textarea
                name="poolKeys"
                rows={2}
                defaultValue={initial.poolKeys}
                placeholder={getPlaceholder("poolKeys")}
              />
            </label>
            <p class="note">
              An empty field uses the {tenantId === undefined ? "built-in" : "pool’s"} default. A lower limit cancels no
              work.
            </p>
          </>
        ),
        async run({ getField }) {
          const change = buildChange(initial, getField);
          if (Object.keys(change).length === 0) return "Nothing changed: no limit was edited.";
          const config = tenantId === undefined ? { tenantDefaults: change } : { tenants: { [tenantId]: change } };
          await callOperation(pool, "configure", config);
          return "The limits are saved.";
        },
      }}
    />
  );
}
