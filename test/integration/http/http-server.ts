// `leasehold serve` as a real process on a free port, and plain `fetch` calls to it.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { connect } from "leasehold";
import { startMember } from "leasehold/member";
import type { MemberOptions } from "leasehold/member";
import { onTestFinished } from "vitest";
import { startTestBroker } from "../../support/broker.ts";
import { startServe } from "../../support/processes.ts";
import { createTempDir } from "../../support/temp-dir.ts";

export function createHttpClient(url: string, token: string) {
  const send = (path: string, init: RequestInit = {}, headers: Record<string, string> = {}) =>
    fetch(url + (path.startsWith("/") ? path : `/v1/pools/etl/${path}`), {
      ...init,
      headers: { authorization: `Bearer ${token}`, ...headers },
    });
  const parseResponse = async (response: Response) => ({
    status: response.status,
    body: (await response.json()) as any,
  });
  return {
    send,
    get: async (path: string) => parseResponse(await send(path)),
    /** A string or byte array is sent unchanged, and any other `content` as JSON. */
    async post(path: string, content?: unknown, headers?: Record<string, string>) {
      const body = typeof content === "string" || content instanceof Uint8Array ? content : JSON.stringify(content);
      return parseResponse(await send(path, { method: "POST", body: body as string }, headers));
    },
  };
}

export const createErrorResponse = (status: number, code: string) => ({ status, body: { error: { code } } });

export async function startHttpServer(sharedEnv: Record<string, string> = {}) {
  const broker = await startTestBroker();
  const dataDir = createTempDir();
  const addController = async (env: Record<string, string> = {}, ...args: string[]) => {
    const process = await startServe({ ...broker.env, ...sharedEnv, ...env }, dataDir, ...args);
    const url: string = JSON.parse(await process.waitForLine(/"msg":"ready"/)).http;
    const token =
      { ...sharedEnv, ...env }.LEASEHOLD_HTTP_TOKEN ?? readFileSync(join(dataDir, "http-token"), "utf8").trim();
    return { process, url, token, ...createHttpClient(url, token) };
  };
  const http = await addController({}, "--port", "0");
  const client = await connect(broker.connection);
  onTestFinished(() => client.close());
  const pool = client.pool("etl");
  await pool.configure();

  return {
    broker,
    dataDir,
    http,
    client,
    pool,
    addController,
    async createTenantClient(tenantId: string, limits: object = {}) {
      return createHttpClient(http.url, (await http.post("/v1/tokens", { tenantId, ...limits })).body.token);
    },
    async addMember(options: Omit<MemberOptions<any>, "pool">) {
      const member = await startMember({ ...broker.connection, pool: pool.name, closeGraceMs: 200, ...options });
      onTestFinished(() => member.close());
      return member;
    },
  };
}
