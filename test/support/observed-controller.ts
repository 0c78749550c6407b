// A controller in the test's process, with access to the outputs that must report a fault: its log, `/readyz`, its
// fault list and its metrics.
import { pino } from "pino";
import { onTestFinished } from "vitest";
import { startServer } from "../../src/server/main.ts";
import type { ServeOptions } from "../../src/server/main.ts";
import { createTempDir } from "./temp-dir.ts";

const HTTP_TOKEN = "token-of-the-observed-controller";

export async function startObservedController(options: Pick<ServeOptions, "connection"> & Partial<ServeOptions>) {
  const logLines: any[] = [];
  const log = pino({}, { write: (line) => void logLines.push(JSON.parse(line)) });
  const dataDir = options.dataDir ?? createTempDir();
  const server = await startServer({ http: { port: 0, token: HTTP_TOKEN }, ...options, dataDir, log });
  onTestFinished(() => server.close());
  const authorization = `Bearer ${HTTP_TOKEN}`;
  const getPath = (path: string, headers = {}) =>
    fetch(server.httpUrl + path, { headers: { authorization, ...headers } });
  return {
    ...server,
    dataDir,
    logLines,
    getPath,
    postPath: (path: string, fields: object) =>
      fetch(server.httpUrl + path, {
        method: "POST",
        headers: { authorization, "content-type": "application/json" },
        body: JSON.stringify(fields),
      }),
    getReadyStatus: async () => (await getPath("/readyz")).status,
    listFaultKinds: () => server.controller.faults.listFaults().map(({ kind }) => kind),
    /** Maps `name{labels}`, without the `leasehold_` prefix, to the value. */
    async scrapeMetrics(): Promise<Record<string, number>> {
      const samples = (await (await getPath("/metrics")).text()).matchAll(/^leasehold_(\S+) (\S+)$/gm);
      return Object.fromEntries([...samples].map(([, series, value]) => [series, Number(value)]));
    },
  };
}
