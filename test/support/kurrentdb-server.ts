import { onTestFinished } from "vitest";
import { KurrentDbLedger } from "../../src/storage/ledger/kurrentdb/kurrentdb-ledger.ts";
import type { KurrentDbLedgerOptions } from "../../src/storage/ledger/kurrentdb/kurrentdb-ledger.ts";
import { FakeKurrentServer } from "./fake-kurrentdb-server.ts";
import { createLedgerUrl, getRealServerUrl } from "./test-ledger.ts";

/** Starts a fake server for tests that inject faults. It stops when the test ends. */
export async function startFakeKurrentServer() {
  const server = await new FakeKurrentServer().start();
  onTestFinished(() => server.stop());
  return server;
}

/** Starts fake nodes that list each other in gossip. The first is the leader. Each has its own log. */
export async function startFakeCluster(nodeCount: number) {
  const nodes = await Promise.all(Array.from({ length: nodeCount }, startFakeKurrentServer));
  for (const node of nodes) node.peers = nodes.filter((other) => other !== node);
  for (const node of nodes.slice(1)) node.leader = nodes[0];
  return nodes as [FakeKurrentServer, FakeKurrentServer, FakeKurrentServer, ...FakeKurrentServer[]];
}

/** The ledger is closed when the test ends. */
export function openKurrentDbLedger(url: string, options?: KurrentDbLedgerOptions) {
  const ledger = new KurrentDbLedger(url, options);
  onTestFinished(() => ledger.close());
  return ledger;
}

/**
 * Returns the URL of a new, empty ledger on the server at LEASEHOLD_TEST_ESDB_URL, or else on a fake server. The fake
 * runs in this process, so the test must not block the event loop (no `spawnSync`).
 */
export async function createKurrentdbUrl() {
  return createLedgerUrl(getRealServerUrl() ?? (await startFakeKurrentServer()).url);
}
