// The next release adds the pipeline `report`. Members of release 1 do not declare it, so they are never granted it.
import { definePipelines } from "leasehold/member";
import { z } from "zod";
import { declarations, handlers } from "./release-1.js";
import { getTotals } from "./warehouse.js";

export default definePipelines({
  ...declarations,
  report: { output: z.object({ orderCount: z.int(), cents: z.int() }) },
}).implement({
  ...handlers,
  report: ({ tenantId }) => getTotals(tenantId),
});
