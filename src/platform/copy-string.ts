/** A V8 substring retains its whole parent string, and a queued input may be retained for a long time. */
export function copyString(part: string): string {
  return Buffer.from(part).toString();
}
