import { expect, test } from "vitest";
import { startIdleWorker, getContainerOwners } from "../../support/containers.ts";
import { startRig } from "../../support/rig.ts";

test("free capacity goes to the tenant with the fewest assigned containers, and to its oldest", async () => {
  const rig = await startRig();
  const { pool } = rig;
  const toRef = (containerId: string) => ({ tenantId: containerId[0]!, containerId });
  const listAssigned = async () =>
    Object.entries(await getContainerOwners(rig)).flatMap(([id, owner]) => (owner ? [id] : []));
  await startIdleWorker(rig, "w1", { capacity: 2 });
  for (const id of ["a1", "a2", "a3", "a4", "a5", "c1", "c2", "c3", "b1", "b2"]) await pool.ensureContainer(toRef(id));
  expect(await listAssigned()).toEqual(["a1", "a2"]);

  await startIdleWorker(rig, "w2", { capacity: 3 });
  expect(await listAssigned()).toEqual(["a1", "a2", "b1", "c1", "c2"]);

  await pool.removeContainer(toRef("c1"));
  await expect.poll(listAssigned).toEqual(["a1", "a2", "b1", "c2", "c3"]);
  await pool.removeContainer(toRef("a1"));
  await expect.poll(listAssigned).toEqual(["a2", "a3", "b1", "c2", "c3"]);
  await pool.removeContainer(toRef("c2"));
  await expect.poll(listAssigned).toEqual(["a2", "a3", "b1", "b2", "c3"]);
  expect((await pool.demand()).unassignedContainers).toBe(2);
});
