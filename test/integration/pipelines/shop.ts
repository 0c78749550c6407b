import { definePipelines } from "leasehold";
import { z } from "zod";

export const shop = definePipelines({
  sync: {
    input: z.object({
      since: z.iso.date().transform((isoString) => new Date(isoString)),
      pages: z.int().min(1).default(1),
    }),
    output: z.object({ rows: z.int(), through: z.iso.datetime().transform((isoString) => new Date(isoString)) }),
  },
  load: { input: z.object({ ids: z.array(z.string()) }), output: z.void() },
  ping: { input: z.object({ loud: z.boolean() }).default({ loud: false }), output: z.string() },
  anything: {},
});
