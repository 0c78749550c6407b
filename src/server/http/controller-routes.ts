import type { FastifyInstance } from "fastify";
import { z } from "zod";
import type { Runtime } from "../../platform/runtime.ts";
import type { ControllerReport } from "../../protocol/controller-list.ts";
import { listControllers } from "../../sdk/client/list-controllers.ts";
import { checkOperator } from "./access.ts";

const fault = z.object({
  kind: z.string(),
  severity: z.enum(["critical", "error", "warning"]),
  pool: z.string().nullable(),
  message: z.string(),
  since: z.iso.datetime(),
});
const controllerReport = z.object({
  controllerId: z.string(),
  host: z.string(),
  leads: z.int(),
  follows: z.int(),
  problem: z.string().nullable(),
  isReady: z.boolean(),
  faults: z.array(fault),
}) satisfies z.ZodType<ControllerReport>;

export const controllerList = z.object({ controllers: z.array(controllerReport) });

export function addControllerRoutes(scope: FastifyInstance, runtime: Runtime): void {
  // Each list makes every controller probe the ledger, so concurrent requests share one.
  let pendingList: Promise<ControllerReport[]> | undefined;
  scope.get("/v1/controllers", async (request) => {
    checkOperator(request);
    return { controllers: await (pendingList ??= listControllers(runtime).finally(() => (pendingList = undefined))) };
  });
}
