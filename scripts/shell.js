// Subprocess and logging functions for the setup script.
import { spawnSync } from "node:child_process";

const STDERR_FD = 2;

export function logMessage(message) {
  process.stderr.write(`set-up: ${message}\n`);
}

export function runCommand(command, args, options = {}) {
  const { status } = spawnSync(command, args, { stdio: ["ignore", STDERR_FD, STDERR_FD], ...options });
  if (status !== 0) throw new Error(`\`${command} ${args.join(" ")}\` failed`);
}

export function tryRunCommand(command, args, options = {}) {
  return spawnSync(command, args, { stdio: "ignore", ...options }).status === 0;
}
