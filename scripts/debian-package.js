// Gets a program from the system's own packages, without root.
import { copyFileSync, mkdirSync, mkdtempSync, readdirSync, renameSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { runCommand, tryRunCommand } from "./shell.js";

export const TOOLS_DIRECTORY = ".tools/bin";

function downloadDebianPackage(packageName, directory) {
  if (tryRunCommand("apt-get", ["download", packageName], { cwd: directory })) return;
  // The system's package lists are missing or stale, and only root may update them, so download private ones.
  mkdirSync(join(directory, "lists/partial"), { recursive: true });
  const aptOptions = ["-qq", "-o", `Dir::State::Lists=${directory}/lists`, "-o", `Dir::Cache=${directory}`];
  // One unreachable source fails the update, although the others may have the package.
  tryRunCommand("apt-get", [...aptOptions, "update"]);
  runCommand("apt-get", [...aptOptions, "download", packageName], { cwd: directory });
}

/** Copies `program` from the package into `TOOLS_DIRECTORY`. */
export function unpackDebianPackage(packageName, program) {
  const directory = mkdtempSync(join(tmpdir(), "leasehold-apt-"));
  try {
    downloadDebianPackage(packageName, directory);
    runCommand("dpkg", ["-x", readdirSync(directory).find((name) => name.endsWith(".deb")), "files"], {
      cwd: directory,
    });
    const files = readdirSync(join(directory, "files"), { recursive: true });
    const binaryPath = files.find((path) => path.endsWith(`bin/${program}`));
    mkdirSync(TOOLS_DIRECTORY, { recursive: true });
    copyFileSync(join(directory, "files", binaryPath), join(TOOLS_DIRECTORY, `${program}.part`));
    renameSync(join(TOOLS_DIRECTORY, `${program}.part`), join(TOOLS_DIRECTORY, program));
  } finally {
    rmSync(directory, { recursive: true, force: true });
  }
}
