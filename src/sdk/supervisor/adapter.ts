// Loads and validates the user's module.
import { fileURLToPath } from "node:url";
import { toFailure } from "../member/failure.ts";
import type { ContainerLease, ExecutionLease, Participant } from "../member/lease.ts";
import type { MemberSettings } from "../member/member.ts";
import type { WorkerSettings } from "../worker/worker.ts";
import { createInputError } from "../rpc/arguments.ts";

/** A module's default export, or its return value. `work` and `run` are run in separate processes. */
export interface Adapter<Input = unknown, Metadata = unknown>
  extends
    Partial<Pick<MemberSettings<Input>, "work" | "slots" | "maxBatchSize" | "maxBatchMs" | "pipelines" | "labels">>,
    Partial<Pick<WorkerSettings<Metadata>, "run" | "capacity" | "stopTimeoutMs">> {
  readonly participants?: readonly Participant<ExecutionLease<Input> | ContainerLease<Metadata>>[] | undefined;
}

export type AdapterFactory<Values = unknown> = (startupValues: Values) => Adapter | Promise<Adapter>;

function findShapeProblem(adapter: Adapter | undefined): string | undefined {
  if (adapter?.work === undefined && adapter?.run === undefined) {
    return "its default export must be { work } or { run }, or a function that returns one";
  }
  const name = (["work", "run"] as const).find((each) => !["undefined", "function"].includes(typeof adapter[each]));
  if (name !== undefined) return `${name} must be a function`;
  const { participants = [] } = adapter;
  const isValid =
    Array.isArray(participants) && participants.every((each) => typeof each === "object" && each !== null);
  return isValid ? undefined : "participants must be an array of { name, enter, leave }";
}

const NEEDS_COMPILING = /^ERR_(UNKNOWN_FILE_EXTENSION|UNSUPPORTED_(TYPESCRIPT_SYNTAX|NODE_MODULES_TYPE_STRIPPING))$/;

export async function loadAdapter(moduleUrl: string, values: unknown): Promise<Adapter> {
  let problem: string | undefined;
  try {
    const { default: exported } = (await import(moduleUrl)) as { default?: Adapter | AdapterFactory };
    const adapter = typeof exported === "function" ? await exported(values) : exported;
    problem = findShapeProblem(adapter);
    if (problem === undefined) return adapter!;
  } catch (thrown) {
    // The caller redacts the whole message.
    const { code, message, stack = "" } = toFailure(thrown, undefined, String);
    const location = /^ +at (?:.*\()?((?:file:)?\/.*?)\)?$/m.exec(stack)?.[1];
    problem = `${thrown instanceof Error ? `${thrown.name}: ` : ""}${message}${location === undefined ? "" : ` (at ${location})`}`;
    if (NEEDS_COMPILING.test(code)) problem += "; compile it to JavaScript, or name a loader in NODE_OPTIONS";
  }
  throw createInputError(`module: cannot load ${fileURLToPath(moduleUrl)}: ${problem}`);
}
