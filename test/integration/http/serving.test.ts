import { statSync } from "node:fs";
import { join } from "node:path";
import { connect } from "@nats-io/transport-node";
import { expect, onTestFinished, test } from "vitest";
import { runCli } from "../../support/processes.ts";
import { readAllEvents } from "../../support/rig.ts";
import { createErrorResponse, startHttpServer } from "./http-server.ts";

const SSE_HEADERS = { accept: "text/event-stream" };

/** Yields the server-sent frames that have an id. Reads from the socket only on demand. */
async function* readFrames(response: Response) {
  let remainder = "";
  for await (const chunk of response.body!.pipeThrough(new TextDecoderStream())) {
    const frames = (remainder + chunk).split("\n\n");
    remainder = frames.pop()!;
    for (const frame of frames) {
      const [id, data] = [/^id: (.*)$/m.exec(frame)?.[1], /^data: ([^\n]*)/m.exec(frame)?.[1]];
      if (id !== undefined) yield { id, event: data && JSON.parse(data) };
    }
  }
}

test("a standby serves requests too, and a stream resumes there when the leader stops", async () => {
  const { http: leader, pool, addController, dataDir, broker } = await startHttpServer();
  // They share a data directory and have no --port, so at most one of them gets the default port.
  const [standby, third] = await Promise.all([
    addController(),
    addController({ LEASEHOLD_HTTP_TOKEN: "a-token-of-my-own" }),
  ]);
  expect(new Set([leader.url, standby.url, third.url]).size).toBe(3);
  expect(standby.url).toMatch(/^http:\/\/127\.0\.0\.1:/);
  expect(statSync(join(dataDir, "http-token")).mode & 0o777).toBe(0o600);
  expect((await third.get("pool")).body.controllerId).toBe(leader.process.controllerId);
  expect((await third.send("pool", {}, { authorization: `Bearer ${leader.token}` })).status).toBe(401);
  const portInUse = await runCli(["serve", "--data", dataDir, "--port", new URL(leader.url).port], { env: broker.env });
  expect(portInUse).toMatchObject({
    code: 1,
    stderr: expect.stringMatching(/^error .*choose another --host or --port$/),
  });

  const submit = (executionId: string) =>
    standby.post("submit", { tenantId: "a", pipeline: "p", executionId, input: "a\n\nid: 1" });
  const path = "events?after=now&types=ExecutionQueued&payloads=true";
  await submit("before");
  const leaderFrames = readFrames(await leader.send(path, {}, SSE_HEADERS));
  // Even before its first event, the client has a cursor to resume from.
  expect((await leaderFrames.next()).value).toMatchObject({ event: undefined });
  await submit("1");
  const { id, event } = (await leaderFrames.next()).value!;
  expect(event).toMatchObject({ cursor: id, data: { executionId: "1" }, payload: { input: "a\n\nid: 1" } });

  const longPoll = leader
    .post("results", { refs: [{ tenantId: "a", executionId: "1" }], waitMs: 30_000 })
    .catch(() => undefined);
  await leader.get("pool");
  expect(await leader.process.kill("SIGTERM")).toBe(0);
  expect((await longPoll)?.status ?? 503).toBe(503);
  expect((await leaderFrames.next()).done).toBe(true);
  await Promise.all([submit("2"), submit("3")]);
  const expected = await readAllEvents(pool, { after: id, types: ["ExecutionQueued"], payloads: true });
  const resumed = [];
  for await (const { event } of readFrames(await standby.send(path, {}, { ...SSE_HEADERS, "last-event-id": id }))) {
    if (event && resumed.push(event) === 2) break;
  }
  expect(resumed).toEqual(expected);

  const foreign = await standby.send(path, {}, { ...SSE_HEADERS, "last-event-id": `other:1:${"0".repeat(64)}` });
  expect({ status: foreign.status, body: await foreign.json() }).toMatchObject(
    createErrorResponse(410, "ledger_replaced"),
  );
  const boundedPath = `events?until=${new Date(Date.parse(event.at) + 1).toISOString()}`;
  const frames = [];
  for await (const frame of readFrames(await standby.send(boundedPath, {}, SSE_HEADERS))) frames.push(frame);
  expect(frames.at(-1)!.id).toBe(id);
  expect((await standby.send(boundedPath, {}, { ...SSE_HEADERS, "last-event-id": id })).status).toBe(204);

  await broker.kill();
  await expect.poll(async () => (await standby.get("/readyz")).status).toBe(503);
  expect((await standby.get("/healthz")).status).toBe(200);
  expect([leader, standby].flatMap(({ process }) => process.stderr).join()).not.toContain(leader.token);
});

test("a paused reader applies backpressure, and then gets every event once", async () => {
  const { http, pool, broker } = await startHttpServer();
  const eventCount = 60;
  const input = "x".repeat(500_000);
  await Promise.all(Array.from({ length: eventCount }, () => pool.submit({ tenantId: "a", pipeline: "p", input })));
  const monitor = await connect(broker.connection);
  onTestFinished(() => monitor.close());
  let pageCount = 0;
  monitor.subscribe("leasehold.v1.etl.admin", {
    callback: (_, { data }) => void (pageCount += Number(Buffer.from(data).includes('"actor":"http"'))),
  });
  await monitor.flush();

  const response = await http.send("events?types=ExecutionQueued&payloads=true", {}, SSE_HEADERS);
  // Each page contains one event. Without backpressure, the stream would fetch every page during this read.
  const expected = await readAllEvents(pool, { types: ["ExecutionQueued"], payloads: true });
  await monitor.flush();
  expect(pageCount).toBeLessThan(eventCount * 0.75);
  const positions = [];
  for await (const { event } of readFrames(response)) if (event && positions.push(event.position) === eventCount) break;
  expect(positions).toEqual(expected.map(({ position }) => position));
});

test("during an outage a stream gets status 200, a retry delay and its own last id, and then ends", async () => {
  const { http, pool, broker } = await startHttpServer();
  const { cursor } = (await readAllEvents(pool)).at(-1)!;
  await broker.kill();
  const response = await http.send("events", {}, { ...SSE_HEADERS, "last-event-id": cursor });
  expect([response.status, response.headers.get("content-type")]).toEqual([200, "text/event-stream"]);
  expect((await response.text()).split("\n")).toEqual([
    "retry: 1000",
    `id: ${cursor}`,
    "event: error",
    expect.stringMatching(/^data: {"error":{"code":"unavailable"/),
    "",
    "",
  ]);
});

test("the variables that Kubernetes sets for Services do not configure the controller", async () => {
  const serviceLinks = ["LEASEHOLD", "LEASEHOLD_HTTP", "LEASEHOLD_NATS", "LEASEHOLD_LEDGER"].flatMap((name) => [
    [`${name}_SERVICE_HOST`, "127.0.0.1"],
    [`${name}_SERVICE_PORT`, "80"],
    [`${name}_PORT`, "tcp://127.0.0.1:80"],
    [`${name}_PORT_80_TCP`, "tcp://127.0.0.1:80"],
    [`${name}_PORT_80_TCP_ADDR`, "127.0.0.1"],
  ]);
  const { addController } = await startHttpServer();
  const controller = await addController(Object.fromEntries(serviceLinks));
  expect(new URL(controller.url).port).not.toBe("");
  expect((await controller.get("pool")).status).toBe(200);
  await expect(addController({ LEASEHOLD_HTTP_PORT: "eighty" })).rejects.toThrow(/LEASEHOLD_HTTP_PORT/);
});
