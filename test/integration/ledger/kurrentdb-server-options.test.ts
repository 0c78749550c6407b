// KurrentDB's users, ACLs, TLS, limits and cluster sizes, on the fake server.
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:net";
import type { AddressInfo } from "node:net";
import { join } from "node:path";
import { ServerCredentials } from "@grpc/grpc-js";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { parseKurrentDbLocation } from "../../../src/storage/ledger/kurrentdb/kurrentdb-location.ts";
import { getSnapshotStream, toHead } from "../../../src/storage/ledger/ledger.ts";
import { openLedger } from "../../../src/storage/open-ledger.ts";
import { openKurrentDbLedger, startFakeCluster, startFakeKurrentServer } from "../../support/kurrentdb-server.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { appendCommits, readCommits } from "./conformance.ts";
import { createRedaction } from "./removal-conformance.ts";

const openWithoutRetries = (url: string) => openKurrentDbLedger(url, { retryTimeoutMs: 0 });

test.each(["kurrentdb", "kurrentdb+discover", "kurrent", "kdb", "esdb"])("a %s:// URL is opened", async (scheme) => {
  const server = await startFakeKurrentServer();
  const ledger = await openLedger(server.url.replace("esdb", scheme));
  onTestFinished(() => ledger.close());
  await appendCommits(ledger, "p", [1]);
  expect(server.log.listRecords("leasehold-p")).toHaveLength(1);
});

