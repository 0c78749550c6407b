// The connector. `sync` finds the new orders, submits one `load-page` for each page, and then advances its cursor.
import { definePipelines, NonRetryable, RetryAfter } from "leasehold/member";
import { z } from "zod";
import { saveOrders } from "./warehouse.js";

const SOURCE_URL = process.env.SOURCE_URL ?? "http://127.0.0.1:8400";
const PAGE_SIZE = 100;

async function fetchJson(lease, path) {
  const response = await fetch(`${SOURCE_URL}/${encodeURIComponent(lease.tenantId)}/${path}`, { signal: lease.signal });
  const body = await response.text();
  if (response.ok) return JSON.parse(body);
  if (response.status !== 429) throw new Error(`GET ${path} responded with ${response.status}`);
  lease.log("rate limited", { path });
  // This frees the member, and uses no retry.
  throw new RetryAfter(1_000 * Number(response.headers.get("retry-after")));
}

async function submitPages(lease, cursor) {
  const { lastId } = await fetchJson(lease, "latest");
  lease.log("extracting", { cursor, lastId });
  for (let after = cursor; after < lastId; after += PAGE_SIZE) {
    await lease.submit({ pipeline: "load-page", input: { after, limit: Math.min(PAGE_SIZE, lastId - after) } });
  }
  return lease.waitForChildren();
}

async function finishSync(lease, cursor) {
  const { total, completed } = lease.children;
  // The cursor stays where it is, so the next sync loads these pages again.
  if (completed < total) throw new NonRetryable(`${total - completed} of ${total} pages were not loaded`);
  for await (const { output } of lease.listChildren()) cursor = Math.max(cursor, output.lastId);
  await lease.state.set("cursor", String(cursor));
  lease.log("synced", { cursor, pageCount: total });
  return { cursor };
}

export const declarations = {
  sync: { output: z.object({ cursor: z.int() }) },
  "load-page": { input: z.object({ after: z.int(), limit: z.int() }), output: z.object({ lastId: z.int() }) },
};

export const handlers = {
  async sync(lease) {
    const cursor = Number((await lease.state.get("cursor")) ?? 0);
    return lease.waitCount === 0 ? submitPages(lease, cursor) : finishSync(lease, cursor);
  },

  async "load-page"(lease) {
    const { after, limit } = lease.input;
    saveOrders(lease.tenantId, await fetchJson(lease, `orders?after=${after}&limit=${limit}`));
    return { lastId: after + limit };
  },
};

export default definePipelines(declarations).implement(handlers);
