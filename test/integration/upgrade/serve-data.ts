import { connect } from "leasehold";
import { onTestFinished } from "vitest";
import { startTestBroker } from "../../support/broker.ts";
import { startServe } from "../../support/processes.ts";

export async function serveData(data: string) {
  const { env, connection } = await startTestBroker();
  const controller = await startServe(env, data, "--port", "0");
  const client = await connect(connection);
  onTestFinished(() => client.close());
  const httpUrl: string = JSON.parse(await controller.waitForLine(/"msg":"ready"/)).http;
  return { pool: client.pool("etl"), connection, httpUrl };
}
