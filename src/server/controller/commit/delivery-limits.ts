// Keeps grants within the broker's `max_payload`. The request limit covers new content, but content that was stored
// under a higher `max_payload` may not fit any message, and its lease would be offered and expire again and again.
import type { Lease } from "../../../../projections/leases.ts";
import { quoteValue } from "../../../protocol/errors.ts";
import { getMaxGrantBytes, getMaxPageBytes } from "../../../protocol/payload-limits.ts";
import type { CommandContext } from "../../../domain/commands/command-context.ts";
import { applyPendingTransitions } from "../../../domain/commands/pending-transitions.ts";
import { endLease } from "../../../domain/commands/leases.ts";
import type { Runtime } from "../../../platform/runtime.ts";
import type { FaultRegistry } from "../resources/faults.ts";

export interface DeliveryLimitsOptions {
  readonly runtime: Pick<Runtime, "transport">;
  readonly pool: string;
  readonly faults: FaultRegistry;
}

export class DeliveryLimits {
  readonly #options: DeliveryLimitsOptions;
  readonly #onOversized: () => void;
  /** Execution leases, with the size of their grants in bytes. */
  readonly #oversizedLeases = new Map<Lease, number>();

  /** `onOversized` is called when `failOversizedLeases` has work. */
  constructor(options: DeliveryLimitsOptions, onOversized: () => void) {
    this.#options = options;
    this.#onOversized = onOversized;
  }

  get maxPageBytes(): number {
    return getMaxPageBytes(this.#options.runtime.transport.maxPayloadBytes);
  }

  /** Returns whether the grant can be sent. If not, its execution will fail, or its container is reported. */
  checkGrant(lease: Lease, json: string): boolean {
    const { runtime, pool, faults } = this.#options;
    const { maxPayloadBytes } = runtime.transport;
    const limitBytes = getMaxGrantBytes(maxPayloadBytes);
    // A UTF-16 code unit takes at most three bytes.
    if (json.length * 3 <= limitBytes) return true;
    const grantBytes = Buffer.byteLength(json);
    if (grantBytes <= limitBytes) return true;
    if (lease.containerId === undefined) {
      this.#oversizedLeases.set(lease, grantBytes);
      this.#onOversized();
    } else {
      // The message names no container, because each change of the message is logged.
      const message = `a container does not run, because its metadata exceeds the broker's max_payload (${maxPayloadBytes})`;
      const error = new Error(`container ${quoteValue(lease.containerId)} of tenant ${quoteValue(lease.tenantId)}`);
      faults.reportFault("container_undeliverable", message, { pool, error });
    }
    return false;
  }

  failOversizedLeases(context: CommandContext): void {
    for (const [lease, grantBytes] of this.#oversizedLeases) {
      if (!applyPendingTransitions(context)) return;
      this.#oversizedLeases.delete(lease);
      if (context.state.leases.get(lease.token) !== lease) continue;
      const { runtime, pool, faults } = this.#options;
      const limit = `the broker's max_payload (${runtime.transport.maxPayloadBytes})`;
      const error = { code: "too_large", message: `input: a grant of ${grantBytes} bytes does not fit ${limit}` };
      endLease(context, lease, { outcome: "failed", isFinal: true, payload: JSON.stringify({ error }) });
      faults.reportFault("message_too_large", `an execution failed, because its input does not fit ${limit}`, { pool });
    }
  }
}
