import { pino } from "pino";
import type { Logger } from "pino";
import { escapeLinesForTerminal } from "./output.ts";

/**
 * Writes to `process.stderr`, whose errors are ignored. Pino's default destination would end the process on a full
 * disk.
 */
export function createLog(level = "info"): Logger {
  const write = (line: string): void => void process.stderr.write(escapeLinesForTerminal(line));
  return pino({ level: process.env.LEASEHOLD_LOG_LEVEL || level }, { write });
}
