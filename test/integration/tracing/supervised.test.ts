import { once } from "node:events";
import { createServer } from "node:http";
import type { IncomingMessage, ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { json } from "node:stream/consumers";
import { fileURLToPath } from "node:url";
import { expect, onTestFinished, test, vi } from "vitest";
import { startSupervisedRig, submitAndWait } from "../../support/supervised.ts";

const MODULE = fileURLToPath(new URL("./traced-adapter.mjs", import.meta.url));

/** An OTLP endpoint that withholds its responses until `respond` is called, and never responds to a GET. */
async function startCollector() {
  const spanNames: string[] = [];
  const gate = Promise.withResolvers<void>();
  const handleRequest = async (request: IncomingMessage, response: ServerResponse) => {
    if (request.method === "GET") return;
    const { resourceSpans } = (await json(request)) as any;
    for (const { spans } of resourceSpans[0].scopeSpans) spanNames.push(...spans.map(({ name }: any) => name));
    await gate.promise;
    response.end("{}");
  };
  const server = createServer((request, response) => void handleRequest(request, response)).listen(0, "127.0.0.1");
  await once(server, "listening");
  const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  vi.stubEnv("OTEL_EXPORTER_OTLP_ENDPOINT", url);
  vi.stubEnv("OTEL_EXPORTER_OTLP_TIMEOUT", "600000");
  onTestFinished(() => {
    vi.unstubAllEnvs();
    server.close().closeAllConnections();
  });
  return { url, respond: gate.resolve, countSpans: (name: string) => spanNames.filter((each) => each === name).length };
}

async function startTracedProcess(processor: string) {
  const collector = await startCollector();
  const rig = await startSupervisedRig({ killGraceMs: 2_000 });
  await rig.supervisor.run({ pool: rig.pool.name, module: MODULE, startupValues: { processor } });
  return { ...collector, ...rig };
}

test.for(["batch", "simple"])(
  "the exports of a %s processor are no pending work, and a drain loses no span",
  async (processor) => {
    const { pool, url, respond, countSpans, supervisor, logs } = await startTracedProcess(processor);
    const first = await submitAndWait(pool, "spans", { input: 20 });
    await expect.poll(() => countSpans("query")).toBeGreaterThan(0);
    const second = await submitAndWait(pool, "spans", { tenantId: "other", input: 1 });
    expect(second.output).toBe(first.output);

    await submitAndWait(pool, "untraced-request", { input: url });
    respond();
    const listDrainReasons = () => logs.filter(({ msg }) => msg === "process is draining").map(({ reason }) => reason);
    await expect.poll(listDrainReasons).toEqual([expect.stringMatching(/left an HTTP request/)]);
    await supervisor.close();
    expect(["query", "wait etl", "process etl", "leave etl"].map(countSpans)).toEqual([21, 3, 3, 3]);
  },
);

test("work that ignores its signal still has its spans exported at a shutdown", async () => {
  const { pool, respond, countSpans, supervisor } = await startTracedProcess("batch");
  respond();
  const ref = await pool.submit({ tenantId: "acme", pipeline: "hang" });
  await expect.poll(async () => (await pool.execution(ref)).progress).not.toBeNull();
  await supervisor.close();
  expect(["work etl", "process etl"].map(countSpans)).toEqual([1, 1]);
});
