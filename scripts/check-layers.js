// Checks the import directions that docs/internals/architecture.md describes, and that no directories import each other.
import { globSync, readFileSync } from "node:fs";
import { dirname, join, normalize } from "node:path";

/** A layer imports only itself and those before it. */
const LAYERS = [
  "src/events",
  "src/platform/collections",
  "projections",
  "src/protocol",
  "src/platform",
  "src/domain",
  "src/storage",
  "src/sdk",
  "src/audit",
  "src/server",
  "src/testing",
  "src/cli",
];

/** Further imports that a directory must not have. */
const FORBIDDEN = {
  "src/protocol": /^projections/,
  "src/platform": /^projections/,
  "src/sdk": /^(projections|src\/(domain|storage))/,
  "src/server/controller": /^src\/server\/(?!controller)/,
  // These do no I/O.
  projections: /^(?!\.|projections|src\/)/,
  "src/domain": /^(src\/platform\/(nats|sqlite|threads)|node:(?!util$)|@nats-io|@kurrent|pino|fastify)/,
};

const isWithin = (path, directory) => `${path}/`.startsWith(`${directory}/`);
const getLayerIndex = (path) => LAYERS.findIndex((layer) => isWithin(path, layer));

function listImports(file) {
  const specifiers = readFileSync(file, "utf8").matchAll(/^(?:.*\bfrom |import |.*\bimport\()"([^"]+)"[;)]/gm);
  return specifiers.map(([, name]) => (name.startsWith(".") ? normalize(join(dirname(file), name)) : name)).toArray();
}

function findCycle(edges, directory, path = [], visited = new Set()) {
  if (path.includes(directory)) return [...path.slice(path.indexOf(directory)), directory];
  if (visited.has(directory)) return undefined;
  visited.add(directory);
  return (edges.get(directory)?.keys() ?? [].values())
    .map((next) => findCycle(edges, next, [...path, directory], visited))
    .find(Boolean);
}

process.chdir(join(import.meta.dirname, ".."));
const violations = new Set();
/** Maps a directory to the directories that it imports, each with one example import. */
const edges = new Map();
for (const file of globSync("{src,projections}/**/*.{ts,tsx}")) {
  if (getLayerIndex(file) === -1) violations.add(`${file} is in no layer`);
  for (const imported of listImports(file)) {
    const isForbidden = Object.entries(FORBIDDEN).some(([from, to]) => isWithin(file, from) && to.test(imported));
    if (isForbidden || getLayerIndex(imported) > getLayerIndex(file))
      violations.add(`${file} must not import ${imported}`);
    if (getLayerIndex(imported) === -1 || dirname(imported) === dirname(file)) continue;
    edges.getOrInsert(dirname(file), new Map()).set(dirname(imported), `${file} imports ${imported}`);
  }
}
for (const directory of edges.keys()) {
  const cycle = findCycle(edges, directory);
  const imports = cycle?.slice(1).map((to, index) => edges.get(cycle[index]).get(to));
  if (imports !== undefined) violations.add(`directories import each other: ${imports.sort().join("; ")}`);
}
for (const violation of violations) console.error(violation);
process.exitCode = violations.size > 0 ? 1 : 0;
