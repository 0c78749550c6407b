// The bounds of one attempt's log. `audit verify` checks them, so lowering one needs a new rules version.

export const MAX_LOG_LINES = 10_000;
/** The total size of the lines' messages and fields, as JSON. */
export const MAX_LOG_BYTES = 2 * 1024 * 1024;
