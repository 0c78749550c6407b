import { expect, test } from "vitest";
import { Driver } from "../../../support/driver.ts";

function listInstances(driver: Driver, tenantId: string | undefined, limit: number) {
  const names: string[] = [];
  let after: string | null = null;
  do {
    const page: any = driver.sendRequest("instances", { tenantId, limit, after });
    names.push(...page.entries.map((entry: any) => `${entry.tenantId}/${entry.instance}`));
    after = page.next;
  } while (after !== null);
  return names;
}

test("each instance with state is listed once, however many names it has", () => {
  const driver = new Driver();
  const nameCounts = { "a/shop": 600, "a/shop 2": 1, "a/😀": 256, "a b/shop": 2, "😀/x": 1 };
  for (const [key, nameCount] of Object.entries(nameCounts)) {
    const [tenantId, instance] = key.split("/") as [string, string];
    for (let index = 0; index < nameCount; index += 1)
      driver.sendRequest("setState", { tenantId, instance, name: `n${index}`, value: "v" });
  }
  for (const value of ["v", null])
    driver.sendRequest("setState", { tenantId: "a", instance: "empty", name: "n", value });
  for (const limit of [1, 2, 100]) {
    expect(listInstances(driver, undefined, limit)).toEqual(Object.keys(nameCounts));
    expect(listInstances(driver, "a", limit)).toEqual(["a/shop", "a/shop 2", "a/😀"]);
  }

  driver.registerProcess("m");
  driver.submit("a", "e1", { instance: "shop" });
  driver.sendRequest("pause", { tenantId: "a", instance: "shop 2" });
  expect(driver.sendRequest("instances", { limit: 2 }).entries).toMatchObject([
    { isPaused: false, ownerExecutionId: "e1" },
    { isPaused: true, ownerExecutionId: null },
  ]);
});
