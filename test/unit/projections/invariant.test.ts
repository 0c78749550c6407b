import { expect, test } from "vitest";
import { InvariantError } from "../../../projections/invariant.ts";
import { Driver } from "../../support/driver.ts";

test("a command on an inconsistent state throws InvariantError with the ids, and without the input", () => {
  const driver = new Driver();
  driver.submit("acme", "e1", { input: "confidential" });
  const lease = driver.registerProcess("m1").listLeases()[0]!;
  driver.state.leases.remove(lease);

  const interrupt = () => driver.sendRequest("interrupt", { tenantId: "acme", executionId: "e1" });
  expect(interrupt).toThrow(InvariantError);
  expect(interrupt).toThrow(`no lease for {"tenantId":"acme","executionId":"e1","token":${lease.token},`);
  expect(interrupt).not.toThrow("confidential");
});
