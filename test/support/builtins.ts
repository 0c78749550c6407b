import { syncBuiltinESMExports } from "node:module";
import { onTestFinished, vi } from "vitest";

/** Makes a function of a built-in module return `value` until the test ends, also where it was imported by name. */
export function stubBuiltin(module: any, name: string, value: unknown) {
  const spy = vi.spyOn(module, name).mockReturnValue(value);
  syncBuiltinESMExports();
  onTestFinished(() => {
    spy.mockRestore();
    syncBuiltinESMExports();
  });
}
