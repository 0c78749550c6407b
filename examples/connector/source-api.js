// A mock of the service that the connector reads. Each tenant starts with 250 orders.
import { createServer } from "node:http";

const INITIAL_ORDER_COUNT = 250;
const REQUESTS_PER_REJECTION = 7;

const orderCounts = new Map();
let requestCount = 0;

const server = createServer((request, response) => {
  const { pathname, searchParams } = new URL(request.url, "http://localhost");
  const [, tenantId, resource] = pathname.split("/");
  const lastId = orderCounts.get(tenantId) ?? INITIAL_ORDER_COUNT;
  const sendJson = (body) => response.setHeader("content-type", "application/json").end(`${JSON.stringify(body)}\n`);

  if (request.method === "POST") {
    orderCounts.set(tenantId, lastId + Number(searchParams.get("count") ?? 1));
    return sendJson({ lastId: orderCounts.get(tenantId) });
  }
  if (++requestCount % REQUESTS_PER_REJECTION === 0) return response.writeHead(429, { "retry-after": "1" }).end();
  if (resource === "latest") return sendJson({ lastId });
  const after = Number(searchParams.get("after"));
  const length = Math.min(Number(searchParams.get("limit")), lastId - after);
  return sendJson(Array.from({ length }, (_, index) => ({ id: after + index + 1, cents: 100 * (after + index + 1) })));
});

const { port } = new URL(process.env.SOURCE_URL ?? "http://127.0.0.1:8400");
server.listen(Number(port), "127.0.0.1", () => console.log(`listening on http://127.0.0.1:${server.address().port}`));
