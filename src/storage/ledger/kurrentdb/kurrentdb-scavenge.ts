// Deletes truncated records from the files of every node. A scavenge covers the log up to a scavenge point. It resumes
// an interrupted scavenge, or else uses the latest point if the node has not done so yet, or else creates a point. So a
// successful run may keep recent records. Only administrators may read the points, so the number of runs is fixed.
import { AccessDeniedError, convertToCommandError } from "@kurrent/kurrentdb-client";
import type { EndPoint } from "@kurrent/kurrentdb-client";
import { getBackoffMs, sleep } from "../../../platform/clock.ts";
import type { StoreTask } from "../ledger.ts";
import type { KurrentDbConnection } from "./kurrentdb-connection.ts";
import { parseJsonObject } from "./kurrentdb-event.ts";
import { gossip, operations, OperationsClient } from "./kurrentdb-grpc.ts";
import type { ScavengeResp } from "./kurrentdb-grpc.ts";
import { formatEndPoint, getEndPoint } from "./kurrentdb-location.ts";
import type { KurrentDbLocation } from "./kurrentdb-location.ts";
import type { KurrentDbSession } from "./kurrentdb-session.ts";
import type { StreamRecord } from "./kurrentdb-wire.ts";

const START_TIMEOUT_MS = 10_000;
const FIRST_POLL_MS = 10;
const MAX_POLL_MS = 2_000;
/** A scavenge fails if another node creates a point at the same time. */
const MAX_FAILED_RUNS = 3;
/** The server writes a scavenge's log, and the ACL that lets `$ops` read it, only after the scavenge has started. */
const MAX_DENIED_POLLS = 15;
const LOG_PAGE_COUNT = 1_000;

const { LEADER, FOLLOWER, READONLYREPLICA, CLONE } = gossip.MemberInfo.VNodeState;
const UP_TO_DATE_STATES = new Set([LEADER, FOLLOWER, READONLYREPLICA, CLONE]);

/** A purge cannot complete without an operator. The message is the reason. */
class ScavengeError extends Error {
  override readonly name = "ScavengeError";
}

export class Scavenger {
  readonly #connection: KurrentDbConnection;
  readonly #location: KurrentDbLocation;
  #startedCount = 0;
  /** The value of `#startedCount` for the latest purge that succeeded. */
  #completedNumber = 0;
  #running: Promise<unknown> | undefined;

  constructor(connection: KurrentDbConnection, location: KurrentDbLocation) {
    this.#connection = connection;
    this.#location = location;
  }

