// The client package's generated gRPC stubs and messages. It does not export them, so its version is pinned, and this is
// the only file that imports them by path.
export { GossipClient } from "@kurrent/kurrentdb-client/generated/kurrentdb/protocols/v1/gossip_grpc_pb.js";
export { default as gossip } from "@kurrent/kurrentdb-client/generated/kurrentdb/protocols/v1/gossip_pb.js";
export type { MemberInfo } from "@kurrent/kurrentdb-client/generated/kurrentdb/protocols/v1/gossip_pb.js";
export { OperationsClient } from "@kurrent/kurrentdb-client/generated/kurrentdb/protocols/v1/operations_grpc_pb.js";
export { default as operations } from "@kurrent/kurrentdb-client/generated/kurrentdb/protocols/v1/operations_pb.js";
export type { ScavengeResp } from "@kurrent/kurrentdb-client/generated/kurrentdb/protocols/v1/operations_pb.js";
export { default as shared } from "@kurrent/kurrentdb-client/generated/kurrentdb/protocols/v1/shared_pb.js";
export type { StreamIdentifier } from "@kurrent/kurrentdb-client/generated/kurrentdb/protocols/v1/shared_pb.js";
export { StreamsClient } from "@kurrent/kurrentdb-client/generated/kurrentdb/protocols/v1/streams_grpc_pb.js";
export { default as streams } from "@kurrent/kurrentdb-client/generated/kurrentdb/protocols/v1/streams_pb.js";
export type {
  BatchAppendReq,
  BatchAppendResp,
  ReadReq,
  ReadResp,
} from "@kurrent/kurrentdb-client/generated/kurrentdb/protocols/v1/streams_pb.js";
