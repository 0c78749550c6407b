// Checks that a process never has a release and a registration in flight at the same time.
import type { Simulator } from "../environment/simulator.ts";
import type { WireMessage } from "./messages.ts";

export class ReleaseOrderingCheck {
  readonly #simulator: Simulator;
  readonly #name: string;
  readonly #requestTimeoutMs: number;
  /** Correlation id of a release to the number of registrations sent before it. */
  readonly #releases = new Map<string, number>();
  readonly #registrationIds = new Set<string>();
  #pendingRegistration: { readonly request: WireMessage; readonly timeoutAt: number } | undefined;

  constructor(simulator: Simulator, name: string, requestTimeoutMs: number) {
    this.#simulator = simulator;
    this.#name = name;
    this.#requestTimeoutMs = requestTimeoutMs;
  }

  checkSent(request: WireMessage): void {
    const { op, correlationId, token } = request;
    const simulator = this.#simulator;
    if ((op === "register" || op === "resume") && !this.#registrationIds.has(correlationId)) {
      this.#registrationIds.add(correlationId);
      this.#pendingRegistration = { request, timeoutAt: simulator.now + this.#requestTimeoutMs - 1 };
    }
    if (op !== "release") return;
    if ((this.#releases.get(correlationId) ?? this.#registrationIds.size) < this.#registrationIds.size) {
      simulator.fail("one outcome", `${this.#name} has registered while its release of lease ${token} was in flight`);
    } else if (this.#pendingRegistration !== undefined && simulator.now < this.#pendingRegistration.timeoutAt) {
      simulator.fail(
        "one outcome",
        `${this.#name} releases lease ${token} while its ${this.#pendingRegistration.request.op} is in flight`,
      );
    }
    this.#releases.set(correlationId, this.#registrationIds.size);
  }

  recordReceived({ correlationId }: WireMessage): void {
    if (correlationId === this.#pendingRegistration?.request.correlationId) this.#pendingRegistration = undefined;
  }
}
