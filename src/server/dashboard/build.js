// Bundles the page next to the compiled routes that serve it.
import { copyFileSync, globSync, readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";
import { build } from "rolldown";

const source = fileURLToPath(new URL("page", import.meta.url));
const target = fileURLToPath(new URL("../../../dist/src/server/dashboard/page", import.meta.url));

const readPackageFile = (name, path) =>
  readFileSync(join(dirname(createRequire(import.meta.url).resolve(`${name}/package.json`)), path), "utf8");
const formatLicense = (name) => `/*! This file includes ${name}.\n\n${readPackageFile(name, "LICENSE")}*/`;

await build({
  input: join(source, "main.tsx"),
  tsconfig: join(source, "tsconfig.json"),
  platform: "browser",
  output: { file: join(target, "app.js"), banner: ["preact", "uplot"].map(formatLicense).join("\n") },
});
for (const name of ["index.html", "icon.svg"]) copyFileSync(join(source, name), join(target, name));

// base.css is first, so that the other stylesheets override it.
const stylesheets = new Set(["styles/base.css", ...globSync("styles/*.css", { cwd: source }).sort()]);
writeFileSync(
  join(target, "style.css"),
  [
    formatLicense("uplot"),
    readPackageFile("uplot", "dist/uPlot.min.css"),
    ...[...stylesheets].map((path) => readFileSync(join(source, path), "utf8")),
  ].join("\n"),
);
