// What happens to a pool when a fold throws: a defect halts it, and an external fault reloads it.
import { pino } from "pino";
import { expect, onTestFinished, test, vi } from "vitest";
import { CorruptRowError } from "../../../projections/invariant.ts";
import { MAX_DURATION_MS } from "../../../src/protocol/limits.ts";
import { connect } from "../../../src/sdk/client/index.ts";
import { startServer } from "../../../src/server/main.ts";
import { LedgerError } from "../../../src/storage/ledger/ledger.ts";
import { startTestBroker } from "../../support/broker.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";
import { createTempDir } from "../../support/temp-dir.ts";

const SECRET = "another tenant's id";
const WORK = { tenantId: "acme", pipeline: "sync" };

async function startPools() {
  const { connection } = await startTestBroker();
  const logLines: string[] = [];
  const log = pino({}, { write: (line) => void logLines.push(line) });
  const server = await startServer({ connection, dataDir: createTempDir(), log });
  onTestFinished(() => server.close());
  const client = await connect(connection);
  onTestFinished(() => client.close());
  for (const name of ["etl", "healthy"]) await client.pool(name).configure({});
  return { connection, client, server, logLines };
}

/** Makes the fold of the next submit throw `error`, and returns the rejection of that submit. */
async function failNextSubmit(error: unknown) {
  const { connection, client, server, logLines } = await startPools();
  const { controller } = server;
  const { footprints } = controller.listPoolStatuses().find(({ pool }) => pool === "etl")!.leading!.state;
  vi.spyOn(footprints, "add").mockImplementationOnce(() => {
    throw error;
  });
  const { requestJson } = await connectPlainClient(connection, "leasehold.inbox.admin");
  const reply = await requestJson({ correlationId: "1", op: "submit", ...WORK }, "leasehold.v1.etl.admin");
  return { client, controller, logLines, rejection: reply.error };
}

test.for([
  new TypeError(SECRET),
  new SyntaxError(SECRET),
  new Error(SECRET),
  Object.assign(new RangeError(SECRET), { code: "ERR_OUT_OF_RANGE" }),
])("a defect ($name) halts only its pool, and only the log has its message", async (error) => {
  const { client, controller, logLines, rejection } = await failNextSubmit(error);
  expect(rejection).toEqual({
    code: "unavailable",
    message: "the controller had an internal error in this pool; its log has the details",
  });
  await expect.poll(() => controller.getRoles().get("etl")).toBe("halted");
  expect(logLines.join()).toContain(SECRET);
  expect(await client.pool("healthy").submit(WORK)).toMatchObject({ duplicate: false });
});

test.for([
  ["EIO", Object.assign(new Error(SECRET), { code: "EIO" })],
  ["database is locked", Object.assign(new Error(SECRET), { code: "ERR_SQLITE_ERROR", errstr: "database is locked" })],
  ["CorruptRowError", new CorruptRowError(SECRET)],
  ["no leader", new LedgerError("ledger_unavailable", "no leader")],
] as const)("an external fault (%s) reloads the pool, and its rejection names the cause", async ([cause, error]) => {
  const { client, rejection } = await failNextSubmit(error);
  expect(rejection).toEqual({ code: "unavailable", message: expect.stringContaining(cause) });
  expect(rejection.message).not.toContain(SECRET);
  expect(await client.pool("etl").submit(WORK)).toMatchObject({ duplicate: false });
});

test("a defect in a ledger read is logged, and stops nothing", async () => {
  const { connection, server, logLines } = await startPools();
  vi.spyOn(server.ledger, "read").mockImplementationOnce(() => {
    throw new TypeError(SECRET);
  });
  const { requestJson } = await connectPlainClient(connection, "leasehold.inbox.admin");
  const readEvents = () => requestJson({ correlationId: "1", op: "events" }, "leasehold.v1.etl.admin");
  expect((await readEvents()).error.message).toMatch(/its log has the details$/);
  expect(logLines.join()).toContain(SECRET);
  expect((await readEvents()).ok).toBe(true);
});

test("extreme times, cursors and schedules from a tenant cause no fault", async () => {
  const { connection, server } = await startPools();
  const { requestJson } = await connectPlainClient(connection, "leasehold.inbox.tenant.acme");
  const submit = { pipeline: "sync", delayMs: MAX_DURATION_MS, leaseTtlMs: MAX_DURATION_MS, retries: 2 ** 53 - 1 };
  const times = ["0000-01-01", "0000-01-01T00:00:00+23:59", "9999-12-31T23:59:59.999999999999-23:59"];
  const cursors = ["", "\0", "\ud800", "~", "9".repeat(15), "9".repeat(2_048), `q${"-999999999999999".repeat(6)}`];
  const patterns = ["0 0 30 2 *", "* * 2 25-31 3 +SUN", "0 0 0 29 2 * 9996", "0 0 L * 5#5", "*/0 * * * *", "@"];
  const requests = [
    { op: "submit", ...submit },
    { op: "submit", pipeline: "sync" },
    { op: "ensureSchedule", scheduleId: "s", everyMs: MAX_DURATION_MS, jitterMs: MAX_DURATION_MS, submit },
    ...["executions", "usage", "events"].flatMap((op) =>
      times.flatMap((time) => [
        { op, since: time },
        { op, until: time },
      ]),
    ),
    ...["executions", "usage", "queue", "schedules", "containers"].flatMap((op) =>
      cursors.map((after) => ({ op, after })),
    ),
    ...cursors.map((after) => ({ op: "state", instance: "i", after })),
    ...["Europe/Berlin", "Pacific/Apia", "-23:59"].flatMap((timeZone) =>
      patterns.map((cron) => ({
        op: "ensureSchedule",
        scheduleId: "c",
        cron,
        timeZone,
        jitterMs: MAX_DURATION_MS,
        submit,
      })),
    ),
  ];
  for (const [index, request] of requests.entries()) {
    const { error } = await requestJson({ correlationId: `${index}`, ...request }, "leasehold.v1.etl.tenant.acme");
    expect(error?.code, JSON.stringify(request)).toBeOneOf([undefined, "invalid_request", "cursor_expired"]);
  }
  expect(server.controller.getRoles().get("etl")).toBe("leader");
});
