// One process's replica of the access stream.
import { LeaderlessStream } from "../ledger/leaderless-stream.ts";
import type { Ledger } from "../ledger/ledger.ts";
import { systemClock } from "../../platform/clock.ts";
import { systemRandom } from "../../platform/random.ts";
import type { Runtime } from "../../platform/runtime.ts";
import { ACCESS_DEFINITION } from "./events.ts";
import type { AccessEvent } from "./events.ts";
import { TokenTable } from "./token-table.ts";

/**
 * A controller authenticates against a replica that is at most this old, and a revocation waits this long before it
 * returns. So no controller accepts a token after its revocation has returned, without a ledger read for each request.
 */
export const MAX_STALENESS_MS = 250;

export class AccessStream extends LeaderlessStream<AccessEvent, TokenTable> {
  constructor(
    ledger: Ledger,
    runtime: Pick<Runtime, "clock" | "random"> = { clock: systemClock, random: systemRandom },
  ) {
    super(ledger, ACCESS_DEFINITION, () => new TokenTable(), runtime);
  }

  get isStale(): boolean {
    return this.stalenessMs > MAX_STALENESS_MS;
  }
}
