// What is sent, and how.

/** The same clock in every process of a machine. */
export const nowMs = () => Number(process.hrtime.bigint()) / 1e6;

/** An object of exactly this many bytes as JSON. */
export function createInput(bytes) {
  const input = { source: "orders", page: 17, since: "2027-01-01T00:00:00Z", full: false, note: "" };
  input.note = "lorem ipsum ".repeat(bytes).slice(0, bytes - JSON.stringify(input).length);
  return input;
}

function createOrder(index) {
  return {
    id: 1_000_000 + index,
    status: ["open", "paid", "shipped"][index % 3],
    createdAt: new Date(1.8e12 + index * 61_000).toISOString(),
    customer: { name: `Customer ${index}`, email: `customer${index}@example.com`, isVerified: index % 2 === 0 },
    items: [1, 2].map((quantity) => ({ sku: `SKU-${index * quantity}`, quantity, price: (index * 37 + 99) / 100 })),
    coupon: null,
  };
}

/** Appends `createItem(index)` to a list until that has `bytes` as JSON. */
function createList(bytes, createItem) {
  const items = [];
  for (let size = 0; size < bytes; size += Buffer.byteLength(JSON.stringify(items.at(-1))) + 1)
    items.push(createItem(items.length));
  return items;
}

/** Each returns an object of about `bytes` as JSON. */
export const CONTENT_SHAPES = {
  string: createInput,
  records: (bytes) => ({ orders: createList(bytes, createOrder) }),
  unicode: (bytes) => ({
    text: createList(
      bytes,
      (index) => `${index}. Grüße aus Köln, "привет", 注文を確認しました 📦 order confirmed.\n`,
    ).join(""),
  }),
};

/** Keeps `window` calls open until `count` are made or `forMs` have passed. Resolves with how many were made. */
export async function runConcurrently({ window = 64, count = Infinity, forMs }, act) {
  let next = 0;
  let limit = count;
  if (forMs !== undefined) setTimeout(() => (limit = 0), forMs);
  const runLoop = async () => {
    while (next < limit) await act(next++);
  };
  await Promise.all(Array.from({ length: window }, runLoop));
  return next;
}

/** Gives a system with a bulk call what Leasehold's SDK does by itself: the calls of one tick travel together. */
export function createBatcher(maxItems, addAll) {
  let batch;
  return (item) => {
    if (batch === undefined || batch.items.length === maxItems) {
      const items = [];
      const sent = new Promise(setImmediate).then(() => {
        if (batch?.items === items) batch = undefined;
        return addAll(items);
      });
      batch = { items, sent };
    }
    batch.items.push(item);
    return batch.sent;
  };
}
