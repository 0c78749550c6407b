// The labels that a process registers with.
import { hostname } from "node:os";
import { isJsonObject } from "../../protocol/json.ts";
import { createInputError } from "../rpc/arguments.ts";

/** `undefined` removes a default label. */
export type Labels = Readonly<Record<string, string | undefined>>;

/** Later sets override earlier ones. The controller checks the names, the values and the limits. */
export function mergeLabels(...sets: (Labels | undefined)[]): Labels {
  if (!sets.every((set) => set === undefined || isJsonObject(set)))
    throw createInputError("labels: must be an object whose values are strings");
  return Object.assign({}, ...sets) as Labels;
}

/** The entry points call it, and not `Member` or `Worker`, which must not depend on the machine in a simulation. */
export function addDefaultLabels<Settings extends { readonly labels?: Labels | undefined }>(
  settings: Settings,
): Settings {
  return { ...settings, labels: mergeLabels({ hostname: hostname(), pid: String(process.pid) }, settings.labels) };
}
