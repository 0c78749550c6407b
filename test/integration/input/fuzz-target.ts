// A controller that receives raw messages, and the invariants that hold for every message.
import { connect } from "@nats-io/transport-node";
import { pino } from "pino";
import { expect, onTestFinished } from "vitest";
import { readLedgerHistory } from "../../../src/audit/history.ts";
import { verifyPool } from "../../../src/audit/verify-pool.ts";
import { listStorePaths } from "../../../src/storage/checkpoints/directory.ts";
import { verifyStore } from "../../../src/storage/checkpoints/inspect.ts";
import { startServer } from "../../../src/server/main.ts";
import { getProjectionsDirectory } from "../../../src/storage/data-location.ts";
import { errorCodes } from "../../../src/protocol/errors.ts";
import { getInboxPrefix, getRequestSubject } from "../../../src/protocol/subjects.ts";
import type { Caller } from "../../../src/protocol/subjects.ts";
import { startTestBroker } from "../../support/broker.ts";
import { createTempDir } from "../../support/temp-dir.ts";

/** These codes would mean that the input caused a fault in the controller. */
const FAULT_CODES: string[] = ["unavailable", "ledger_damaged"];
const REJECTION_CODES = errorCodes.filter((code) => !FAULT_CODES.includes(code));
const MAX_MESSAGE_CHARS = 2_000;

export async function startFuzzTarget() {
  const { connection } = await startTestBroker();
  const dataDir = createTempDir();
  const warningLines: string[] = [];
  const log = pino({ level: "warn" }, { write: (line) => warningLines.push(line) });
  const server = await startServer({ connection, dataDir, log });
  onTestFinished(() => server.close());
  const nats = await connect(connection);
  onTestFinished(() => nats.close());
  const resolversByInbox = new Map<string, (reply: any) => void>();
  nats.subscribe("leasehold.inbox.>", {
    callback: (_, message) => resolversByInbox.get(message.subject)?.(message.json()),
  });
  const acceptedCorrelationIds = new Set<string>();
  let requestCount = 0;

  return {
    connection,
    /** Fails unless each reply is a result or a short rejection with a code. */
    async send(pool: string, caller: Caller, message: string | Uint8Array) {
      const reply = `${getInboxPrefix(pool, caller)}.${requestCount++}`;
      const responsePromise = new Promise<any>((resolve) => resolversByInbox.set(reply, resolve));
      nats.publish(getRequestSubject(pool, caller), Buffer.from(message), { reply });
      const response = await responsePromise;
      resolversByInbox.delete(reply);
      for (const { ok, correlationId, error } of [response].flat()) {
        if (ok === true) acceptedCorrelationIds.add(correlationId);
        else if (!REJECTION_CODES.includes(error.code) || !(error.message.length <= MAX_MESSAGE_CHARS)) {
          expect.fail(
            `${String(message).slice(0, 1_000)} got ${JSON.stringify(error).slice(0, 1_000)}\n${warningLines[0]}`,
          );
        }
      }
      return response;
    },

    /** Asserts that no warning was logged, no rejected request wrote an event, and each ledger and store verifies. */
    async checkInvariants() {
      // A reclaim that reports lost submissions is valid, and is logged.
      expect(warningLines.filter((line) => JSON.parse(line).fault !== "submits_missing")).toEqual([]);
      const { ledger, controller } = server;
      await controller.close();
      for (const pool of await ledger.listPools()) {
        const auditResult = await verifyPool(ledger, pool);
        expect(auditResult.ok, `${pool}: ${JSON.stringify(auditResult)}`).toBe(true);
        const [path] = listStorePaths(getProjectionsDirectory({ dataDir }), pool);
        expect((await verifyStore({ ledger, pool, path: path! })).problem, pool).toBeNull();
        for await (const { events } of readLedgerHistory(ledger, pool)) {
          for (const event of events) {
            if (event.actor.subject !== "controller" && !acceptedCorrelationIds.has(event.correlationId))
              expect.fail(`a rejected request wrote ${JSON.stringify(event)}`);
          }
        }
      }
    },
  };
}
export type FuzzTarget = Awaited<ReturnType<typeof startFuzzTarget>>;
