// Invalid messages on a process's push subject, and invalid replies from a client that poses as the controller.
import * as fc from "fast-check";
import { expect, test } from "vitest";
import { getPushSubject } from "../../../src/protocol/subjects.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";

const SAMPLES = { seed: 1, numRuns: 300 };
const arbitraryMessage = fc.oneof(fc.uint8Array(), fc.json());
const nonString = fc.jsonValue().filter((value) => typeof value !== "string");
const nonInteger = fc.jsonValue().filter((value) => !Number.isSafeInteger(value) && value !== null);

test("a member and a worker ignore pushes that are random or malformed", async () => {
  const { connection, pool, startMember, startWorker } = await startRig();
  const startedIds: unknown[] = [];
  const handles = [
    await startMember({ memberId: "m", work: ({ executionId }) => startedIds.push(executionId) }),
    await startWorker({ workerId: "w", run: ({ containerId }) => startedIds.push(containerId) }),
  ];
  const { epoch } = (await readAllEvents(pool, { types: ["ControllerElected"] }))[0]!.data;
  const { publish, nats } = await connectPlainClient(connection);
  const cursor = `ledger:999:${"0".repeat(64)}`;

  for (const { memberId, incarnation } of await pool.members()) {
    const grant = { memberId, tenantId: "acme", executionId: "forged", pipeline: "p", attempt: 1, ttlMs: 1_000 };
    const lease = fc.oneof(
      fc.jsonValue(),
      nonInteger.map((token) => ({ ...grant, token })),
    );
    const malformed = fc.oneof(
      fc.record({ op: fc.constant("lease"), cursor: fc.constant(cursor), lease }),
      fc.record({ op: fc.constant("lease"), cursor: nonString, lease: fc.constant({ ...grant, token: 1 }) }),
      fc.record({ op: fc.constant("drain"), reason: fc.oneof(nonString, fc.constant("")) }),
      fc.record({ op: fc.constant("drain"), reason: fc.constant("why"), deadlineMs: nonInteger }),
      fc.record({ op: fc.oneof(fc.constant("interrupt"), fc.jsonValue()), token: fc.jsonValue() }),
    );
    const pushes = malformed.map((push) => [{ incarnation, epoch, ...push }]);
    for (const message of await fc.sample(fc.oneof(arbitraryMessage, pushes), SAMPLES))
      publish(getPushSubject("etl", memberId), message);
  }
  await nats.flush();

  await pool.result(await pool.submit({ tenantId: "acme", executionId: "real", pipeline: "p" }));
  await pool.ensureContainer({ tenantId: "acme", containerId: "poller" });
  await expect.poll(() => startedIds.slice(0, 2)).toEqual(["real", "poller"]);
  for (const handle of handles) expect(handle).toMatchObject({ isDraining: false, registrationCount: 1 });
});

test("the SDK accepts only a well-formed reply, and not the echo of its request", async () => {
  const { connection, pool, stopController, startController } = await startRig();
  await stopController();
  const { publish, nats } = await connectPlainClient(connection);
  const field = fc.oneof(fc.constantFrom(undefined, null, {}, "", 0), fc.jsonValue());
  const partialReplies = fc.oneof(
    fc.record({ ok: field.filter((ok) => typeof ok !== "boolean"), result: field, error: field }),
    fc.record({ ok: fc.constant(false), error: field }),
    fc.constant({ ok: true }),
  );
  const [randomMessages, malformed] = [
    await fc.sample(arbitraryMessage, SAMPLES),
    await fc.sample(partialReplies, SAMPLES),
  ];
  let requestCount = 0;
  const fakeController = nats.subscribe("leasehold.v1.etl.admin", {
    callback(_, message) {
      const { correlationId } = message.json<any>();
      for (const body of [
        message.data,
        ...randomMessages,
        ...malformed.map((partialReply) => ({ ...partialReply, correlationId })),
      ]) {
        publish(message.reply!, body);
      }
      requestCount += 1;
    },
  });
  await nats.flush();

  const ref = { tenantId: "acme", executionId: "e1" };
  const submitted = pool.submit({ ...ref, pipeline: "p" });
  // The SDK retries only if it accepted none of the replies.
  await Promise.race([submitted, expect.poll(() => requestCount).toBeGreaterThan(1)]);
  fakeController.unsubscribe();
  await startController();
  expect(await submitted).toMatchObject(ref);
  expect((await pool.execution(ref)).status).toBe("queued");
});
