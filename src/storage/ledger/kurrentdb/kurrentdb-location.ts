// The nodes of a KurrentDB ledger, and how to connect to them. The password is used only in the authorization header.
import { X509Certificate } from "node:crypto";
import { readFileSync } from "node:fs";
import { isIP } from "node:net";
import { checkServerIdentity } from "node:tls";
import type { EndPoint } from "@kurrent/kurrentdb-client";
import { credentials, Metadata } from "@grpc/grpc-js";
import type { ChannelCredentials } from "@grpc/grpc-js";
import { gossip, GossipClient, shared } from "./kurrentdb-grpc.ts";
import type { MemberInfo } from "./kurrentdb-grpc.ts";
import { parseKurrentDbUrl } from "./kurrentdb-url.ts";
import type { KurrentDbUrl } from "./kurrentdb-url.ts";
import { LedgerError } from "../ledger.ts";

const CHANNEL_OPTIONS = {
  // With the shared pool, a new session would inherit the dead socket or the long backoff of the previous one.
  "grpc.use_local_subchannel_pool": 1,
  "grpc.enable_retries": 0,
  // Otherwise `http_proxy` and `https_proxy` route the ledger's traffic through a proxy, even to loopback.
  "grpc.enable_http_proxy": 0,
  // The server's maximum event size, so that a large foreign record is reported as foreign.
  "grpc.max_receive_message_length": 17 * 1024 * 1024,
};

/** grpc-js sends the host as the TLS server name, and Node.js throws if that is an IP address. */
const IP_ADDRESS_OPTIONS = { ...CHANNEL_OPTIONS, "grpc.ssl_target_name_override": "ip-address.invalid" };

export interface KurrentDbLocation {
  /** Safe to print. */
  readonly name: string;
  /** Prefix of every stream name, so that several ledgers can share a server. */
  readonly prefix: string;
  /** The users and groups that may use the ledger's streams. Undefined if Leasehold sets no ACL. */
  readonly aclRoles: readonly string[] | undefined;
  /** The number of voting nodes, if the URL gives it. */
  readonly clusterSize: number | undefined;
  /** A lower bound on the number of nodes. Gossip omits one that has been down for 30 minutes. */
  readonly minNodeCount: number;
  connect<Stub>(
    Stub: new (target: string, credentials: ChannelCredentials, options: object) => Stub,
    node: EndPoint,
  ): Stub;
  createHeaders(): Metadata;
  /** The only node, or the leader according to gossip. */
  findNode(): Promise<EndPoint>;
}

export function formatEndPoint({ address, port }: EndPoint): string {
  return `${address}:${port}`;
}

export function getEndPoint(member: MemberInfo): EndPoint {
  return member.getHttpEndPoint()!.toObject();
}

export function isLiveLeader(member: MemberInfo): boolean {
  return member.getIsAlive() && member.getState() === gossip.MemberInfo.VNodeState.LEADER;
}

export function parseKurrentDbLocation(urlString: string): KurrentDbLocation {
  const url = parseKurrentDbUrl(urlString);
  const { hosts, login, streamPrefix: prefix, streamAcl, clusterSize } = url;
  // With a dash or an underscore, the stream names of two ledgers could collide.
  if (!/^[A-Za-z0-9.]{1,64}$/.test(prefix)) {
    throw new LedgerError("ledger_unsupported", "streamPrefix in the ledger's URL must be 1 to 64 of A-Z a-z 0-9 .");
  }
  const tls = url.tls ? loadTlsFiles(url) : undefined;
  const user = login?.split(":")[0] ?? tls?.certificateUser;
  const location: KurrentDbLocation = {
    name: hosts.map(formatEndPoint).join(","),
    prefix,
    aclRoles: user === undefined || streamAcl === "none" ? undefined : [user, ...(streamAcl?.split(",") ?? [])],
    clusterSize,
    minNodeCount: clusterSize ?? hosts.length,
    connect: (Stub, node) =>
      new Stub(
        `dns:${formatEndPoint(node)}`,
        tls?.createCredentials(node.address) ?? credentials.createInsecure(),
        isIP(node.address) ? IP_ADDRESS_OPTIONS : CHANNEL_OPTIONS,
      ),
    createHeaders() {
      const headers = new Metadata();
      headers.set("connection-name", encodeURIComponent(url.connectionName));
      // A follower would serve reads from a lagging log.
      headers.set("requires-leader", "true");
      if (login !== undefined) headers.set("authorization", `Basic ${Buffer.from(login).toString("base64")}`);
      return headers;
    },
    findNode: async () => (url.isDiscovery || hosts.length > 1 ? discoverLeader(location, url) : hosts[0]!),
  };
  return location;
}

/** Starts at a random seed, so that a seed with a stale view is not used every time. */
async function discoverLeader(location: KurrentDbLocation, { hosts, gossipTimeout }: KurrentDbUrl): Promise<EndPoint> {
  let failure: unknown = new Error("no seed knows a leader");
  const offset = Math.floor(Math.random() * hosts.length);
  for (const seed of [...hosts.slice(offset), ...hosts.slice(0, offset)]) {
    const client = location.connect(GossipClient, seed);
    try {
      const members = await new Promise<MemberInfo[]>((resolve, reject) => {
        const options = { deadline: Date.now() + 1000 * gossipTimeout };
        client.read(new shared.Empty(), location.createHeaders(), options, (error, info) =>
          error ? reject(error) : resolve(info.getMembersList()),
        );
      });
      const leader = members.find(isLiveLeader);
      if (leader !== undefined) return getEndPoint(leader);
    } catch (error) {
      failure = error;
    } finally {
      client.close();
    }
  }
  throw failure;
}

function loadTlsFiles(url: KurrentDbUrl): {
  createCredentials: (address: string) => ChannelCredentials;
  certificateUser: string | undefined;
} {
  try {
    const [authority, key, certificate] = [url.tlsCAFile, url.userKeyFile, url.userCertFile].map((path) =>
      path === undefined ? null : readFileSync(path),
    );
    const createCredentials = (address: string): ChannelCredentials =>
      credentials.createSsl(authority, key, certificate, {
        rejectUnauthorized: url.tlsVerifyCert,
        checkServerIdentity: (_serverName, serverCertificate) => checkServerIdentity(address, serverCertificate),
      });
    // Throws now if the files are invalid.
    createCredentials("");
    return {
      createCredentials,
      // The server takes a user certificate's common name as the user name.
      certificateUser: certificate ? /^CN=(.*)$/m.exec(new X509Certificate(certificate).subject)?.[1] : undefined,
    };
  } catch (cause) {
    const message = `the TLS files in the ledger's URL cannot be used: ${(cause as Error).message}`;
    throw new LedgerError("ledger_unsupported", message, { cause });
  }
}
