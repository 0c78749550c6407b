// A supervised program as an operating system process: its channel, its output and its end.
import { spawn } from "node:child_process";
import type { ChildProcess } from "node:child_process";
import { closeSync } from "node:fs";
import type { Socket } from "node:net";
import { constants } from "node:os";
import type { Readable, Writable } from "node:stream";
import { systemClock as clock, waitWithTimeout } from "../../platform/clock.ts";
import { Rejection, toError } from "../../protocol/errors.ts";
import { stringifyExactly } from "../../protocol/json.ts";
import { killDescendants } from "../member/process-table.ts";
import { runInScope } from "../member/scope.ts";
import { MessageParser, ProgramProtocolError } from "./messages.ts";
import type { ProgramMessage } from "./messages.ts";
import { createOutputPipes } from "./output-pipes.ts";

/** Not standard input and output, which libraries print to and subprocesses read from. */
const CHANNEL_FD = 3;
const MIB = 1024 * 1024;
const MAX_UNREAD_BYTES = 16 * MIB;
const MAX_STDERR_TAIL_BYTES = 2_048;
/** How long an exit waits for the end of the channel and of the output, and the end of the channel for the exit. */
const EXIT_TIMEOUT_MS = 1_000;
/** A shell exits with this plus the number of the signal that ended its command. */
const SIGNAL_EXIT_BASE = 128;

export interface ProgramExit {
  /** Such as "exited with code 1". */
  readonly description: string;
  readonly signal: string | undefined;
  readonly isSuccess: boolean;
}

function describeExit(code: number | null, shellSignal: string | null): ProgramExit {
  const signal =
    shellSignal ?? Object.entries(constants.signals).find(([, number]) => number + SIGNAL_EXIT_BASE === code)?.[0];
  // The program may also have chosen such a code itself.
  const description =
    shellSignal === null ? `exited with code ${code}${signal ? ` (${signal})` : ""}` : `was ended by ${signal}`;
  return { description, signal, isSuccess: code === 0 };
}

export class ProgramProcess {
  /** Resolves after the last message has been handled and every process has been killed. Never rejects. */
  readonly ended: Promise<ProgramExit>;
  /** Whether the program has closed the channel without reading everything that was sent. */
  hasUnreadMessage = false;
  readonly #child: ChildProcess;
  readonly #channel: Socket;
  readonly #processMarker: string;
  readonly #exited = Promise.withResolvers<ProgramExit>();
  readonly #outputRelayed: Promise<unknown>;
  #isKilled = false;
  #isClosing = false;
  #stderrTail = Buffer.alloc(0);
  #startedWriteCount = 0;
  #finishedWriteCount = 0;

