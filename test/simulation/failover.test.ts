// The time limits of a failover, on the simulated clock.
import { expect, test } from "vitest";
import { startScenario } from "./scenario.ts";

async function startWithStandby() {
  const scenario = await startScenario();
  const { deployment, simulator } = scenario;
  const standby = await simulator.run(deployment.startController("standby").started);
  await simulator.runFor(1_000);
  return { ...scenario, standby };
}

test.for([0, 100, 200, 300, 400])(
  "open calls end within 300 ms of a leader's exit, at offset %i ms",
  async (offsetMs) => {
    const { deployment, simulator, controller, pool } = await startWithStandby();
    const tenantPool = deployment.createClient("tenant", { tenantId: "b" }).pool;
    const ref = await simulator.run(pool.submit({ tenantId: "a", pipeline: "quick" }));
    const result = pool.result(ref);
    await simulator.runFor(10 + offsetMs);

    deployment.crash(controller);
    const crashedAt = simulator.now;
    const submits = Array.from({ length: 100 }, () => tenantPool.submit({ tenantId: "b", pipeline: "quick" }));
    await simulator.run(Promise.all([...submits, pool.cancel(ref), result]));
    expect(simulator.now - crashedAt).toBeLessThan(300);
  },
);

test("a stalled leader keeps its pool, and is replaced as quickly if it is killed during a stall", async () => {
  const { deployment, simulator, controller, standby, pool } = await startWithStandby();
  for (let stallCount = 0; stallCount < 5; stallCount += 1) {
    controller.machine.pausedUntil = simulator.now + 1_400;
    await simulator.runFor(1_530);
    expect(standby.getRoles().get("sim")).toBe("standby");
  }

  controller.machine.pausedUntil = Infinity;
  await simulator.runFor(800);
  deployment.crash(controller);
  const crashedAt = simulator.now;
  await simulator.run(pool.submit({ tenantId: "a", pipeline: "quick" }));
  expect(simulator.now - crashedAt).toBeLessThan(300);
});

test("a tenant can neither direct election notices to other subjects, nor displace those of other clients", async () => {
  const { deployment, simulator, controller, pool } = await startWithStandby();
  const { link } = deployment.createClient("hostile");
  const noticeSubjects: string[] = [];
  deployment.network.onSent.push(({ subject }) => subject.endsWith(".elected") && noticeSubjects.push(subject));
  deployment.crash(controller);
  const crashedAt = simulator.now;
  link.publish("leasehold.v1.sim.tenant.h", "{}", "leasehold.inbox.tenant.victim.x.1");
  link.publish("leasehold.v1.sim.tenant.h", "{}", "leasehold.inbox.tenant.h..victim.1");
  for (let index = 0; index < 11_000; index += 1)
    link.publish("leasehold.v1.sim.tenant.h", "{}", `leasehold.inbox.tenant.h.${index}.1`);

  await simulator.run(pool.submit({ tenantId: "a", pipeline: "quick" }));
  expect(simulator.now - crashedAt).toBeLessThan(500);
  expect(noticeSubjects.filter((subject) => subject.includes("victim"))).toEqual([]);
  expect(noticeSubjects.filter((subject) => subject.includes("tenant.h."))).toHaveLength(250);
});
