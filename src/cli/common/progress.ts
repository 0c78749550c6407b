// One line of progress on standard error, if that is a terminal.

/** Replaces the previous text. An empty string clears the line. */
export function showProgress(text: string): void {
  if (process.stderr.isTTY) process.stderr.write(`\r\x1b[K${text}`);
}
