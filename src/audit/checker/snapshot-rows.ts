// The parts of a snapshot's rows that the checker starts from. These schemas are its own, and not the projections'.
import { z } from "zod";
import { eventData, executionStatus } from "../../events/catalog.ts";
import { fail } from "./violation.ts";

const string = z.string();
const integer = z.int();
const { settings, tenantDefaults } = eventData.PoolConfigured.shape;
const tenantSettings = tenantDefaults.unwrap();
const turn = z.object({ turn: integer.nullable(), grantsThisTurn: integer });

const rowSchemas = {
  progress: z.object({ position: integer, at: integer, lastToken: integer }),
  pool: z.object({
    election: z.object({ at: integer, rulesVersion: integer.optional() }).nullable(),
    given: settings,
    tenantDefaults: tenantSettings,
  }),
  tenants: z.object({ tenantId: string, given: tenantSettings }),
  pauses: z.object({ tenantId: string.nullable() }),
  "instance-pauses": eventData.InstancePaused,
  throttles: z.object({ tenantId: string }),
  "grant-times": z.object({ key: string, recent: z.array(integer) }),
  faults: z.object({ tenantId: string, count: integer, backoffUntil: integer }),
  queue: turn.extend({ tenantId: string, poolKey: string, turns: z.record(string, turn).optional() }),
  shares: z.object({ ringKey: string, tenantId: string, usedMs: z.number(), idleSince: integer.optional() }),
  deficits: z.object({ ringKey: string, tenantId: string, dueRound: integer, grantCount: integer }),
  rounds: z.object({ ringKey: string, round: integer, startPosition: integer }),
  "share-clocks": z.object({ ringKey: string, usedMs: z.number() }),
  schedules: z.object({
    definition: eventData.ScheduleRemoved,
    next: eventData.ScheduleEnsured.shape.next,
    lastTickAt: integer.optional(),
    lastSkipped: string.optional(),
    isPaused: z.boolean().optional(),
  }),
  members: z.object({
    key: string,
    registration: eventData.MemberRegistered,
    drainReason: string.nullable(),
    isSuperseded: z.boolean(),
    staleThrough: integer.nullable(),
    slots: z.array(z.tuple([integer, z.boolean()], z.unknown())),
  }),
  leases: eventData.InterruptRequested.extend({
    instance: string.optional(),
    processKey: string,
    ringKey: string.optional(),
    batchToken: integer.optional(),
    batchBilledMs: integer.optional(),
    grantedAt: integer,
    ttlEndsAt: integer.nullable(),
    unobservedMs: integer,
    isStopping: z.boolean(),
    isRequeuing: z.boolean().optional(),
    lastWrite: integer,
    lastReport: integer,
  }),
  executions: eventData.ExecutionCancelled.extend({
    pipeline: string,
    instance: string.optional(),
    poolKey: string.optional(),
    position: integer,
    executionClass: integer,
    status: executionStatus.exclude(["completed", "failed", "cancelled"]),
    joined: integer.optional(),
    isReturned: z.boolean().optional(),
    batchLimit: integer.optional(),
    ownsInstance: z.boolean().optional(),
    parentGroupId: integer.optional(),
    instanceAncestorId: string.optional(),
    attempts: integer,
    run: integer,
  }),
  "child-groups": z.object({ id: integer, parentPosition: integer, isCancelling: z.boolean().optional() }),
  "child-links": z.object({ groupId: integer, position: integer, instanceAncestorId: string.optional() }),
  containers: eventData.ContainerRemoved.extend({ isDynamic: z.boolean(), isRemoved: z.boolean() }),
  logs: eventData.LogWritten.pick({ token: true, lineCount: true, bytes: true, isTruncated: true }),
  state: z.object({ key: string }),
  retention: z.object({ lastTrim: eventData.HistoryTrimmed.optional() }),
  "tenant-erasures": z.object({
    tenantId: string,
    throughToken: integer,
    erasedPosition: integer.optional(),
    completedAt: integer.optional(),
  }),
};

type TableName = keyof typeof rowSchemas;
export type Row<Name extends TableName> = z.infer<(typeof rowSchemas)[Name]>;

export class SnapshotRows {
  readonly #rowsByTable = new Map<string, unknown[]>();

  /** Ignores the tables that the checker does not need. */
  add({ table, key, row }: { table: string; key: string; row: unknown }): void {
    if (!Object.hasOwn(rowSchemas, table)) return;
    const { data, error } = rowSchemas[table as TableName].safeParse({ ...Object(row), key });
    if (error) fail("snapshot", `a row of its table ${table} is not valid (${error.issues[0]!.path.join(".")})`);
    this.#rowsByTable.getOrInsert(table, []).push(data);
  }

  list<Name extends TableName>(table: Name): readonly Row<Name>[] {
    return (this.#rowsByTable.get(table) ?? []) as Row<Name>[];
  }

  /** For a table with exactly one row. */
  get<Name extends "progress" | "pool" | "retention">(table: Name): Row<Name> {
    return this.list(table)[0] ?? fail("snapshot", `its table ${table} is empty`);
  }
}
