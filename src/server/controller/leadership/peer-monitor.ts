// Detects the exit of other controllers. The broker drops a process's subscriptions when its connection closes, and then
// answers a probe with "no responders". A stalled controller keeps its connection, so it is never reported.
import { encodeToken, getControllerInbox } from "../../../protocol/subjects.ts";
import type { Cancel } from "../../../platform/clock.ts";
import type { Runtime } from "../../../platform/runtime.ts";

/** One probe for each watched controller, however many pools it leads. */
const PROBE_INTERVAL_MS = 200;

export interface PeerWatcher {
  /** Undefined while there is no controller to watch. */
  getControllerId(): string | undefined;
  onDisconnected(): void;
}

/** A token of a subject. An id comes from a heartbeat, and may be any string. */
const toToken = (controllerId: string): string => encodeToken(controllerId.toWellFormed());

export class PeerMonitor {
  readonly #runtime: Runtime;
  readonly #inbox: string;
  readonly #watchers = new Set<PeerWatcher>();
  #cancelTimer: Cancel | undefined;

  constructor(runtime: Runtime, controllerId: string) {
    this.#runtime = runtime;
    this.#inbox = getControllerInbox(toToken(controllerId));
  }

  /** The subscription receives the broker's responses, and is also the one that other controllers probe. */
  subscribe(): Cancel {
    return this.#runtime.transport.subscribe(`${this.#inbox}.*`, ({ subject, isNoResponders }) => {
      if (!isNoResponders) return;
      for (const watcher of this.#watchers) {
        const controllerId = watcher.getControllerId();
        if (controllerId !== undefined && subject === this.#getReplySubject(controllerId)) watcher.onDisconnected();
      }
    });
  }

  addWatcher(watcher: PeerWatcher): Disposable {
    this.#watchers.add(watcher);
    if (this.#watchers.size === 1) this.#sendProbes();
    return {
      [Symbol.dispose]: () => {
        this.#watchers.delete(watcher);
        if (this.#watchers.size === 0) this.#cancelTimer?.();
      },
    };
  }

  #getReplySubject(controllerId: string): string {
    return `${this.#inbox}.${toToken(controllerId)}`;
  }

  #sendProbes(): void {
    const { clock, transport } = this.#runtime;
    for (const id of new Set(this.#watchers.values().map((watcher) => watcher.getControllerId()))) {
      if (id !== undefined)
        transport.publish(`${getControllerInbox(toToken(id))}.probe`, "{}", this.#getReplySubject(id));
    }
    // Aligned to the wall clock, so that all standbys notice an exit together and their election delays decide the order.
    const delayMs = PROBE_INTERVAL_MS - (clock.wallMs() % PROBE_INTERVAL_MS);
    this.#cancelTimer = clock.setTimer(delayMs, () => this.#sendProbes());
  }
}
