import { pino } from "pino";
import { expect, onTestFinished, test } from "vitest";
import { connect } from "../../../src/sdk/client/index.ts";
import { startServer } from "../../../src/server/main.ts";
import { startTestBroker } from "../../support/broker.ts";
import { createTempDir } from "../../support/temp-dir.ts";

test("a state that is behind its ledger halts only its pool, and only the log names the positions", async () => {
  const { connection } = await startTestBroker();
  const messages: string[] = [];
  const log = pino({}, { write: (line) => void messages.push(JSON.parse(line).msg) });
  const server = await startServer({ connection, dataDir: createTempDir(), log });
  onTestFinished(() => server.close());
  const client = await connect(connection);
  onTestFinished(() => client.close());
  for (const name of ["broken", "healthy"]) await client.pool(name).configure({});

  const { controller } = server;
  const { progress } = controller.listPoolStatuses().find(({ pool }) => pool === "broken")!.leading!.state;
  const position = progress.position--;

  await expect.poll(() => controller.getRoles().get("broken")).toBe("halted");
  expect(messages.join()).toContain(`"durable":${position},"sealed":${position},"decided":${position - 1}`);
  const { problem } = await controller.createReport();
  expect(problem).toMatch(/an internal error in this pool; its log has the details$/);
  expect(await client.pool("healthy").submit({ tenantId: "acme", pipeline: "sync" })).toMatchObject({
    duplicate: false,
  });
});
