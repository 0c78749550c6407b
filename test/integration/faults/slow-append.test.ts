// The next commit is decided while one is being appended. No reply for either is sent before it is durable.
import { join } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import { NO_DIRECTORY } from "../../../src/storage/checkpoints/directory.ts";
import { Controller } from "../../../src/server/controller/controller.ts";
import { LedgerError } from "../../../src/storage/ledger/ledger.ts";
import { SqliteLedger } from "../../../src/storage/ledger/sqlite/sqlite-ledger.ts";
import { createSystemRuntime } from "../../../src/platform/runtime.ts";
import { connectTransport } from "../../../src/platform/nats/nats.ts";
import { startTestBroker } from "../../support/broker.ts";
import { testLog } from "../../support/rig.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";
import { createTempDir } from "../../support/temp-dir.ts";

test.for([
  { append: "succeeds", failure: undefined, expectedCodes: ["ok", "ok", "execution_conflict"] },
  {
    append: "fails",
    failure: new LedgerError("ledger_unavailable", "disk full"),
    expectedCodes: Array(3).fill("unavailable"),
  },
])(
  "a request that is decided during an append that $append is answered only after it",
  async ({ failure, expectedCodes }) => {
    const { connection } = await startTestBroker();
    const ledger = new SqliteLedger(join(createTempDir(), "ledger.db"));
    const transport = await connectTransport(connection);
    const controller = await Controller.start({
      runtime: createSystemRuntime(transport),
      ledger,
      checkpoints: NO_DIRECTORY,
      log: testLog,
    });
    const { nats, requestJson: send } = await connectPlainClient(connection);
    onTestFinished(async () => {
      await controller.close();
      await Promise.all([transport.close(), ledger.close()]);
    });
    const replyCodes: string[] = [];
    const sendAndRecord = async (request: object) => {
      const { error } = await send({ correlationId: "c", ...request });
      replyCodes.push(error?.code ?? "ok");
    };
    const submitExecution = (executionId: string, pipeline = "p") =>
      sendAndRecord({ op: "submit", tenantId: "acme", executionId, pipeline });
    await sendAndRecord({ op: "configure" });
    replyCodes.length = 0;

    const [appendStarted, appendGate] = [Promise.withResolvers<void>(), Promise.withResolvers<void>()];
    vi.spyOn(ledger, "append").mockImplementationOnce(async (...args) => {
      appendStarted.resolve();
      await appendGate.promise;
      if (failure !== undefined) throw failure;
      return SqliteLedger.prototype.append.apply(ledger, args);
    });
    const pendingRequests = [submitExecution("first")];
    await appendStarted.promise;
    pendingRequests.push(submitExecution("second"), submitExecution("first", "another"));
    // A round trip on each connection, so that any reply already sent has arrived.
    for (const client of [nats, transport, transport, nats]) await client.flush();
    expect(replyCodes).toEqual([]);

    appendGate.resolve();
    await Promise.all(pendingRequests);
    expect(replyCodes).toEqual(expectedCodes);
  },
);
