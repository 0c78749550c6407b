// Provides helm and promtool for test/integration/deploy, which skips its tests without them. Fails if it cannot.
import { copyFileSync, mkdirSync } from "node:fs";
import { delimiter, join, resolve } from "node:path";
import { TOOLS_DIRECTORY, unpackDebianPackage } from "./debian-package.js";
import { logMessage, runCommand, tryRunCommand } from "./shell.js";

process.chdir(join(import.meta.dirname, ".."));
mkdirSync(TOOLS_DIRECTORY, { recursive: true });
process.env.PATH += delimiter + resolve(TOOLS_DIRECTORY);

if (!tryRunCommand("helm", ["version"])) {
  if (!tryRunCommand("micromamba", ["--version"]))
    throw new Error("install helm, or micromamba so that this script can; Debian has no package for Helm");
  logMessage("installing Helm from conda-forge");
  runCommand("micromamba", ["create", "-qy", "-p", resolve(".tools/helm"), "-c", "conda-forge", "kubernetes-helm"]);
  copyFileSync(".tools/helm/bin/helm", join(TOOLS_DIRECTORY, "helm"));
}

// conda-forge's Prometheus has no promtool.
if (!tryRunCommand("promtool", ["--version"])) {
  logMessage(`unpacking the system's promtool into ${TOOLS_DIRECTORY}`);
  try {
    unpackDebianPackage("promtool", "promtool");
  } catch {
    // Debian 12 has no separate package.
    unpackDebianPackage("prometheus", "promtool");
  }
}
