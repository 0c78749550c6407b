// Confirms that a node is still its cluster's leader. A paused or partitioned node serves reads as the leader until it
// learns of its successor, and a deposed controller would accept that stale head as proof of its own leadership.
//
// A follower rejects a read with the address of its leader. If a majority reports the same node, no other node can have
// acknowledged an append before the check. A single node needs no check.
import { AccessDeniedError, convertToCommandError, NotLeaderError } from "@kurrent/kurrentdb-client";
import type { EndPoint } from "@kurrent/kurrentdb-client";
import type { Clock } from "../../../platform/clock.ts";
import { gossip, GossipClient, shared, StreamsClient } from "./kurrentdb-grpc.ts";
import type { MemberInfo } from "./kurrentdb-grpc.ts";
import { getEndPoint, isLiveLeader, formatEndPoint } from "./kurrentdb-location.ts";
import type { KurrentDbLocation } from "./kurrentdb-location.ts";
import { createReadRequest } from "./kurrentdb-wire.ts";

/** Maximum age of the cached member list. */
const MEMBERS_MAX_AGE_MS = 10_000;

const State = gossip.MemberInfo.VNodeState;
/** A manager is the placeholder for a seed that has not answered yet. */
const NON_VOTING = new Set([State.MANAGER, State.READONLYLEADERLESS, State.PREREADONLYREPLICA, State.READONLYREPLICA]);

export class Quorum {
  readonly #location: KurrentDbLocation;
  readonly #clock: Clock;
  readonly #timeoutMs: number;
  readonly #gossip: GossipClient;
  readonly #peers = new Map<string, StreamsClient>();
  readonly #calls = new Set<{ cancel(): void }>();
  #members: Promise<MemberInfo[]> | undefined;
  #membersAtMs = 0;
  #isClosed = false;

  constructor(location: KurrentDbLocation, node: EndPoint, clock: Clock, timeoutMs: number) {
    this.#location = location;
    this.#clock = clock;
    this.#timeoutMs = timeoutMs;
    this.#gossip = location.connect(GossipClient, node);
  }

  /** Also resolves on a follower, whose next read reports the leader. `stream` is any stream that the user may read. */
  async confirmLeader(stream: string): Promise<void> {
    const voters = (await this.listMembers()).filter((member) => !NON_VOTING.has(member.getState()));
    // A node that changed its address stays listed under the old one for 30 minutes, so the list can exceed the cluster.
    const { clusterSize = voters.length } = this.#location;
    if (this.#isClosed) throw new Error("the connection was closed");
    if (clusterSize <= 1) return;
    const [leader, secondLeader] = voters.filter(isLiveLeader);
    if (leader === undefined || secondLeader !== undefined) throw new Error("the cluster has not agreed on a leader");
    if (voters.length === 1) throw new Error(`only one of the cluster's ${clusterSize} nodes is known`);
    const name = formatEndPoint(getEndPoint(leader));
    const outcome = Promise.withResolvers<void>();
    let [missingVotes, pendingCalls] = [Math.floor(clusterSize / 2), voters.length - 1];
    const countVote = (follows: boolean): void => {
      if (follows && --missingVotes === 0) outcome.resolve();
      if (--pendingCalls < missingVotes)
        outcome.reject(new Error(`no majority of the cluster's ${clusterSize} nodes confirms ${name} as its leader`));
    };
    const request = createReadRequest(stream, { from: Number.MAX_SAFE_INTEGER, count: 1 });
    for (const voter of voters.filter((member) => member !== leader)) {
      const call = this.#getPeer(getEndPoint(voter)).read(
        request,
        this.#location.createHeaders(),
        this.#createCallOptions(),
      );
      this.#calls.add(call);
      // A leader serves the read. A follower or a failed node emits `error` before `status`.
      let reportedLeader: string | undefined;
      call.on("error", (cause) => {
        const error = convertToCommandError(cause);
        if (error instanceof NotLeaderError) reportedLeader = formatEndPoint(error.leader);
        if (error instanceof AccessDeniedError) outcome.reject(error);
      });
      call.resume().on("status", () => {
        this.#calls.delete(call);
        countVote(reportedLeader === name);
      });
    }
    return outcome.promise;
  }

  close(): void {
    this.#isClosed = true;
    for (const call of this.#calls) call.cancel();
    for (const client of [this.#gossip, ...this.#peers.values()]) client.close();
  }

  listMembers(maxAgeMs = MEMBERS_MAX_AGE_MS): Promise<MemberInfo[]> {
    const nowMs = this.#clock.monotonicMs();
    if (this.#members && nowMs - this.#membersAtMs < maxAgeMs) return this.#members;
    this.#membersAtMs = nowMs;
    return (this.#members = new Promise((resolve, reject) => {
      const call = this.#gossip.read(
        new shared.Empty(),
        this.#location.createHeaders(),
        this.#createCallOptions(),
        (error, info) => {
          this.#calls.delete(call);
          if (!error) return resolve(info.getMembersList());
          this.#members = undefined;
          reject(error);
        },
      );
      this.#calls.add(call);
    }));
  }

  #getPeer(node: EndPoint): StreamsClient {
    return this.#peers.getOrInsertComputed(formatEndPoint(node), () => this.#location.connect(StreamsClient, node));
  }

  /** gRPC converts the deadline to a local timer. */
  #createCallOptions(): { deadline: number } {
    return { deadline: Date.now() + this.#timeoutMs };
  }
}
