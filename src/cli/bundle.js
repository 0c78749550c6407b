// Bundles the compiled `leasehold` command, because resolving and linking its 400 modules takes a fifth of its start.
// Its dependencies stay external, and its threads and child processes run the unbundled files.
import { chmodSync } from "node:fs";
import { isAbsolute, join, relative } from "node:path";
import { build } from "rolldown";

const outputDirectory = join(import.meta.dirname, "../../dist/bin");

/** Gives each module its unbundled URL, against which it resolves other files. */
const keepModuleUrls = {
  name: "keep-module-urls",
  transform(code, path) {
    const url = `new URL(${JSON.stringify(relative(outputDirectory, path))}, import.meta.url).href`;
    return code.replaceAll("import.meta.url", url);
  },
};

await build({
  input: { leasehold: join(outputDirectory, "../src/cli/main.js") },
  platform: "node",
  external: (specifier) => !specifier.startsWith(".") && !isAbsolute(specifier),
  plugins: [keepModuleUrls],
  output: { dir: outputDirectory, cleanDir: true },
});
// npm sets the mode only when it first links the command, as for `npx`, and each build replaces the file.
chmodSync(join(outputDirectory, "leasehold.js"), 0o755);
