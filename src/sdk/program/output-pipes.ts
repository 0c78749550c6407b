// Pipes for a program's standard output and error. Node.js would give it sockets, which Linux cannot open by a path such
// as /dev/stderr, and has no API for pipe(2).
import { execFileSync } from "node:child_process";
import { constants, mkdtempDisposableSync, openSync } from "node:fs";
import { Socket } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";

export interface OutputPipe {
  readonly reader: Socket;
  /** Close it once the program has inherited it, or `reader` never ends. */
  readonly writeFd: number;
}

function openPipe(path: string): OutputPipe {
  // Opening either end blocks until the other is open, except for a non-blocking reader.
  const readFd = openSync(path, constants.O_RDONLY | constants.O_NONBLOCK);
  const writeFd = openSync(path, constants.O_WRONLY);
  return { reader: new Socket({ fd: readFd, writable: false }), writeFd };
}

export function createOutputPipes(): { stdout: OutputPipe; stderr: OutputPipe } {
  using directory = mkdtempDisposableSync(join(tmpdir(), "leasehold-"));
  // `command -p` does not depend on the PATH that the program was given.
  execFileSync("/bin/sh", ["-c", "command -p mkfifo stdout stderr"], { cwd: directory.path });
  return { stdout: openPipe(join(directory.path, "stdout")), stderr: openPipe(join(directory.path, "stderr")) };
}
