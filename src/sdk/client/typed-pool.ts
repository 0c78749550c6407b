// The types of a pool that has declared pipelines.
import type { Pool, ScheduleDefinition, Submission } from "./pool.ts";
import type { ExecutionRef } from "./result-waiters.ts";
import type { ScheduleInfo, Submitted } from "../../protocol/results.ts";
import type { PipelineName, TypedResult, TypedSubmission } from "../pipelines/typed.ts";

export interface TypedRef<Name extends string> extends Submitted {
  readonly pipeline: Name;
}

export interface TypedPool<All> extends Omit<Pool, "submit" | "result" | "ensureSchedule" | "withPoolKey"> {
  /** Throws `invalid_request`, and sends nothing, if the input violates its schema. */
  submit<Name extends PipelineName<All>>(submission: TypedSubmission<All, Submission, Name>): Promise<TypedRef<Name>>;
  /** Throws `invalid_output` if the execution belongs to another pipeline, or its output violates the schema. */
  result<Name extends PipelineName<All> = PipelineName<All>>(
    ref: ExecutionRef & { readonly pipeline?: Name },
    options?: Parameters<Pool["result"]>[1],
  ): Promise<TypedResult<All, Name>>;
  ensureSchedule(
    definition: Omit<ScheduleDefinition, "submit"> & {
      readonly submit: TypedSubmission<All, ScheduleDefinition["submit"]>;
    },
  ): Promise<ScheduleInfo>;
  withPoolKey(poolKey: string): TypedPool<All>;
}
