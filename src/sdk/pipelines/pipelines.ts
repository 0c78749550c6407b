// One declaration of a pool's pipelines, which its clients and its members share.
import type { AdvertisedPipeline } from "../../events/catalog.ts";
import { WAITING_FOR_CHILDREN } from "../member/children.ts";
import { toFailure } from "../member/failure.ts";
import type { Changes, ExecutionLease, HandIn } from "../member/lease.ts";
import { NonRetryable } from "../member/retry-errors.ts";
import { LeaseholdError, quoteValue } from "../../protocol/errors.ts";
import { validateId } from "../../protocol/ids.ts";
import type { ExecutionInfo } from "../../protocol/results.ts";
import { isSchema, toJsonSchema, SchemaViolation, parseValue, prepareValue } from "./schema.ts";
import type { Schema } from "./schema.ts";
import type { Declaration, Declarations, Handlers, TypedSubmission } from "./typed.ts";
import { createInputError } from "../rpc/arguments.ts";

/** Spread it into `startMember`'s options, or make it the default export of a module for `leasehold run`. */
export interface Implementation {
  readonly work: (lease: ExecutionLease) => Promise<unknown>;
  readonly pipelines: readonly AdvertisedPipeline[];
}

/** The untyped validation interface that `Pool` uses. */
export interface PipelineChecks {
  checkWork<Work extends Pick<HandIn, "pipeline" | "input">>(work: Work): Work;
  checkResult(execution: ExecutionInfo, expectedPipeline: string | undefined): ExecutionInfo;
}

/** For schema violations, which a retry would only reproduce. */
function createNonRetryable(code: string, message: string): NonRetryable {
  return Object.assign(new NonRetryable(message), { code });
}

function validateDeclaration(name: string, declaration: Declaration): Declaration {
  const label = `pipeline ${quoteValue(validateId("a pipeline's name", name))}`;
  if (typeof declaration !== "object" || declaration === null || isSchema(declaration))
    throw createInputError(`${label}: must be { input, output }`);
  for (const [field, schema] of Object.entries(declaration)) {
    if (field !== "input" && field !== "output")
      throw createInputError(`${label}: ${quoteValue(field)} is not input or output`);
    if (schema !== undefined && !isSchema(schema)) throw createInputError(`${label}: ${field} must be a zod schema`);
  }
  return declaration;
}

export class Pipelines<All extends Declarations> implements PipelineChecks {
  readonly #byName: ReadonlyMap<string, Declaration>;

  /** Use `definePipelines`. */
  constructor(declarations: All) {
    this.#byName = new Map(Object.entries(declarations).map(([name, each]) => [name, validateDeclaration(name, each)]));
  }

  /** Validates a child submission where the lease is untyped, as in a container. Throws `invalid_request`. */
  handIn(work: TypedSubmission<All>): HandIn {
    return this.checkWork(work as HandIn);
  }

  /** Each handler gets a lease with parsed input, and its result is validated before it is recorded. */
  implement(handlers: Handlers<All>): Implementation {
    const byName = new Map(Object.entries(handlers) as [string, (lease: ExecutionLease) => unknown][]);
    for (const name of byName.keys()) this.#getDeclaration(name);
    const pipelines = [...this.#byName].map(([name, { input, output }]) => {
      if (typeof byName.get(name) !== "function")
        throw createInputError(`pipeline ${quoteValue(name)}: has no handler`);
      return { name, inputSchema: toJsonSchema(input), outputSchema: toJsonSchema(output) };
    });
    const work = async (lease: ExecutionLease): Promise<unknown> => {
      const { input, output } = this.#byName.get(lease.pipeline) ?? {};
      const handler = byName.get(lease.pipeline);
      // Only in a member that was given `work` without `pipelines`. The retry may reach another member.
      if (handler === undefined)
        throw Object.assign(new Error(this.#describeUnknownPipeline(lease.pipeline)), { code: "unknown_pipeline" });
      const returned = await handler.call(handlers, this.#applySchemas(lease, input));
      return output === undefined || returned === WAITING_FOR_CHILDREN ? returned : validateOutput(output, returned);
    };
    return { work, pipelines };
  }

  checkWork<Work extends Pick<HandIn, "pipeline" | "input">>(work: Work): Work {
    const schema = this.#getDeclaration(work?.pipeline).input;
    if (schema === undefined) return work;
    const input = prepareValue(schema, "input", work.input);
    if (input instanceof SchemaViolation) throw createInputError(input.message);
    return { ...work, input };
  }

  checkResult(execution: ExecutionInfo, expectedPipeline = execution.pipeline): ExecutionInfo {
    const { executionId, pipeline, status } = execution;
    const createOutputError = (problem: string): LeaseholdError =>
      new LeaseholdError("invalid_output", `execution ${quoteValue(executionId)}: ${problem}`);
    // A dedupe key can match a waiting execution of any pipeline.
    if (pipeline !== expectedPipeline)
      throw createOutputError(`has the pipeline ${quoteValue(pipeline)}, expected ${quoteValue(expectedPipeline)}`);
    if (!this.#byName.has(pipeline)) throw createOutputError(this.#describeUnknownPipeline(pipeline));
    const schema = this.#getDeclaration(pipeline).output;
    if (schema === undefined || status !== "completed") return execution;
    const output = parseValue(schema, "output", execution.output);
    if (output instanceof SchemaViolation) throw createOutputError(output.message);
    return { ...execution, output };
  }

  #describeUnknownPipeline(name: string): string {
    return `pipeline: ${quoteValue(name)} is not declared`;
  }

  #getDeclaration(name: string): Declaration {
    const declaration = this.#byName.get(validateId("pipeline", name));
    if (declaration === undefined) throw createInputError(this.#describeUnknownPipeline(name));
    return declaration;
  }

  /** Mutates `lease`, so that `currentLease()` returns the same object that the handler has. */
  #applySchemas(lease: ExecutionLease, schema: Schema | undefined): ExecutionLease {
    const input = schema === undefined ? lease.input : parseValue(schema, "input", lease.input);
    if (input instanceof SchemaViolation) throw createNonRetryable("invalid_input", input.message);
    const [submit, commit] = [lease.submit.bind(lease), lease.commit.bind(lease)];
    const listChildren = lease.listChildren.bind(lease);
    const validateChanges = (changes: Changes): Changes =>
      Array.isArray(changes?.submit)
        ? { ...changes, submit: changes.submit.map((work: HandIn) => this.checkWork(work)) }
        : changes;
    return Object.defineProperties(lease, {
      input: { value: input },
      submit: { value: async (work: HandIn) => submit(this.checkWork(work)) },
      commit: { value: async (changes: Changes) => commit(validateChanges(changes)) },
      listChildren: { value: () => this.#checkResults(listChildren()) },
    });
  }

  async *#checkResults(executions: AsyncIterable<ExecutionInfo>): AsyncGenerator<ExecutionInfo> {
    for await (const execution of executions) yield this.checkResult(execution, undefined);
  }
}

function validateOutput(schema: Schema, returned: unknown): unknown {
  let output: unknown;
  try {
    output = prepareValue(schema, "output", returned);
  } catch (thrown) {
    // The member redacts the error that is thrown here.
    const { code, message } = toFailure(thrown, undefined, String);
    throw createNonRetryable(code, message);
  }
  if (output instanceof SchemaViolation) throw createNonRetryable("invalid_output", output.message);
  return output;
}

/** Pass the result to `pool.withPipelines`, and the result of its `implement` to members. */
export function definePipelines<const All extends Declarations>(declarations: All): Pipelines<All> {
  return new Pipelines(declarations);
}
