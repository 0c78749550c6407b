// Histories for the audit tests: valid ones from the real rules, and forged ones with a valid hash chain.
import { copyFileSync, mkdtempDisposableSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { formatExportLines as formatCommitLines } from "../../src/audit/export-lines.ts";
import { verifyHistory } from "../../src/audit/history.ts";
import { auditHistory } from "../../src/audit/verify.ts";
import { decodeCommit, sealCommit } from "../../src/storage/ledger/chain.ts";
import { CommitBuilder } from "../../src/storage/ledger/commit-builder.ts";
import { toEventRecords } from "../../src/storage/ledger/event-records.ts";
import type { EventRecord } from "../../src/storage/ledger/event-records.ts";
import { FactsEncoder } from "../../src/storage/ledger/facts.ts";
import { EMPTY_HEAD } from "../../src/storage/ledger/ledger.ts";
import type { Commit } from "../../src/storage/ledger/ledger.ts";
import { systemRandom } from "../../src/platform/random.ts";
import { assembleCommits, parseRecord, readRecords } from "./records.ts";
import { openLedger } from "../../src/storage/open-ledger.ts";
import { Driver } from "./driver.ts";
import { createTempDir } from "./temp-dir.ts";

export async function* toAsyncIterable<Item>(items: Iterable<Item>) {
  yield* items;
}

export const auditEvents = (history: readonly EventRecord[]) => auditHistory(verifyHistory(toAsyncIterable(history)));

/**
 * Appends unchecked events to a copy of `history`. Each is one commit, by default at the time of the previous event.
 */
export function appendForgedEvents(
  history: readonly EventRecord[],
  ...forgedEvents: { type: string; data: object; at?: string }[]
) {
  const events = [...history];
  for (const { type, data, at = parseRecord(events.at(-1)!).at } of forgedEvents) {
    const builder = new CommitBuilder<any>(events.at(-1) ?? EMPTY_HEAD, Date.parse(at), systemRandom);
    builder.add({ type, data }, "forged", { subject: "controller" });
    events.push(...toEventRecords(builder.seal()));
  }
  return events;
}

export function encodeFacts(events: readonly any[]) {
  const facts = new FactsEncoder();
  for (const event of events) facts.add(event, event.at, event.correlationId, event.actor, event.requestDigest);
  return facts.serialize();
}

/** The first `length` events. If that splits a commit, its first part is sealed as a commit of its own. */
export function truncateHistory(history: readonly EventRecord[], length: number) {
  const commit = assembleCommits(history).find(({ position }) => position >= length)!;
  const { previous } = commit;
  const count = length - previous.position;
  const sealed = sealCommit(
    previous,
    encodeFacts(decodeCommit(commit).slice(0, count)),
    commit.payloads.slice(0, count),
  );
  return [...history.slice(0, previous.position), ...toEventRecords(sealed)];
}

/** The position of the first event of the commit that has `position`. */
export function getCommitStart(history: readonly EventRecord[], position: number) {
  return history.findIndex(({ hash }) => hash === history[position - 1]!.hash) + 1;
}

/** Two tenants' work, with payloads, state, a container and a member that times out. */
export function createSmallPool() {
  const driver = new Driver();
  driver.submit("acme", "a1", { instance: "shop", input: { secret: "acme-secret", text: "é 😀 \u2028 \u009b" } });
  driver.submit("zeta", "z1", { input: { secret: "zeta-secret" } });
  driver.advanceTime(1_000);
  const member = driver.registerProcess("m1");
  member.sendRequest("commit", { token: member.listLeases()[0]!.token, sequence: 1, state: { cursor: "acme-cursor" } });
  driver.advanceTime(1_000);
  member.release("completed", { output: "acme-output", workMs: 5 });
  driver.advanceTime(1_000);
  member.timeOut();
  driver.registerProcess("m2").release("failed", { error: { code: "boom", message: "zeta-error" } });
  driver.sendRequest("retry", { tenantId: "zeta", executionId: "z1", actor: "dana", correlationId: "the-retry" });
  driver.sendRequest("ensureContainer", { tenantId: "acme", containerId: "poller", metadata: "acme-metadata" });
  driver.registerProcess("w1", { role: "worker" });
  return driver;
}

/** Writes `commits` unchanged to the ledger at `location`, one at a time. */
export async function writeCommits(location: string, commits: readonly Commit[], pool = "etl") {
  const ledger = await openLedger(location);
  for (const commit of commits) await ledger.append(pool, commit);
  await ledger.close();
  return location;
}

export const writeHistory = (location: string, history: readonly EventRecord[], pool = "etl") =>
  writeCommits(location, assembleCommits(history), pool);

/** Opening a ledger creates WAL files in its directory, so the fixture itself is never opened. */
export function copyFormat1Fixture(dataDir = createTempDir()) {
  copyFileSync(new URL("../fixtures/format-1.db", import.meta.url), join(dataDir, "ledger.db"));
  return dataDir;
}

export async function readFormat1History() {
  using directory = mkdtempDisposableSync(join(tmpdir(), "leasehold-test-"));
  const ledger = await openLedger(join(copyFormat1Fixture(directory.path), "ledger.db"), { isReadOnly: true });
  return await readRecords(ledger, "etl").finally(() => ledger.close());
}

export const createLedgerFile = (history: readonly EventRecord[]) =>
  writeHistory(join(createTempDir(), "ledger.db"), history);

export function formatExportLines(history: readonly EventRecord[]) {
  return assembleCommits(history).flatMap((commit) => formatCommitLines(commit));
}

export function writeExportFile(content: string[] | string | Buffer) {
  const path = join(createTempDir(), "export.jsonl");
  writeFileSync(path, Array.isArray(content) ? `${content.join("\n")}\n` : content);
  return path;
}
