// Makes a fresh clone ready to run: dependencies, the build and a nats-server. Each step is skipped once it is done.
// It has no dependencies, and logs only to stderr, so that stdout belongs to the next command.
import { existsSync, readdirSync, readFileSync, statSync, utimesSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { ensureNatsServer } from "./nats-server.js";
import { runCommand, logMessage } from "./shell.js";

const readJson = (file) => JSON.parse(readFileSync(file, "utf8"));

function checkNodeVersion() {
  const minVersion = readJson("package.json").engines.node.replace(">=", "");
  if (process.versions.node.localeCompare(minVersion, "en", { numeric: true }) < 0) {
    throw new Error(`Leasehold needs Node.js ${minVersion} or later, and this is ${process.versions.node}`);
  }
}

function ensureDependencies() {
  const isMissing = ([path, { version, optional }]) => {
    const manifest = join(path, "package.json");
    return path !== "" && (existsSync(manifest) ? readJson(manifest).version !== version : !optional);
  };
  if (!Object.entries(readJson("package-lock.json").packages).some(isMissing)) return;
  logMessage("installing the dependencies");
  runCommand("npm", ["install", "--no-save", "--include=dev", "--ignore-scripts", "--no-audit", "--no-fund"]);
}

function ensureBuild() {
  const markerFile = "dist/.built";
  const sources = readJson("tsconfig.json").include.flatMap((directory) => [
    directory,
    ...readdirSync(directory, { recursive: true }).map((name) => join(directory, name)),
  ]);
  const builtAt = existsSync(markerFile) ? statSync(markerFile).mtimeMs : 0;
  if ([...sources, "tsconfig.json", "package-lock.json"].every((path) => statSync(path).mtimeMs < builtAt)) return;
  logMessage("building");
  // A file that is saved while the compiler runs must be newer than `markerFile`.
  const startedAt = new Date();
  runCommand("npm", ["run", "--silent", "build", "--", "--noCheck"]);
  writeFileSync(markerFile, "");
  utimesSync(markerFile, startedAt, startedAt);
}

try {
  process.chdir(join(import.meta.dirname, ".."));
  checkNodeVersion();
  ensureDependencies();
  ensureBuild();
  await ensureNatsServer();
} catch (error) {
  logMessage(error.message);
  process.exitCode = 1;
}
