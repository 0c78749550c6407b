// V8 serializes only the own enumerable properties of a class instance, and drops its private fields without an error.
import { isMap, isSet } from "node:util/types";
import { getClassName, isDataInstance, isPlainObject } from "../../protocol/json.ts";
import { createInputError } from "../rpc/arguments.ts";

/** Throws `invalid_request`, with the path, if `state` contains a class instance that would lose data in a checkpoint. */
export function checkSerializable(state: unknown): void {
  const parents = new Map<object, readonly [parent: object, key: string | number] | undefined>();
  if (typeof state === "object" && state !== null) parents.set(state, undefined);
  // The iteration also visits the entries that it adds.
  for (const value of parents.keys()) {
    for (const [key, child] of listChildren(value) ?? throwForInstance(value)) {
      if (typeof child === "object" && child !== null && !parents.has(child)) parents.set(child, [value, key]);
    }
  }

  function throwForInstance(instance: object): never {
    let path = "";
    for (let link = parents.get(instance); link !== undefined; link = parents.get(link[0])) {
      path = (typeof link[1] === "number" ? `[${link[1]}]` : `.${link[1]}`) + path;
    }
    throw createInputError(
      `checkpoint: state${path} is a ${getClassName(instance)} whose data are not own properties; use a plain object`,
    );
  }
}

/** Undefined for a class instance with getters or without own properties. A `Map` or `Set` is indexed by entry. */
function listChildren(value: object): Iterable<[key: string | number, child: unknown]> | undefined {
  if (Array.isArray(value)) return value.entries();
  if (isMap(value) || isSet(value)) return [...value].entries();
  if (isPlainObject(value) || isDataInstance(value)) return Object.entries(value);
  // V8 keeps or rejects the other built-in types by itself.
  return Object.prototype.toString.call(value) === "[object Object]" ? undefined : [];
}