  /** No further message is read until `onMessage` has resolved. `onError` gets what it throws, and invalid lines. */
  constructor(
    command: string,
    processMarker: string,
    onMessage: (message: ProgramMessage) => Promise<void> | void,
    onError: (error: unknown) => void,
  ) {
    this.#processMarker = processMarker;
    // Not inherited: Node.js makes a pipe non-blocking for all who share it, and other languages' writes then fail.
    const { stdout, stderr } = createOutputPipes();
    // With the trap, the shell survives a signal to every process, so a program that handles it can finish its work.
    this.#child = spawn("/bin/sh", ["-c", `trap : TERM INT; ${command}`], {
      // Python buffers its output to a pipe, and loses that buffer when a signal ends it.
      env: { PYTHONUNBUFFERED: "1", ...process.env },
      stdio: ["ignore", stdout.writeFd, stderr.writeFd, "pipe"],
    });
    for (const { writeFd } of [stdout, stderr]) closeSync(writeFd);
    this.#child
      .on("exit", (code, signal) => this.#exited.resolve(describeExit(code, signal)))
      .on("error", ({ message }) =>
        this.#exited.resolve({ description: `could not be started: ${message}`, signal: undefined, isSuccess: false }),
      );
    this.#channel = (this.#child.stdio[CHANNEL_FD] as Socket).on("error", () => (this.hasUnreadMessage = true));
    this.#outputRelayed = Promise.allSettled([
      this.#relayOutput(stdout.reader, process.stdout),
      this.#relayOutput(stderr.reader, process.stderr),
    ]);
    this.ended = this.#waitForEnd(this.#readMessages(onMessage, onError));
  }

  /** Whole lines only: a truncated secret would not be redacted. */
  get stderrTail(): string {
    const start = this.#stderrTail.length < MAX_STDERR_TAIL_BYTES ? 0 : this.#stderrTail.indexOf("\n") + 1 || Infinity;
    return this.#stderrTail.subarray(start).toString().trim();
  }

  sendMessage(message: object): void {
    const json = stringifyExactly(message, [], Infinity, Infinity);
    if (json instanceof Rejection) throw toError(json);
    // Some line readers also split at these two characters.
    const line = json.replaceAll("\u2028", String.raw`\u2028`).replaceAll("\u2029", String.raw`\u2029`);
    // In a lease's scope, the write would count as a request that the lease has left unanswered.
    if (this.#channel.writable) runInScope(undefined, () => this.#channel.write(`${line}\n`));
    else this.hasUnreadMessage = true;
  }

  /** Sends SIGKILL to the program and all its descendants. Messages that have not been handled yet are discarded. */
  kill(): void {
    this.#isKilled = true;
    this.#killProcesses();
  }

  /** Closes the channel, and kills a program that has not exited after `graceMs`. Resolves once its output is written. */
  async close(graceMs: number): Promise<void> {
    this.#isClosing = true;
    this.#channel.end();
    await this.#waitWhileWriting(graceMs, this.#exited.promise);
    this.kill();
    await this.#waitWhileWriting(EXIT_TIMEOUT_MS, this.#outputRelayed);
  }

  /** The descendants come first, because one that has changed its session and environment is found by its parent. */
  #killProcesses(): void {
    try {
      killDescendants(process.pid, this.#processMarker);
    } catch {
      // /proc cannot be read. The supervisor kills the process group when this process exits.
    }
    this.#child.kill("SIGKILL");
  }

  /** The timeout restarts while output is being written, so that a slow reader loses none. */
  async #waitWhileWriting(timeoutMs: number, promise: Promise<unknown>): Promise<void> {
    for (;;) {
      const finishedCount = this.#finishedWriteCount;
      if ((await waitWithTimeout(clock, timeoutMs, promise)) || this.#startedWriteCount === finishedCount) return;
    }
  }

  /** Unlike `pipe`, it keeps reading after the destination has failed, so the program is never blocked permanently. */
  async #relayOutput(source: Readable, destination: Writable): Promise<void> {
    for await (const chunk of source as AsyncIterable<Buffer>) {
      if (destination === process.stderr)
        this.#stderrTail = Buffer.concat([this.#stderrTail, chunk]).subarray(-MAX_STDERR_TAIL_BYTES);
      this.#startedWriteCount += 1;
      await new Promise((resolve) => destination.write(chunk, resolve));
      this.#finishedWriteCount += 1;
    }
  }

  async #readMessages(
    onMessage: (message: ProgramMessage) => Promise<void> | void,
    onError: (error: unknown) => void,
  ): Promise<void> {
    const parser = new MessageParser();
    try {
      for await (const chunk of this.#channel.iterator({ destroyOnReturn: false }) as AsyncIterable<Buffer>) {
        for (const message of parser.parseChunk(chunk)) {
          if (this.#isKilled) return;
          const handled = onMessage(message);
          if (handled !== undefined) await handled;
          if (this.#channel.writableLength > MAX_UNREAD_BYTES)
            throw new ProgramProtocolError(`has left more than ${MAX_UNREAD_BYTES / MIB} MiB of replies unread`);
        }
      }
    } catch (error) {
      if (error !== this.#channel.errored && !this.#isKilled) onError(error);
    }
  }

  async #waitForEnd(messagesRead: Promise<void>): Promise<ProgramExit> {
    await Promise.race([this.#exited.promise, messagesRead]);
    const hasExited = await waitWithTimeout(clock, EXIT_TIMEOUT_MS, this.#exited.promise);
    // A program may close the channel and then take its time to exit, in which case `close` applies the deadline.
    if (!hasExited && this.#isClosing) await this.#exited.promise;
    // Its subprocesses inherit the channel, and keep it open.
    this.#killProcesses();
    await waitWithTimeout(clock, EXIT_TIMEOUT_MS, Promise.all([messagesRead, this.#outputRelayed]));
    this.#isKilled = true;
    if (hasExited) return this.#exited.promise;
    return { description: `closed file descriptor ${CHANNEL_FD}`, signal: undefined, isSuccess: false };
  }
}
