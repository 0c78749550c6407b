// A gRPC server that implements the part of EventStoreDB's protocol that the ledger uses, with fault injection. It runs
// in the test's process and listens on loopback, so other processes can connect to its URL.
import { once } from "node:events";
import gossipService from "@kurrent/kurrentdb-client/generated/kurrentdb/protocols/v1/gossip_grpc_pb.js";
import gossip from "@kurrent/kurrentdb-client/generated/kurrentdb/protocols/v1/gossip_pb.js";
import operationService from "@kurrent/kurrentdb-client/generated/kurrentdb/protocols/v1/operations_grpc_pb.js";
import operations from "@kurrent/kurrentdb-client/generated/kurrentdb/protocols/v1/operations_pb.js";
import featureService from "@kurrent/kurrentdb-client/generated/kurrentdb/protocols/v1/serverfeatures_grpc_pb.js";
import features from "@kurrent/kurrentdb-client/generated/kurrentdb/protocols/v1/serverfeatures_pb.js";
import shared from "@kurrent/kurrentdb-client/generated/kurrentdb/protocols/v1/shared_pb.js";
import statuses from "@kurrent/kurrentdb-client/generated/kurrentdb/protocols/v1/status_pb.js";
import streamService from "@kurrent/kurrentdb-client/generated/kurrentdb/protocols/v1/streams_grpc_pb.js";
import streams from "@kurrent/kurrentdb-client/generated/kurrentdb/protocols/v1/streams_pb.js";
import type {
  BatchAppendReq,
  BatchAppendResp,
  ReadReq,
  ReadResp,
} from "@kurrent/kurrentdb-client/generated/kurrentdb/protocols/v1/streams_pb.js";
import { Metadata, Server, ServerCredentials, status } from "@grpc/grpc-js";
import type { ServerDuplexStream, ServerWritableStream } from "@grpc/grpc-js";
import { measureAppend, FakeKurrentLog } from "./fake-kurrentdb-log.ts";
import type { LogRecord } from "./fake-kurrentdb-log.ts";
import { FakeScavenger } from "./fake-kurrentdb-scavenger.ts";

type AppendCall = ServerDuplexStream<BatchAppendReq, BatchAppendResp>;
type ReadCall = ServerWritableStream<ReadReq, ReadResp>;

export type AppendFault =
  /** Writes, and sends no reply. */
  | "lose_reply"
  /** Writes, and then fails the call. */
  | "drop_after_write"
  /** Writes, and replies with the server's replication timeout error. */
  | "time_out_after_write"
  /** Neither writes nor replies. */
  | "hang";

/** After `afterEvents` events, a read or subscription fails, ends without an error, or hangs. */
export interface ReadFault {
  readonly afterEvents: number;
  readonly mode: "error" | "end" | "hang";
}

const MAX_APPEND_BYTES = 1024 * 1024;
const UNAVAILABLE = { code: status.UNAVAILABLE, details: "dropped by the fake server" };

const getStreamName = (
  options: { getStreamIdentifier(): { getStreamName_asU8(): Uint8Array } | undefined } | undefined,
) => Buffer.from(options!.getStreamIdentifier()!.getStreamName_asU8()).toString();

export class FakeKurrentServer {
  /** Each call consumes the first fault in the queue for its kind. */
  readonly faults = { appends: [] as AppendFault[], reads: [] as ReadFault[], subscriptions: [] as ReadFault[] };
  readonly counts = { appends: 0, reads: 0, bytesRead: 0, openSubscriptions: 0 };
  /** While set, this node is a follower and rejects calls that require the leader. */
  leader: FakeKurrentServer | undefined;
  /** The other nodes of its cluster. */
  peers: FakeKurrentServer[] = [];
  /** Runs after a write and before its reply. */
  onWrite: ((stream: string) => unknown) | undefined;
  readonly scavenger = new FakeScavenger();
  /** The users in `$ops`, who may scavenge. */
  readonly operators = new Set<string>();
  /** User name to password. If not empty, each call must authenticate and stream ACLs apply. */
  readonly users = new Map<string, string>();
  /** The roles of the server's default ACL, by permission. A missing permission is granted to every user. */
  defaultAcl: Record<string, string[]> = {};
  maxEventBytes = Infinity;
  credentials = ServerCredentials.createInsecure();
  log = new FakeKurrentLog();
  port = 0;
  #server: Server | undefined;

  get url() {
    return `esdb://127.0.0.1:${this.port}?tls=false`;
  }

