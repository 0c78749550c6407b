// Checks of the arguments that users pass to the SDK.
import { LeaseholdError } from "../../protocol/errors.ts";
import { MAX_DURATION_MS } from "../../protocol/limits.ts";

export function createInputError(message: string, options?: ErrorOptions): LeaseholdError {
  return new LeaseholdError("invalid_request", message, options);
}

export function validateFunction(field: string, value: unknown): void {
  if (typeof value !== "function") throw createInputError(`${field}: must be a function`);
}

export function validateTimeout(field: string, ms: number | undefined): number | undefined {
  if (ms === undefined || (typeof ms === "number" && ms > 0)) return ms;
  throw createInputError(`${field}: must be a positive number of milliseconds`);
}

export function validateInteger(field: string, value: unknown, minimum: number, maximum?: number): number {
  const isInRange = typeof value === "number" && value >= minimum && value <= (maximum ?? MAX_DURATION_MS);
  if (isInRange && Number.isInteger(value)) return value;
  const range = maximum === undefined ? `of at least ${minimum}` : `from ${minimum} to ${maximum}`;
  throw createInputError(`${field}: must be an integer ${range}`);
}
