// Each test has one tenant exceed a limit of a controller with a 256 MB heap, and checks that others are still served.
import { once } from "node:events";
import { createServer, request } from "node:http";
import { connect } from "node:net";
import type { AddressInfo } from "node:net";
import { expect, onTestFinished, test } from "vitest";
import { estimateStructureBytes } from "../../../src/server/http/body.ts";
import { ConnectionLimiter, MAX_PIPELINED_PER_CONNECTION } from "../../../src/server/http/connections.ts";
import { Gateway } from "../../../src/server/http/gateway.ts";
import { CallerScheduler } from "../../../src/server/http/scheduler.ts";
import { createSystemRuntime } from "../../../src/platform/runtime.ts";
import { createHttpClient, createErrorResponse, startHttpServer } from "./http-server.ts";

const MIB = 1024 * 1024;
const OVERLOADED = createErrorResponse(503, "overloaded");
const createArray = <Value>(count: number, create: (index: number) => Value) =>
  Array.from({ length: count }, (_, index) => create(index));

async function startSmallHeap() {
  const server = await startHttpServer({ NODE_OPTIONS: "--max-old-space-size=256" });
  const { http } = server;
  const { token } = (await http.post("/v1/tokens", { tenantId: "heavy" })).body;
  const [heavy, other] = [createHttpClient(http.url, token), await server.createTenantClient("other")];
  return {
    ...server,
    heavy,
    token,
    /** Sends `text` on a new connection, which does not read until it is resumed. */
    openSocket(text: string) {
      const socket = connect(Number(new URL(http.url).port), "127.0.0.1").on("error", () => {});
      onTestFinished(() => void socket.destroy());
      socket.write(text);
      return socket;
    },
    formatRequestHead: (method: string, path: string, headers = "") =>
      `${method} /v1/pools/etl/${path} HTTP/1.1\r\nhost: a\r\nauthorization: Bearer ${token}\r\n${headers}\r\n`,
    async expectOthersServed() {
      const input = "x".repeat(500_000);
      const responses = [other.post("submit", { pipeline: "p", input }), http.get("pool"), http.get("/healthz")];
      expect((await Promise.all(responses)).map(({ status }) => status)).toEqual([200, 200, 200]);
    },
    waitForStatus: (status: number) => expect.poll(async () => (await heavy.get("schedules")).status).toBe(status),
  };
}

test("stalled uploads use up their tenant's budget only, until they disconnect", async () => {
  const { heavy, openSocket, formatRequestHead, expectOthersServed, waitForStatus } = await startSmallHeap();
  const declared = formatRequestHead("POST", "submit", `content-length: ${4 * MIB}\r\n`);
  const chunked = `${formatRequestHead("POST", "submit", "transfer-encoding: chunked\r\n")}400000\r\n${" ".repeat(3 * MIB)}`;
  for (const [text, count] of [[declared, 100] as const, [chunked, 3] as const]) {
    const sockets = createArray(count, () => openSocket(text));
    // Three chunked uploads stay below the budget, so this one reaches it.
    sockets.push(openSocket(declared), openSocket(declared));
    await expect.poll(() => heavy.get("schedules")).toMatchObject(OVERLOADED);
    await expectOthersServed();
    for (const socket of sockets) socket.destroy();
    await waitForStatus(200);
  }
});

test("bodies that expand in the heap are rejected or limited, and the largest legal ones succeed", async () => {
  const { heavy, http, token, expectOthersServed } = await startSmallHeap();
  const createDense = (count: number) => `{"pipeline":"p","input":[${"{},".repeat(count)}{}]}`;
  for (const body of [createDense(1_300_000), "[".repeat(2 * MIB) + "]".repeat(2 * MIB), `[${"0,".repeat(513)}0]`])
    expect(await heavy.post("submit", body)).toMatchObject(createErrorResponse(413, "too_large"));
  expect(estimateStructureBytes(Buffer.from(JSON.stringify('\\"[{,:\\')))).toBe(0);

  const flood = Promise.all(createArray(24, () => heavy.post("submit", createDense(170_000))));
  await expectOthersServed();
  expect(new Set((await flood).map(({ status }) => status))).toEqual(new Set([200, 503]));

  const batch = await heavy.post(
    "submit",
    createArray(512, () => ({ pipeline: "p", input: "x".repeat(8_000) })),
  );
  expect(batch.body.filter(({ ok }: any) => ok)).toHaveLength(512);
  const upload = request(`${http.url}/v1/pools/etl/submit`, {
    method: "POST",
    headers: { authorization: `Bearer ${token}` },
  });
  upload.write('{"pipeline":"p","input":"');
  upload.end(`${"\\u0078".repeat(500_000)}"}`);
  expect((await once(upload, "response"))[0].resume().statusCode).toBe(200);
});

