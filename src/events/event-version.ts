// Separate from the schemas, because the SDK needs it and loads no zod.

/** The version of every event type so far. */
export const EVENT_VERSION = 1;
