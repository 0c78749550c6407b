// A process may load several installed copies of this package. They share state and class identity through the global
// symbol registry, so a value that is stored under one of these names must keep its shape in later releases.

/** Returns the one value of this `name` in the process, whichever copy created it. */
export function getSingleton<Value>(name: string, create: () => Value): Value {
  const registry = globalThis as Record<symbol, unknown>;
  return (registry[Symbol.for(`leasehold.${name}`)] ??= create()) as Value;
}

/** Makes `instanceof errorClass` true for instances of every copy's class of this `name`. */
export function shareClassIdentity(errorClass: abstract new (...args: never[]) => Error, name: string): void {
  const brand = Symbol.for(`leasehold.class.${name}`);
  Object.defineProperty(errorClass.prototype, brand, { value: true });
  Object.defineProperty(errorClass, Symbol.hasInstance, {
    value(this: unknown, value: unknown): boolean {
      // A subclass inherits this method, and must not match its siblings.
      if (this !== errorClass) return Function.prototype[Symbol.hasInstance].call(this, value);
      return typeof value === "object" && value !== null && brand in value;
    },
  });
}