  /** Starts the server, or restarts it on the same port. */
  async start(log = this.log) {
    this.log = log;
    const server = (this.#server = new Server());
    server.addService(featureService.ServerFeaturesService, {
      getSupportedMethods(_: unknown, reply: (error: null, methods: unknown) => void) {
        const method = new features.SupportedMethod().setServiceName("event_store.client.streams.streams");
        const supported = new features.SupportedMethods().setEventStoreServerVersion("23.10.8");
        reply(null, supported.setMethodsList([method.setMethodName("batchappend")]));
      },
    });
    server.addService(gossipService.GossipService, {
      read: (_: unknown, reply: any) => reply(null, this.#getClusterInfo()),
    });
    server.addService(operationService.OperationsService, {
      startScavenge: (call: any, reply: any) => {
        if (this.users.size > 0 && !this.operators.has(this.#authenticate(call)!))
          return reply(createCallError(status.PERMISSION_DENIED, { exception: "access-denied" }));
        const { id, isStarted } = this.scavenger.start(this.log);
        const { STARTED, INPROGRESS } = operations.ScavengeResp.ScavengeResult;
        reply(
          null,
          new operations.ScavengeResp().setScavengeId(id).setScavengeResult(isStarted ? STARTED : INPROGRESS),
        );
      },
    });
    server.addService(streamService.StreamsService, {
      batchAppend: (call: AppendCall) =>
        call.on("data", (request) => void this.#append(call, request)).on("end", () => call.end()),
      read: (call: ReadCall) => void this.#read(call),
      delete: (call: any, reply: any) => {
        this.log.softDelete(getStreamName(call.request.getOptions()));
        reply(null, new streams.DeleteResp());
      },
      tombstone: (call: any, reply: any) => {
        this.log.tombstone(getStreamName(call.request.getOptions()));
        reply(null, new streams.TombstoneResp());
      },
    });
    this.port = await new Promise((resolve, reject) =>
      server.bindAsync(`127.0.0.1:${this.port}`, this.credentials, (error, port) =>
        error ? reject(error) : resolve(port),
      ),
    );
    return this;
  }

  /** The data of every record that this node has not scavenged. */
  readFiles() {
    return this.scavenger.readFiles(this.log);
  }

  /** Closes every connection, as a killed server does. */
  stop() {
    this.#server?.forceShutdown();
    this.#server = undefined;
  }

  /** This node's view of the cluster. */
  #getClusterInfo() {
    const { LEADER, FOLLOWER } = gossip.MemberInfo.VNodeState;
    const members = [this, ...this.peers].map((node) =>
      new gossip.MemberInfo()
        .setIsAlive(node.#server !== undefined)
        .setState(node === (this.leader ?? this) ? LEADER : FOLLOWER)
        .setHttpEndPoint(new gossip.EndPoint().setAddress("127.0.0.1").setPort(node.port)),
    );
    return new gossip.ClusterInfo().setMembersList(members);
  }

  #authenticate(call: AppendCall | ReadCall) {
    const [user, password] = atob(String(call.metadata.get("authorization")[0] ?? "").slice("Basic ".length)).split(
      ":",
    );
    return password !== undefined && this.users.get(user!) === password ? user : undefined;
  }

  #isAllowed(call: AppendCall | ReadCall, stream: string, action: "r" | "w") {
    const permission = stream.startsWith("$$") ? `$m${action}` : `$${action}`;
    const roles = this.log.getMetadata(stream.replace(/^\$\$/, "")).$acl?.[permission] ?? this.defaultAcl[permission];
    return this.users.size === 0 || (roles?.includes(this.#authenticate(call)) ?? true);
  }

  #tryReject(call: AppendCall | ReadCall) {
    if (this.users.size > 0 && this.#authenticate(call) === undefined)
      return failCall(call, status.UNAUTHENTICATED, {});
    if (this.leader === undefined || call.metadata.get("requires-leader")[0] !== "true") return false;
    const leader = { "leader-endpoint-host": "127.0.0.1", "leader-endpoint-port": String(this.leader.port) };
    return failCall(call, status.NOT_FOUND, { exception: "not-leader", ...leader });
  }

  async #append(call: AppendCall, request: BatchAppendReq) {
    this.counts.appends += 1;
    const fault = this.faults.appends.shift();
    if (fault === "hang" || this.#tryReject(call)) return;
    const options = request.getOptions()!;
    const records = request.getProposedMessagesList().map((message) => ({
      id: message.getId()!.getString(),
      type: message.getMetadataMap().get("type")!,
      contentType: message.getMetadataMap().get("content-type")!,
      data: message.getData_asU8(),
      metadata: message.getCustomMetadata_asU8(),
    }));
    const expected = options.hasAny() ? "any" : options.hasNoStream() ? -1 : Number(options.getStreamPosition());
    const rejection =
      (!this.#isAllowed(call, getStreamName(options), "w") && "AccessDenied") ||
      (records.some((record) => measureAppend([record]) > this.maxEventBytes) && "MaximumAppendEventSizeExceeded") ||
      (measureAppend(records) > MAX_APPEND_BYTES && "MaximumAppendSizeExceeded");
    const written = rejection || this.log.append(getStreamName(options), expected, records);
    await this.onWrite?.(getStreamName(options));
    if (fault === "lose_reply") return;
    if (fault === "drop_after_write") return void call.emit("error", UNAVAILABLE);
    const outcome = fault === "time_out_after_write" ? "Timeout" : written;
    const reply = new streams.BatchAppendResp()
      .setCorrelationId(request.getCorrelationId())
      .setStreamIdentifier(options.getStreamIdentifier());
    if (typeof outcome === "string") reply.setError(createErrorStatus(outcome));
    else reply.setSuccess(new streams.BatchAppendResp.Success().setCurrentRevision(String(outcome.revision)));
    call.write(reply);
  }

  async #read(call: ReadCall) {
    if (this.#tryReject(call)) return;
    const options = call.request.getOptions()!;
    const [start, isSubscription] = [options.getStream()!, options.hasSubscription()];
    const [stream, { log }] = [getStreamName(start), this];
    if (!this.#isAllowed(call, stream, "r"))
      return void failCall(call, status.PERMISSION_DENIED, { exception: "access-denied" });
    const fault = this.faults[isSubscription ? "subscriptions" : "reads"].shift();
    const cancelled = new AbortController();
    call.on("cancelled", () => cancelled.abort());
    const waitFor = (emitter: NodeJS.EventEmitter, name: string) => once(emitter, name, cancelled).catch(() => {});
    if (log.getStatus(stream) === "deleted") {
      return void failCall(call, status.FAILED_PRECONDITION, { exception: "stream-deleted", "stream-name": stream });
    }

    let revision = start.hasEnd() ? log.listRecords(stream).length - 1 : Number(start.getRevision());
    if (isSubscription) {
      if (start.hasRevision()) revision += 1;
      this.counts.openSubscriptions += 1;
      cancelled.signal.addEventListener("abort", () => (this.counts.openSubscriptions -= 1));
      call.write(new streams.ReadResp().setConfirmation(new streams.ReadResp.SubscriptionConfirmation()));
    } else {
      this.counts.reads += 1;
      if (log.getStatus(stream) === "missing" && fault === undefined) {
        const notFound = new streams.ReadResp.StreamNotFound().setStreamIdentifier(start.getStreamIdentifier());
        call.write(new streams.ReadResp().setStreamNotFound(notFound));
      }
    }

    for (let sentCount = 0; !cancelled.signal.aborted && (isSubscription || sentCount < Number(options.getCount()));) {
      if (sentCount === fault?.afterEvents) {
        if (fault.mode === "error") call.emit("error", UNAVAILABLE);
        if (fault.mode === "end") break;
        return;
      }
      revision = Math.max(revision, log.getFirstRevision(stream));
      const record = log.listRecords(stream)[revision];
      if (record === undefined && !isSubscription) break;
      if (record === undefined) {
        await waitFor(log, stream);
        continue;
      }
      sentCount += 1;
      this.counts.bytesRead += record.data.length;
      if (!call.write(createEventResponse(stream, revision++, record))) await waitFor(call, "drain");
    }
    call.end();
  }
}

function createCallError(code: status, headers: Record<string, string>) {
  const metadata = new Metadata();
  for (const [name, value] of Object.entries(headers)) metadata.set(name, value);
  return { code, details: headers["exception"], metadata };
}

function failCall(call: AppendCall | ReadCall, code: status, headers: Record<string, string>) {
  call.emit("error", createCallError(code, headers));
  return true;
}

/** A status whose details are an empty message of that type. */
function createErrorStatus(type: string) {
  const url = Buffer.from(`type.googleapis.com/event_store.client.${type}`);
  // Field 3, `details`, holding field 1, `type_url`. The client package does not export the class for it.
  const error = statuses.Status.deserializeBinary(Uint8Array.of(0x1a, url.length + 2, 0x0a, url.length, ...url));
  return error.setMessage(type);
}

function createEventResponse(stream: string, revision: number, { id, type, contentType, data, metadata }: LogRecord) {
  const event = new streams.ReadResp.ReadEvent.RecordedEvent()
    .setId(new shared.UUID().setString(id))
    .setStreamIdentifier(new shared.StreamIdentifier().setStreamName(Buffer.from(stream)))
    .setStreamRevision(String(revision))
    .setData(data)
    .setCustomMetadata(metadata);
  event.getMetadataMap().set("type", type).set("content-type", contentType);
  return new streams.ReadResp().setEvent(new streams.ReadResp.ReadEvent().setEvent(event));
}
