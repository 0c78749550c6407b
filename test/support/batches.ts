// Batches on a `Driver`.
import type { Fields } from "../../src/protocol/operations.ts";
import { Driver } from "./driver.ts";
import type { DrivenProcess } from "./driver.ts";

/** The ids are the tenant's id and an index, from `firstIndex`. */
export function submitMany(
  driver: Driver,
  tenantId: string,
  count: number,
  fields: Partial<Fields<"submit">> = {},
  firstIndex = 0,
) {
  for (let index = 0; index < count; index += 1) driver.submit(tenantId, `${tenantId}${firstIndex + index}`, fields);
}

/** One member, which holds a batch of up to four of tenant `a`'s executions. */
export function createBatchPool(config: Fields<"configure"> = {}, executionCount = 4) {
  const driver = new Driver(config);
  submitMany(driver, "a", executionCount);
  return { driver, member: driver.registerProcess("m", { maxBatchSize: 4 }) };
}

export const listLeasedIds = (member: DrivenProcess) => member.listLeases().map(({ executionId }) => executionId);

/** Completes the leases that the member holds now, and returns the replies. */
export function releaseAll(member: DrivenProcess, fields: Partial<Fields<"release">> = {}) {
  return member.listLeases().map(({ token }) => member.release("completed", { ...fields, token }));
}

export function returnUnstarted(member: DrivenProcess, startedCount: number) {
  for (const { token } of member.listLeases().slice(startedCount))
    member.release("returned", { token, reason: "not_started" });
}