describe("on a server with users and without TLS", () => {
  async function startWithUsers() {
    const server = await startFakeKurrentServer();
    for (const user of ["owner", "auditor", "outsider"]) server.users.set(user, "secret");
    const getUrl = (login: string, options = "") => server.url.replace("://", `://${login}@`) + options;
    const openAsUser = (user: string, options?: string) => openWithoutRetries(getUrl(`${user}:secret`, options));
    return { server, getUrl, logIn: openAsUser };
  }

  test("a wrong password is reported without a retry", async () => {
    const { server, getUrl } = await startWithUsers();
    const ledger = await openLedger(getUrl("owner:wrong"));
    onTestFinished(() => ledger.close());
    await expect(ledger.listPools()).rejects.toThrow(/check the user and password/);
    expect(server.counts.reads).toBe(0);
  });

  test("each stream is restricted to the ledger's user and to streamAcl", async () => {
    const { server, logIn: openAsUser } = await startWithUsers();
    const commits = await appendCommits(openAsUser("owner", "&streamAcl=auditor"), "p", [1]);
    expect(await readCommits(openAsUser("auditor"), "p")).toEqual(commits);
    await expect(readCommits(openAsUser("outsider"), "p")).rejects.toThrow(/denied access/);
    const roles = ["owner", "auditor"];
    for (const stream of ["-p", "_import-p", "_manifest-p", "_snapshots-p", "_pools", "_access", "_deletions"]) {
      expect(server.log.getMetadata(`leasehold${stream}`)).toEqual({
        $acl: { $r: roles, $w: roles, $mr: roles, $mw: roles, $d: ["$admins"] },
      });
    }
  });

  test("a stream without an ACL gets one at the next connection's append, and an existing ACL stays", async () => {
    const { server, logIn: openAsUser } = await startWithUsers();
    await appendCommits(openAsUser("owner", "&streamAcl=none"), "p", [1]);
    expect(server.log.getMetadata("leasehold-p")).toEqual({});
    await appendCommits(openAsUser("owner"), "p", [2]);
    await appendCommits(openAsUser("owner", "&streamAcl=auditor"), "p", [3]);
    expect(server.log.getMetadata("leasehold-p").$acl.$r).toEqual(["owner"]);
  });

  test("snapshots, archives and manifests get the ACL of their pool, and a truncation keeps it", async () => {
    const { server, logIn: openAsUser } = await startWithUsers();
    const $acl = { $r: ["owner", "auditor"], $w: ["owner"], $mr: ["owner", "auditor"], $mw: ["owner"] };
    server.log.appendJson("$$leasehold-p", "$metadata", { $acl });
    const ledger = openAsUser("owner", "&streamAcl=none");
    for (const stream of ["p", getSnapshotStream("p", "1")]) {
      await appendCommits(ledger, stream, [1], [2]);
      await ledger.redact(stream, createRedaction(1));
      expect(await readCommits(openAsUser("auditor"), stream)).toHaveLength(2);
    }
    const streams = server.log.listStreams().filter((stream) => /^leasehold\w*-/.test(stream));
    expect(streams.map((stream) => server.log.getMetadata(stream).$acl)).toEqual(Array(7).fill($acl));
  });

  test("a purge says what is left to do, unless the user may scavenge", async () => {
    const { server, logIn: openAsUser } = await startWithUsers();
    const ledger = openAsUser("owner");
    await appendCommits(ledger, "p", ["secret"]);
    await ledger.deleteStream("p");
    expect(await ledger.purge()).toMatch(/the user in the ledger's URL may not scavenge;.* twice$/);
    expect(server.readFiles()).toContain("secret");
    server.operators.add("owner");
    expect(await ledger.purge()).toBeUndefined();
    expect(server.readFiles()).not.toContain("secret");
  });

  test("the metadata of a deleted stream is not rewritten", async () => {
    const { server, logIn: openAsUser } = await startWithUsers();
    server.log.softDelete("leasehold_access");
    await appendCommits(openAsUser("owner"), "p", [1]);
    expect(server.log.listRecords("$$leasehold_access")).toHaveLength(1);
  });

  test("a user who may not write metadata can still append", async () => {
    const { server, logIn: openAsUser } = await startWithUsers();
    server.defaultAcl = { $mw: ["$admins"] };
    await appendCommits(openAsUser("owner"), "p", [1]);
    expect([server.log.listRecords("leasehold-p").length, server.log.getMetadata("leasehold-p")]).toEqual([1, {}]);
  });
});

async function startTlsServer(subjectAltName: string) {
  const [key, certificate] = [join(createTempDir(), "key.pem"), join(createTempDir(), "certificate.pem")];
  const request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=localhost -addext";
  execFileSync(
    "openssl",
    [...request.split(" "), `subjectAltName=${subjectAltName}`, "-keyout", key, "-out", certificate],
    { stdio: "ignore" },
  );
  const server = await startFakeKurrentServer();
  server.stop();
  server.credentials = ServerCredentials.createSsl(null, [
    { private_key: readFileSync(key), cert_chain: readFileSync(certificate) },
  ]);
  await server.start();
  return { server, key, certificate };
}

test("a node's IP address is verified against its certificate", async () => {
  const listPools = ({ server, certificate }: Awaited<ReturnType<typeof startTlsServer>>) =>
    openWithoutRetries(`kurrentdb://127.0.0.1:${server.port}?tlsCAFile=${certificate}`).listPools();
  expect(await listPools(await startTlsServer("IP:127.0.0.1"))).toEqual([]);
  await expect(listPools(await startTlsServer("IP:127.0.0.2,DNS:ip-address.invalid"))).rejects.toThrow(
    /127.0.0.1 is not in the cert's list/,
  );
});

test("a certificate is verified unless tlsVerifyCert is false, and a user certificate names the ACL's user", async () => {
  const { server, key, certificate } = await startTlsServer("DNS:localhost");
  const url = `kurrentdb://localhost:${server.port}`;
  await expect(openWithoutRetries(url).listPools()).rejects.toThrow(/self-signed certificate/);
  expect(await openWithoutRetries(`${url}?tlsVerifyCert=false`).listPools()).toEqual([]);
  expect(await openWithoutRetries(`${url}?tlsCAFile=${certificate}`).listPools()).toEqual([]);
  expect(parseKurrentDbLocation(`${url}?userCertFile=${certificate}&userKeyFile=${key}`).aclRoles).toEqual([
    "localhost",
  ]);
});

test("an event over MaxAppendEventSize is rejected without a retry", async () => {
  const server = await startFakeKurrentServer();
  const ledger = await openLedger(server.url);
  onTestFinished(() => ledger.close());
  await appendCommits(ledger, "p", [1]);
  server.maxEventBytes = 10_000;
  const appendCount = server.counts.appends;
  await expect(appendCommits(ledger, "p", ["x".repeat(10_000)])).rejects.toMatchObject({
    code: "ledger_unsupported",
    message: expect.stringContaining("MaxAppendEventSize"),
  });
  expect(server.counts.appends).toBe(appendCount + 1);
});

test("neither discovery nor the ledger's calls go through an HTTP proxy", async () => {
  let connectionCount = 0;
  const proxy = createServer((socket) => {
    connectionCount += 1;
    socket.destroy();
  }).listen(0, "127.0.0.1");
  await once(proxy, "listening");
  onTestFinished(() => {
    proxy.close();
    vi.unstubAllEnvs();
  });
  for (const name of ["grpc_proxy", "http_proxy"])
    vi.stubEnv(name, `http://127.0.0.1:${(proxy.address() as AddressInfo).port}`);
  for (const name of ["no_grpc_proxy", "no_proxy"]) vi.stubEnv(name, "");
  const server = await startFakeKurrentServer();
  await appendCommits(openWithoutRetries(server.url.replace("esdb", "kurrentdb+discover")), "p", [1]);
  expect([connectionCount, server.log.listRecords("leasehold-p").length]).toEqual([0, 1]);
});

test("of seven listed nodes four confirm a leader and three do not, unless clusterSize is three", async () => {
  const nodes = await startFakeCluster(7);
  const [leader] = nodes;
  for (const node of nodes.slice(4)) node.stop();
  const [commit] = await appendCommits(openWithoutRetries(leader.url), "p", [1]);
  nodes[3]!.stop();
  await expect(openWithoutRetries(leader.url).readHead("p")).rejects.toThrow(/no majority of the cluster's 7 nodes/);
  expect(await openWithoutRetries(`${leader.url}&clusterSize=3`).readHead("p")).toEqual(toHead(commit!));
});
