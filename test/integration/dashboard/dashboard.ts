// A controller, and its dashboard in a signed-in page.
import type { BrowserContextOptions } from "playwright-core";
import { startHttpServer } from "../http/http-server.ts";
import { openPage } from "./browser.ts";

export async function startDashboard() {
  const server = await startHttpServer();
  const { http, pool } = server;
  return {
    ...server,
    /** `route` is the URL fragment, without the pool and the token. */
    open: (route = "", options?: BrowserContextOptions) =>
      openPage(`${http.url}/#pool=etl&token=${http.token}&${route}`, options),
    submit: (tenantId: string, executionId: string, fields: object = {}) =>
      pool.submit({ tenantId, executionId, pipeline: "p", ...fields }),
  };
}

export const formatDrawerRoute = (tenantId: string, executionId: string) =>
  `storyTenantId=${tenantId}&storyExecutionId=${executionId}`;

export const createIds = (prefix: string, count: number) => Array.from({ length: count }, (_, index) => prefix + index);

/** Work that ignores its signal, and ends when the test resolves its entry. */
export function createManualWork() {
  const resolvers = new Map<string, () => void>();
  return {
    resolvers,
    work: ({ executionId }: { executionId: string }) =>
      new Promise<void>((resolve) => resolvers.set(executionId, resolve)),
  };
}
