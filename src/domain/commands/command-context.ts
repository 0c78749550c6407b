import type { PoolState } from "../../../projections/pool-state.ts";
import type { DomainEvent } from "../../events/envelope.ts";
import type { Random } from "../../platform/random.ts";
import type { Rejection } from "../../protocol/errors.ts";
import type { LeaseHeartbeats } from "./billing.ts";

/** The controller's memory budget, over all of its pools. */
export interface MemoryCheck {
  /** Whether the tenant may add executions, schedules or containers. */
  admits(tenantId: string): boolean;
  /** Whether the tenant may start more executions, each of which could be requeued and then stay in the heap. */
  admitsRequeue(tenantId: string): boolean;
}

/**
 * A command's inputs and its event sink. A command rejects only before its first `emit`, so a rejection writes nothing.
 * Each event is folded into `state` immediately, so the next command sees its effect.
 */
export interface CommandContext {
  readonly state: PoolState;
  /** The pool's time, which is the timestamp of every event in this commit. */
  readonly now: number;
  /** Used only for fencing tokens. */
  readonly wallMs: number;
  readonly random: Random;
  /** Used only for billing. */
  readonly heartbeats: LeaseHeartbeats | undefined;
  readonly memory: MemoryCheck;
  /** The most content that the broker lets one message carry. */
  readonly maxPageBytes: number;
  readonly correlationId: string;
  /** Whether a few more events without payloads fit this commit. It is true when a command starts. */
  readonly hasSpace: boolean;
  /**
   * Like `hasSpace`, with one payload of `payloadBytes`. For pending transitions, which cannot be aborted and retried.
   */
  hasSpaceFor(payloadBytes: number): boolean;
  /**
   * A command whose events may be large or numerous calls this before its first `emit`. `content` is the concatenation
   * of their strings. If they fit only an empty commit, the command is aborted and retried in the next one.
   */
  reserve(eventCount: number, content: string | undefined): Rejection | undefined;
  emit(event: DomainEvent): void;
}
