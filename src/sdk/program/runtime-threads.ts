// Recognizes the threads that a language's runtime starts on demand and keeps, which no lease could join.
import { readExecutableHeader, readThreadName } from "../member/process-table.ts";

/** Prefixes. Linux truncates a thread's name to 15 bytes. */
const RUNTIME_THREAD_NAMES = [
  // The JVM's collectors and compilers, and the shared threads of Java's standard library.
  /^(GC Thread#|G1 |ZWorker|Shenandoah|C[12] CompilerThre|JVMCI|Attach Listener)/,
  /^(process reaper|ForkJoinPool\.co|CompletableFutu|Keep-Alive-Time)/,
  // A long-running task has a thread of its own.
  /^\.NET (?!Long Runni)/,
  /^libuv-worker/,
];

/** The end of the ELF note with Go's build id: its type, 4, and its owner. The linker puts it in the first page. */
const GO_BUILD_NOTE = Buffer.from("\x04\0\0\0Go\0\0", "latin1");
const ELF_HEADER_BYTES = 4_096;

/** Go's threads have no names, and all of them belong to its scheduler. */
export function isRuntimeThread(pid: number, threadId: string): boolean {
  const name = readThreadName(pid, threadId) ?? "";
  return (
    RUNTIME_THREAD_NAMES.some((pattern) => pattern.test(name)) ||
    readExecutableHeader(pid, ELF_HEADER_BYTES).includes(GO_BUILD_NOTE)
  );
}
