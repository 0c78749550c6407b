#!/usr/bin/env node
import { hidePasswordsInTitle } from "./common/process-title.ts";
import { reportError, runCommand } from "./program.ts";

process.stdout.on("error", (error: NodeJS.ErrnoException) => {
  // EPIPE is not a failure: a reader such as `head` has closed the pipe.
  if (error.code !== "EPIPE") reportError(error);
  process.exit();
});
// An error on standard error cannot be reported, and must not stop the command.
process.stderr.on("error", () => {});

hidePasswordsInTitle(process.argv.slice(2));
await runCommand(process.argv.slice(2));
