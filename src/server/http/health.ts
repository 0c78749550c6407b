// The liveness and readiness checks. They need no token, so they reveal no pool, tenant or address.
import type { FastifyInstance } from "fastify";
import { LeaseholdError } from "../../protocol/errors.ts";
import type { Controller } from "../controller/controller.ts";

const BROKER_TIMEOUT_MS = 1_000;

/** Without `includesPools`, it ignores a problem of one pool, which usually affects every controller alike. */
async function findProblem(controller: Controller | undefined, includesPools: boolean): Promise<string | undefined> {
  if (controller === undefined) return "the controller is loading its pools";
  const [isConnected, isServing] = await Promise.all([
    controller.pingBroker(BROKER_TIMEOUT_MS),
    includesPools
      ? controller.createReport().then(({ isReady }) => isReady)
      : controller.probeLedger().then((problem) => problem === undefined),
  ]);
  // Named here, since `leasehold controllers` cannot reach a controller that the broker rejects.
  const criticalFault = controller.faults
    .listFaults()
    .find(({ severity, pool }) => severity === "critical" && (includesPools || pool === null));
  if (criticalFault !== undefined) return `the controller has the fault ${criticalFault.kind}; its log has the details`;
  if (!isConnected) return "the broker does not respond";
  if (isServing) return undefined;
  return includesPools
    ? "the ledger or a pool has a fault; `leasehold controllers` says which"
    : "the ledger does not respond";
}

/** `getController` returns undefined while the controller loads its pools. */
export function addHealthRoutes(scope: FastifyInstance, getController: () => Controller | undefined): void {
  // The route is unauthenticated, so concurrent requests with the same scope share one check.
  const pendingChecks = new Map<boolean, Promise<string | undefined>>();
  scope.get("/healthz", async () => ({ status: "ok" }));
  scope.get<{ Querystring: { scope?: unknown } }>("/readyz", async ({ query }, reply) => {
    const includesPools = query.scope === undefined;
    if (!includesPools && query.scope !== "controller")
      throw new LeaseholdError("invalid_request", 'scope: must be "controller", or be omitted');
    const problem = await pendingChecks.getOrInsertComputed(includesPools, () =>
      findProblem(getController(), includesPools).finally(() => pendingChecks.delete(includesPools)),
    );
    return problem === undefined ? { status: "ok" } : reply.code(503).send({ status: "unavailable", problem });
  });
}
