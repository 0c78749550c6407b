import { expect, test } from "vitest";
import { Driver } from "../../../support/driver.ts";

test("`maxScanMs` ends a page without a match, and the next pages continue the search", () => {
  const driver = new Driver();
  // The scan yields a position for each row that has the pipeline's name in another field.
  for (let index = 0; index < 600; index += 1) driver.submit("acme", `e${index}`, { pipelineName: "rare" });
  driver.submit("acme", "last", { pipeline: "rare" });
  const pages = [];
  for (let after: string | null | undefined; after !== null; after = pages.at(-1)!.next)
    pages.push(driver.sendRequest("executions", { pipeline: "rare", maxScanMs: 0, after }));
  expect(pages.map(({ entries }) => entries.map(({ executionId }) => executionId))).toEqual([[], [], ["last"]]);
  expect(driver.sendRequest("executions", { pipeline: "rare" }).entries).toHaveLength(1);
});
