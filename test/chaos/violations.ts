// Compares the replies that clients, members and workers received with the ledger, and lists the violated guarantees.
import { isDeepStrictEqual } from "node:util";
import type { PoolEvent } from "leasehold";
import type { SubmissionRecord } from "./clients.ts";

/** A line of the members' and workers' journal. `name` is the execution id or the container id. */
export interface JournalEntry {
  action: "enter" | "own" | "write" | "leave";
  at: number;
  pid: number;
  id: string;
  token: number;
  tenantId: string;
  name: string;
  value?: string;
}

export interface RunRecord {
  events: PoolEvent[];
  submissions: SubmissionRecord[];
  journalEntries: JournalEntry[];
  cursors: string[];
}

const FINAL_STATUSES = ["completed", "failed", "cancelled"];

const filterByType = (events: any[], ...types: PoolEvent["type"][]) =>
  events.filter(({ type }) => types.includes(type));
const getWorkKey = ({ tenantId, executionId, containerId, name }: any) =>
  `${tenantId}/${executionId ?? containerId ?? name}`;

function* checkOutcomes({ events, submissions }: RunRecord) {
  const queued = Map.groupBy(filterByType(events, "ExecutionQueued"), ({ data }) => getWorkKey(data));
  const endings = Map.groupBy<string, any>(
    events.filter(({ type, data }: any) => type === "ExecutionCancelled" || FINAL_STATUSES.includes(data.status)),
    ({ data }) => getWorkKey(data),
  );
  for (const [workKey, { length }] of queued) {
    if (length > 1) yield `${workKey} was accepted ${length} times`;
    if (endings.get(workKey)?.length !== 1) yield `${workKey} has ${endings.get(workKey)?.length ?? 0} outcomes`;
  }
  for (const each of submissions.filter(({ isAcknowledged }) => isAcknowledged)) {
    const workKey = getWorkKey(each);
    const [ending] = endings.get(workKey) ?? [];
    const recorded = { status: ending?.data.status ?? "cancelled", output: ending?.payload?.output ?? null };
    if (!isDeepStrictEqual(queued.get(workKey)?.[0].payload.input, each.input))
      yield `the submit of ${workKey} is lost`;
    else if (!isDeepStrictEqual(each.outcome, recorded)) yield `${workKey}: the client received a different outcome`;
    if (each.isCancelled && recorded.status !== "cancelled") yield `the cancel of ${workKey} is lost`;
    if (recorded.status === "completed" && recorded.output !== ending.data.token) {
      yield `${workKey} has the output of another lease`;
    }
  }
}

function* checkWrites({ events, journalEntries }: RunRecord) {
  const written = filterByType(events, "StateWritten");
  const recorded = new Set(written.map(({ data, payload }) => `${data.token} ${payload.value}`));
  for (const { action, token, value } of journalEntries) {
    if (action === "write" && !recorded.has(`${token} ${value}`)) yield `write ${value} of lease ${token} is lost`;
  }
  const childSubmissions = filterByType(events, "ExecutionQueued").filter(({ data }) => data.pipeline === "row");
  const rows = Map.groupBy(childSubmissions, ({ data, payload }) => `${data.tenantId}/${payload.input.source}`);
  for (const [instance, instanceWrites] of Map.groupBy(written, ({ data }) => `${data.tenantId}/${data.instance}`)) {
    const values = instanceWrites.map(({ payload }) => payload.value);
    const mismatchIndex = values.findIndex((value, index) => Number(value) !== index + 1);
    if (mismatchIndex >= 0) yield `the count of ${instance} goes from ${mismatchIndex} to ${values[mismatchIndex]}`;
    const submittedRows = rows.get(instance)?.map(({ payload }) => payload.input.row);
    if (instanceWrites[0].data.executionId === null && !isDeepStrictEqual(submittedRows, values)) {
      yield `${instance} skipped or duplicated a row`;
    }
  }
}

function* checkTenancy({ events, journalEntries }: RunRecord) {
  const grants = Map.groupBy(filterByType(events, "LeaseGranted", "ContainerAssigned"), ({ data }) => data.token);
  const transitions = journalEntries.filter(({ action }) => action === "enter" || action === "leave");
  for (const entry of transitions) {
    const { data } = grants.get(entry.token)?.[0] ?? { data: {} };
    if (data.memberId !== entry.id || getWorkKey(data) !== getWorkKey(entry))
      yield `lease ${entry.token} ran without its grant`;
  }
  // Containers are excluded: one is entered again after each failure, and a worker runs many concurrently.
  const memberTransitions = transitions.filter(({ token }) => grants.get(token)?.[0].type === "LeaseGranted");
  for (const [token, { length }] of Map.groupBy(memberTransitions, (entry) => entry.token)) {
    if (length > 2) yield `lease ${token} was started twice`;
  }
  for (const entries of Map.groupBy(memberTransitions, ({ id, pid }) => `${id} ${pid}`).values()) {
    for (const [index, entry] of entries.entries()) {
      const previous = entries[index - 1];
      if (entry.action === "enter" && previous?.action === "enter") {
        yield `${entry.tenantId} entered ${entry.id} before ${previous.tenantId} had left`;
      }
    }
  }
}

function* checkOwnership({ journalEntries }: RunRecord) {
  const claims = journalEntries.filter(({ action }) => action === "own").sort((a, b) => a.at - b.at);
  for (const [workKey, entries] of Map.groupBy(claims, getWorkKey)) {
    const staleClaim = entries.find(({ token }, index) => token < (entries[index - 1]?.token ?? 0));
    if (staleClaim !== undefined)
      yield `${workKey} had two unfenced holders; the earlier was lease ${staleClaim.token}`;
  }
}

function* checkSubscription({ events, cursors }: RunRecord) {
  const mismatchIndex = events.findIndex(({ cursor }, index) => cursor !== cursors[index]);
  if (mismatchIndex >= 0) yield `the subscriber got ${cursors[mismatchIndex]} instead of event ${mismatchIndex + 1}`;
}

export function findViolations(runRecord: RunRecord) {
  return [checkOutcomes, checkWrites, checkTenancy, checkOwnership, checkSubscription].flatMap((check) => [
    ...check(runRecord),
  ]);
}
