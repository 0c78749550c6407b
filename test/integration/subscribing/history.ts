import type { Pool, Submission } from "leasehold";

export const listPositionsUpTo = (last: number) => Array.from({ length: last }, (_, index) => index + 1);

export function submitMany(pool: Pool, length: number, fields: Partial<Submission> = {}) {
  return Promise.all(Array.from({ length }, () => pool.submit({ tenantId: "acme", pipeline: "sync", ...fields })));
}
