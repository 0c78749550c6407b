import { systemClock } from "./clock.ts";
import type { Clock } from "./clock.ts";
import { systemRandom } from "./random.ts";
import type { Random } from "./random.ts";
import type { Transport } from "./transport.ts";

/** The injected dependencies of a controller, a client or a member, other than the ledger. */
export interface Runtime {
  readonly transport: Transport;
  readonly clock: Clock;
  readonly random: Random;
}

export function createSystemRuntime(transport: Transport): Runtime {
  return { transport, clock: systemClock, random: systemRandom };
}
