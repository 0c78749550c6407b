import { readdirSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, onTestFinished, test } from "vitest";
import { listElectedControllers, listLossEvents, startCluster, STORES } from "../../support/cluster.ts";
import { readAllEvents } from "../../support/rig.ts";
import { connectNats } from "../../../src/platform/nats/nats.ts";

describe.each(STORES)("on %s", (store) => {
  test.each(["SIGKILL", "SIGTERM"] as const)("a running lease survives its leader's %s", async (signal) => {
    const { addLeader, addController, pool, startMember, dataDir } = await startCluster(store);
    const first = await addLeader();
    const second = await addController();
    const [started, finishGate] = [Promise.withResolvers<void>(), Promise.withResolvers<void>()];
    let runCount = 0;
    await startMember({
      async work({ state }) {
        runCount += 1;
        await state.set("before", "1");
        started.resolve();
        await finishGate.promise;
        await state.set("after", "2");
        return state.get("before");
      },
    });
    const ref = await pool.submit({ tenantId: "acme", pipeline: "sync", instance: "shop" });
    await started.promise;

    expect(await first.kill(signal)).toBe(signal === "SIGTERM" ? 0 : null);
    finishGate.resolve();

    expect(await pool.result(ref)).toMatchObject({ status: "completed", output: "1", attempts: 1 });
    expect(runCount).toBe(1);
    expect(await listElectedControllers(pool)).toEqual([first.controllerId, second.controllerId]);
    expect(await listLossEvents(pool)).toEqual([]);
    expect(readdirSync(join(dataDir, "projections")).sort()).toEqual(["1", "2"]);
  });

  test("a leader that was stopped and replaced commits nothing and renews no lease", async () => {
    const { addLeader, addController, pool, connection } = await startCluster(store, { memberTimeoutMs: 600_000 });
    const first = await addLeader();
    const second = await addController();
    const nats = await connectNats(connection);
    onTestFinished(() => nats.close());
    const [subject, inbox] = ["leasehold.v1.etl.member.m1", "leasehold.inbox.member.etl.m1"];
    const replies: any[] = [];
    nats.subscribe(`${inbox}.*`, { callback: (_, message) => void replies.push(message.json()) });
    const publishRequest = (correlationId: string, fields: object) =>
      nats.publish(subject, JSON.stringify({ correlationId, incarnation: "i1", ...fields }), { reply: `${inbox}.r` });
    const findReplies = (id: string) => replies.filter(({ correlationId }) => correlationId === id);

    const ref = await pool.submit({ tenantId: "acme", pipeline: "sync", instance: "shop" });
    publishRequest("register", { op: "register" });
    await expect.poll(() => findReplies("register")).toHaveLength(1);
    const { token } = findReplies("register")[0].result.grants[0];

    first.sendSignal("SIGSTOP");
    // These are buffered in the stopped leader's socket, ahead of any message from its successor.
    publishRequest("stale", { op: "heartbeat", leases: [token] });
    publishRequest("stale", { op: "commit", token, sequence: 1, state: { cursor: "stale" } });
    await second.waitForLine(/leading the pool/);
    publishRequest("release", { op: "release", token, outcome: "completed" });
    await pool.result(ref);
    const eventsBefore = await readAllEvents(pool);

    first.sendSignal("SIGCONT");
    await first.waitForLine(/taken the pool over/);
    expect(await readAllEvents(pool)).toEqual(eventsBefore);

    // It is a standby now, and its next write is its own election.
    await second.kill();
    expect(await pool.state({ tenantId: "acme", instance: "shop" })).toEqual([]);
    expect(await listElectedControllers(pool)).toEqual([first.controllerId, second.controllerId, first.controllerId]);
    await nats.flush();
    expect(findReplies("stale")).toEqual([]);
  });
});
