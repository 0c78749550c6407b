import { scrypt } from "node:crypto";
import type { ScryptOptions } from "node:crypto";
import { promisify } from "node:util";
import { validateId, POOL_NAME_RULE } from "../../protocol/ids.ts";
import { POOL_NAME } from "../../protocol/limits.ts";
import { serializeCanonical } from "./canonical-json.ts";
import { createInputError } from "../rpc/arguments.ts";

/** Ledgers store keys permanently, so these parameters must never change, even if Node.js's defaults do. */
const SCRYPT: ScryptOptions = { N: 2 ** 14, r: 8, p: 1 };
const DIGEST_BYTES = 16;

const deriveKey = promisify<string, string, number, ScryptOptions, Buffer>(scrypt);

/** What the processes run. Specify exactly one of the two. */
export interface CodeSpec {
  /** A path relative to the working directory, or a `file:` URL. */
  readonly module?: string | URL | undefined;
  /** A command for `/bin/sh` that starts a program in any language; see docs/reference/exec.md. */
  readonly exec?: string | undefined;
}

export interface AdapterSpec extends CodeSpec {
  /** Names the pool. */
  readonly adapterId: string;
  /** Plain JSON values, credentials included. The module's default export is called with them. Default: `{}`. */
  readonly startupValues?: unknown;
  /** Replaces the derived key. */
  readonly poolKey?: string | undefined;
}

/** A snapshot of a spec, unaffected by later mutation of the caller's object. */
export interface Configuration {
  readonly pool: string;
  readonly valuesJson: string;
  readonly poolKey: string | undefined;
}

export function parseConfiguration(spec: AdapterSpec): Configuration {
  const { adapterId, startupValues = {}, poolKey: specKey } = spec ?? {};
  if (typeof adapterId !== "string" || !POOL_NAME.test(adapterId)) {
    throw createInputError(`adapterId: names the pool, and so ${POOL_NAME_RULE}`);
  }
  const explicitKey = specKey === undefined ? undefined : validateId("poolKey", specKey);
  return { pool: adapterId, valuesJson: serializeCanonical(startupValues), poolKey: explicitKey };
}

/** The digest appears in logs and the ledger, so it uses scrypt to make guessing a password expensive. */
export async function computeConfigDigest({ pool, valuesJson }: Configuration): Promise<string> {
  return (await deriveKey(valuesJson, pool, DIGEST_BYTES, SCRYPT)).toString("hex");
}

/** The pool key that `rent(spec)` uses. It does not depend on the module, so a new release keeps its keys. */
export async function poolKey(spec: AdapterSpec): Promise<string> {
  const configuration = parseConfiguration(spec);
  return configuration.poolKey ?? computeConfigDigest(configuration);
}