  /** Calls that wait for a running purge share the next one. */
  async purge(task: StoreTask = {}): Promise<string | undefined> {
    const startedBefore = this.#startedCount;
    for (let pollCount = 1; this.#running; pollCount += 1) await this.#waitForNextPoll(pollCount, task.signal);
    if (this.#completedNumber > startedBefore) {
      task.onProgress?.(1);
      return undefined;
    }
    const number = (this.#startedCount += 1);
    const running = (this.#running = this.#scavengeCluster(task).finally(() => (this.#running = undefined)));
    const instruction = await running;
    if (instruction === undefined) this.#completedNumber = number;
    return instruction;
  }

  /** One node at a time, so that the others keep their disk bandwidth. */
  async #scavengeCluster({ signal, onProgress }: StoreTask): Promise<string | undefined> {
    const members = await this.#connection.run((session) => session.readMembers(), signal);
    const isSingleNode = Math.max(members.length, this.#location.minNodeCount) === 1;
    // A single node may advertise an address that clients cannot reach.
    const nodes = isSingleNode ? [await this.#connection.run(async ({ node }) => node)] : members.map(getEndPoint);
    try {
      for (const [index, node] of nodes.entries()) {
        // In a cluster, the second run may still use an old point of another node. Later nodes find a new one.
        const runCount = index === 0 && !isSingleNode ? 3 : 2;
        for (let run = 1; run <= runCount; run += 1) {
          await this.#scavengeNode(node, signal);
          onProgress?.((index + run / runCount) / nodes.length);
        }
      }
      return undefined;
    } catch (error) {
      if (!(error instanceof ScavengeError)) throw error;
      return (
        `removed content is still in KurrentDB's files, because ${error.message}; as a user in $admins or $ops, run ` +
        `POST /admin/scavenge to completion ${isSingleNode ? "twice" : "three times on each node, once all are up"}`
      );
    }
  }

  /**
   * A scavenge merges chunks. A node that is absent meanwhile must then discard the whole merged chunk in order to
   * rejoin, and does not start if that exceeds its `MaxTruncation`.
   */
  async #checkNodesAreUp(signal?: AbortSignal): Promise<void> {
    const members = await this.#connection.run((session) => session.readMembers(), signal);
    const { minNodeCount } = this.#location;
    if (members.length < minNodeCount)
      throw new ScavengeError(`gossip lists only ${members.length} of the cluster's ${minNodeCount} nodes`);
    const absent = members.find((member) => !member.getIsAlive() || !UP_TO_DATE_STATES.has(member.getState()));
    if (absent) throw new ScavengeError(`${formatEndPoint(getEndPoint(absent))} is down or catching up`);
  }

  async #scavengeNode(node: EndPoint, signal?: AbortSignal): Promise<void> {
    for (let failureCount = 1; ; failureCount += 1) {
      const { result, error } = await this.#waitForEnd(await this.#startScavenge(node, signal), signal);
      if (result === "Success") return;
      // An operator stops a scavenge on purpose.
      if (result === "Stopped" || failureCount === MAX_FAILED_RUNS)
        throw new ScavengeError(
          `the scavenge of ${formatEndPoint(node)} ended as ${String(result)}${typeof error === "string" ? `: ${error}` : ""}`,
        );
    }
  }

  /** Waits until the node has no other scavenge, and returns the id of the new one. */
  async #startScavenge(node: EndPoint, signal?: AbortSignal): Promise<string> {
    const { StartScavengeReq, ScavengeResp } = operations;
    const request = new StartScavengeReq().setOptions(new StartScavengeReq.Options().setThreadCount(1));
    const client = this.#location.connect(OperationsClient, node);
    try {
      for (let pollCount = 1; ; pollCount += 1) {
        await this.#checkNodesAreUp(signal);
        const response = await new Promise<ScavengeResp>((resolve, reject) => {
          const options = { deadline: Date.now() + START_TIMEOUT_MS };
          client.startScavenge(request, this.#location.createHeaders(), options, (error, reply) => {
            if (!error) return resolve(reply);
            const isDenied = convertToCommandError(error) instanceof AccessDeniedError;
            reject(
              new ScavengeError(
                isDenied ? "the user in the ledger's URL may not scavenge" : `${formatEndPoint(node)} did not respond`,
              ),
            );
          });
        });
        if (response.getScavengeResult() === ScavengeResp.ScavengeResult.STARTED) return response.getScavengeId();
        await this.#waitForNextPoll(pollCount, signal);
      }
    } finally {
      client.close();
    }
  }

  /** Returns the data of the scavenge's `$scavengeCompleted` record. */
  async #waitForEnd(scavengeId: string, signal?: AbortSignal): Promise<Record<string, unknown>> {
    for (let [pollCount, from] = [1, 0]; ; pollCount += 1) {
      await this.#waitForNextPoll(pollCount, signal);
      const records = await this.#connection.run((session) => readScavengeLog(session, scavengeId, from), signal);
      if (records === undefined && pollCount > MAX_DENIED_POLLS)
        throw new ScavengeError("the user in the ledger's URL may not read the result of a scavenge");
      const end = records?.find(({ type }) => type === "$scavengeCompleted");
      if (end) return parseJsonObject(end.data);
      from += records?.length ?? 0;
      // A node that has crashed records no end until it restarts.
      await this.#checkNodesAreUp(signal);
    }
  }

  async #waitForNextPoll(pollCount: number, signal?: AbortSignal): Promise<void> {
    await sleep(this.#connection.clock, getBackoffMs(pollCount, FIRST_POLL_MS, MAX_POLL_MS), signal);
    signal?.throwIfAborted();
  }
}

/** Undefined if access is denied. */
async function readScavengeLog(
  session: KurrentDbSession,
  scavengeId: string,
  from: number,
): Promise<StreamRecord[] | undefined> {
  try {
    return await session.read(`$scavenges-${scavengeId}`, { from, count: LOG_PAGE_COUNT });
  } catch (error) {
    if (convertToCommandError(error as Error) instanceof AccessDeniedError) return undefined;
    throw error;
  }
}
