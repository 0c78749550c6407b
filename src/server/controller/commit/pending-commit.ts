import { foldEvent } from "../../../../projections/fold.ts";
import type { PoolState } from "../../../../projections/pool-state.ts";
import type { Actor, DomainEvent } from "../../../events/envelope.ts";
import { CommitBuilder } from "../../../storage/ledger/commit-builder.ts";
import type { Head } from "../../../storage/ledger/ledger.ts";
import { Rejection } from "../../../protocol/errors.ts";
import { MAX_COMMIT_BYTES, MAX_PAGE_BYTES } from "../../../protocol/limits.ts";
import type { CommandContext, MemoryCheck } from "../../../domain/commands/command-context.ts";
import type { Random } from "../../../platform/random.ts";

export const CONTROLLER_ACTOR: Actor = { subject: "controller" };

/** Leaves space for the few events that a command emits without calling `reserve`, with ids of the maximum length. */
const LIMIT_BYTES = MAX_COMMIT_BYTES - 32 * 1024;
/** The size of an event, excluding its ids and content. */
const BYTES_PER_EVENT = 720;

/** Thrown by `reserve`, before the command has emitted anything. Not an `Error`: it is routine, and needs no stack. */
export const COMMIT_FULL = Symbol("commit full");

const UNLIMITED_MEMORY: MemoryCheck = { admits: () => true, admitsRequeue: () => true };

/** A commit that is being built, and the `CommandContext` that all of its commands share. */
export class PendingCommit implements CommandContext {
  readonly state: PoolState;
  now: number;
  readonly wallMs: number;
  readonly events: DomainEvent[] = [];
  readonly builder: CommitBuilder;
  readonly random: Random;
  heartbeats: CommandContext["heartbeats"];
  readonly memory: MemoryCheck;
  maxPageBytes = MAX_PAGE_BYTES;
  /** Recorded with the following events, until the next `setActor`. */
  requestDigest: string | undefined;
  #correlationId: string | undefined;
  #actor = CONTROLLER_ACTOR;

  constructor(state: PoolState, after: Head, now: number, wallMs: number, random: Random, memory = UNLIMITED_MEMORY) {
    this.memory = memory;
    this.state = state;
    this.now = now;
    this.wallMs = wallMs;
    this.builder = new CommitBuilder(after, now, random);
    this.random = random;
  }

  get correlationId(): string {
    return (this.#correlationId ??= this.random.id());
  }

  get hasSpace(): boolean {
    return this.hasSpaceFor(0);
  }

  hasSpaceFor(payloadBytes: number): boolean {
    return this.builder.bytes + payloadBytes <= LIMIT_BYTES;
  }

  /** Updates the time of a commit that stays open while the previous one is appended. */
  advanceTo(now: number): void {
    this.now = now;
    this.builder.advanceTo(now);
    this.setActor(CONTROLLER_ACTOR, undefined);
  }

  /** Applies to the following events. Without `correlationId`, they get a generated one. */
  setActor(actor: Actor, correlationId: string | undefined): void {
    this.#actor = actor;
    this.#correlationId = correlationId;
    this.requestDigest = undefined;
  }

  reserve(eventCount: number, content = ""): Rejection | undefined {
    const { subject, name = "" } = this.#actor;
    const overheadBytes =
      eventCount * (BYTES_PER_EVENT + subject.length + 3 * name.length + 5 * this.correlationId.length);
    if (this.hasSpaceFor(overheadBytes + content.length * 3)) return undefined;
    const bytes = overheadBytes + Buffer.byteLength(content);
    if (this.hasSpaceFor(bytes)) return undefined;
    if (bytes <= LIMIT_BYTES) throw COMMIT_FULL;
    const message = `the request's ${eventCount} events exceed the size limit of one commit; send fewer at a time`;
    return new Rejection("too_large", message);
  }

  emit(event: DomainEvent): void {
    foldEvent(this.state, event, this.builder.add(event, this.correlationId, this.#actor, this.requestDigest));
    this.events.push(event);
  }
}
