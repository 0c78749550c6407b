// The types that are derived from a declaration of pipelines.
import type { Changes, ExecutionLease, HandIn, Yielded } from "../member/lease.ts";
import type { Failure } from "../../events/catalog.ts";
import type { ExecutionInfo, Submitted } from "../../protocol/results.ts";
import type { Schema } from "./schema.ts";

/** Without a schema, any JSON value passes. */
export interface Declaration {
  readonly input?: Schema | undefined;
  readonly output?: Schema | undefined;
}

/** Keyed by a submission's `pipeline`. */
export type Declarations = Readonly<Record<string, Declaration>>;

export type PipelineName<All> = keyof All & string;

/** `Direction` selects the schema's type before (`input`) or after (`output`) parsing. */
export type SchemaType<Declared, Field extends keyof Declaration, Direction extends "input" | "output"> =
  Declared extends Record<Field, infer Found extends Schema>
    ? NonNullable<Found["~standard"]["types"]>[Direction]
    : unknown;

type InputField<Input> = undefined extends Input ? { readonly input?: Input } : { readonly input: Input };

/** `Base`, with a pipeline's name and that pipeline's input type. */
export type TypedSubmission<All, Base = HandIn, Name extends PipelineName<All> = PipelineName<All>> = Omit<
  Base,
  "pipeline" | "input"
> & {
  readonly pipeline: Name;
} & { [Each in Name]: { readonly pipeline: Each } & InputField<SchemaType<All[Each], "input", "input">> }[Name];

/** Discriminated by `status`. */
export type TypedResult<All, Name extends PipelineName<All> = PipelineName<All>> = {
  [Each in Name]: Omit<ExecutionInfo, "pipeline" | "status" | "output" | "error"> & { pipeline: Each } & (
      | { status: "completed"; output: SchemaType<All[Each], "output", "output">; error: null }
      | { status: "failed"; output: null; error: Failure }
      | { status: "cancelled"; output: null; error: Failure | null }
    );
}[Name];

export interface TypedLease<All, Name extends PipelineName<All>> extends Omit<
  ExecutionLease<SchemaType<All[Name], "input", "output">>,
  "submit" | "commit" | "listChildren"
> {
  readonly pipeline: Name;
  readonly submit: (work: TypedSubmission<All>) => Promise<Submitted>;
  readonly commit: (
    changes: Omit<Changes, "submit"> & { readonly submit?: readonly TypedSubmission<All>[] | undefined },
  ) => Promise<Submitted[]>;
  /** Throws `invalid_output` for a child whose pipeline is not declared, or whose output violates its schema. */
  readonly listChildren: () => AsyncIterable<TypedResult<All>>;
}

type HandlerResult<Output> = Output | Yielded | Promise<Output | Yielded>;

/** Every pipeline needs a handler, because a member is granted any execution with its pool key. */
export type Handlers<All> = {
  readonly [Name in PipelineName<All>]: (
    lease: TypedLease<All, Name>,
  ) => HandlerResult<SchemaType<All[Name], "output", "input">>;
};
