// The `leasehold/events` entry point. These are zod schemas, which `leasehold` itself does not load.
export { eventData, eventPayloads, eventTypes } from "../../events/catalog.ts";
export { poolEvent } from "../../events/envelope.ts";