test("large results are bounded in arrays and for readers that do not read", async () => {
  const { heavy, pool, openSocket, formatRequestHead, expectOthersServed, waitForStatus } = await startSmallHeap();
  const input = "x".repeat(500_000);
  await Promise.all(
    createArray(30, (index) => pool.submit({ tenantId: "heavy", executionId: `e${index}`, pipeline: "p", input })),
  );
  const { body } = await heavy.post(
    "input",
    createArray(512, () => ({ executionId: "e0" })),
  );
  expect(body[0]).toEqual({ ok: true, result: { input } });
  expect(body[511]).toMatchObject({ ok: false, error: { code: "overloaded" } });
  // Parsed, each of these results takes over 10 MB.
  await pool.submit({
    tenantId: "heavy",
    executionId: "dense",
    pipeline: "p",
    input: createArray(170_000, () => ({})),
  });
  const dense = await heavy.send("input", {
    method: "POST",
    body: JSON.stringify(createArray(512, () => ({ executionId: "dense" }))),
  });
  expect(await dense.text()).toMatch(/^\[{"ok":true.*"overloaded"/);
  await expectOthersServed();

  const sockets = createArray(40, () =>
    openSocket(formatRequestHead("GET", "events?payloads=true", "accept: text/event-stream\r\n")),
  );
  await expect.poll(() => heavy.get("input?executionId=e0")).toMatchObject(OVERLOADED);
  await expectOthersServed();
  for (const socket of sockets) socket.destroy();
  await waitForStatus(200);
});

test("a tenant has 64 long polls and streams, and a closed connection frees even its pipelined ones", async () => {
  const { heavy, pool, openSocket, formatRequestHead, expectOthersServed } = await startSmallHeap();
  const refs = [{ tenantId: "heavy", executionId: "e" }];
  await pool.submit({ ...refs[0]!, pipeline: "p" });
  const { body } = await heavy.post(
    "results",
    createArray(100, () => ({ refs, waitMs: 1 })),
  );
  expect(body.filter(({ ok }: any) => ok)).toHaveLength(64);

  const poll = JSON.stringify({ refs, waitMs: 30_000 });
  const pipelined = (formatRequestHead("POST", "results", `content-length: ${poll.length}\r\n`) + poll).repeat(16);
  const sockets = createArray(8, () => openSocket(pipelined));
  // A probe holds a slot while it waits. The polls that follow it take that slot if it was the last.
  const probeSlots = async () => {
    const response = await heavy.post("results", { refs, waitMs: 1 });
    if (response.status === 200) sockets.push(openSocket(pipelined));
    return response;
  };
  await expect.poll(probeSlots).toMatchObject(OVERLOADED);
  const stream = await heavy.send("events", {}, { accept: "text/event-stream" });
  expect([stream.status, await stream.text()]).toEqual([200, expect.stringMatching(/^retry: \d+\n.*"overloaded"/s)]);
  expect((await heavy.get("queue")).status).toBe(200);
  await expectOthersServed();

  for (const socket of sockets) socket.destroy();
  const countAdmitted = async () => {
    const { body } = await heavy.post(
      "results",
      createArray(64, () => ({ refs, waitMs: 1 })),
    );
    return body.filter(({ ok }: any) => ok).length;
  };
  await expect.poll(countAdmitted).toBe(64);
});

test("distinct actors and pool names leave a bounded number of subscriptions", async () => {
  let subscriptionCount = 0;
  const subscribe = () => {
    subscriptionCount += 1;
    return () => void (subscriptionCount -= 1);
  };
  const gateway = new Gateway(createSystemRuntime({ subscribe, onStatus: () => () => {} } as any));
  await Promise.all(
    createArray(2_000, (index) => gateway.withClient({ pool: `p${index % 7}`, actor: `a${index}` }, async () => {})),
  );
  // Each of the 256 clients subscribes to its replies and to election notices.
  expect(subscriptionCount).toBe(2 * 256);
  gateway.close();
  expect(subscriptionCount).toBe(0);
});

test("a caller over its CPU share is delayed in order, and another is not", async () => {
  const [heavy, other] = [new CallerScheduler(0.2, 8), new CallerScheduler(0.2, 8)];
  const order: string[] = [];
  heavy.measureTask(() => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 50));
  const schedule = (scheduler: CallerScheduler, name: string) => scheduler.scheduleTask(async () => order.push(name));
  await Promise.all([schedule(heavy, "heavy 1"), schedule(heavy, "heavy 2"), schedule(other, "other")]);
  expect(order).toEqual(["other", "heavy 1", "heavy 2"]);
});

test("at the connection limit the longest idle one is closed, and so is one that pipelines too much", async () => {
  const server = createServer((_, response) => limiter.markAdmitted(response)).listen(0, "127.0.0.1");
  const limiter = new ConnectionLimiter(server, 3);
  onTestFinished(() => server.close().closeAllConnections());
  await once(server, "listening");
  const openSocket = async () => {
    const socket = connect((server.address() as AddressInfo).port, "127.0.0.1").on("error", () => {});
    await once(server, "connection");
    return socket.resume();
  };
  const head = "GET / HTTP/1.1\r\nhost: a\r\n\r\n";
  const busy = await openSocket();
  busy.write(head);
  await once(server, "request");
  const [oldest, newer] = [await openSocket(), await openSocket(), await openSocket()];
  await expect.poll(() => oldest.closed).toBe(true);
  expect([busy.closed, newer.closed]).toEqual([false, false]);
  busy.write(head.repeat(MAX_PIPELINED_PER_CONNECTION));
  await expect.poll(() => busy.closed).toBe(true);
});
