// The `tracestate` of W3C Trace Context: its grammar, its size limits and its truncation order.

export const MAX_TRACESTATE_MEMBERS = 32;
/** The length that the standard asks every system to propagate. Longer values lose whole list members. */
const MAX_TRACESTATE_CHARS = 512;
/** List members longer than this are the first that truncation removes. */
const LARGE_MEMBER_CHARS = 128;
/** Above 32 members of the maximum length with optional whitespace. Checked first, to bound the parsing time. */
const MAX_INPUT_CHARS = 20_000;

/** A value is printable ASCII without `,` and `=`, and does not end in a space. */
const LIST_MEMBER = /^[ \t]*(?:([a-z\d][a-z\d_*/@-]{0,255}=[ -+\--<>-~]{0,255}[!-+\--<>-~])[ \t]*)?$/;

/** Returns the list members without optional whitespace and empty members, or undefined if `header` is malformed. */
function parseMembers(header: string): string[] | undefined {
  if (header.length > MAX_INPUT_CHARS) return undefined;
  const members: string[] = [];
  for (const item of header.split(",")) {
    const match = LIST_MEMBER.exec(item);
    if (match === null) return undefined;
    if (match[1] !== undefined && members.push(match[1]) > MAX_TRACESTATE_MEMBERS) return undefined;
  }
  return members;
}

/** Returns the value to store, which may be empty and never contains a tab, or undefined if `header` is malformed. */
export function normalizeTracestate(header: string): string | undefined {
  const members = parseMembers(header);
  if (members === undefined) return undefined;
  while (members.join(",").length > MAX_TRACESTATE_CHARS) {
    // Without a large member the index is -1, which removes the last one.
    const index = members.findLastIndex((member) => member.length > LARGE_MEMBER_CHARS);
    members.splice(index, 1);
  }
  return members.join(",");
}
