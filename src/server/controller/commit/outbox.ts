import type { Rejection } from "../../../protocol/errors.ts";

/** Sends a message or, if `failure` is set, the error reply that replaces it. */
type Send = (failure: Rejection | undefined) => void;

/** All replies and pushes of a pool's loop pass through here. They are buffered during a pipelined append. */
export class Outbox {
  #buffered: Send[] | undefined;
  #failure: Rejection | undefined;

  send(send: Send): void {
    if (this.#buffered === undefined) send(this.#failure);
    else this.#buffered.push(send);
  }

  hold(): void {
    this.#buffered = [];
  }

  /** `failure` also applies to all later messages, because they may contain results from the failed commit. */
  release(failure?: Rejection): void {
    const buffered = this.#buffered;
    if (buffered === undefined) return;
    [this.#buffered, this.#failure] = [undefined, failure];
    for (const send of buffered) send(failure);
  }
}
