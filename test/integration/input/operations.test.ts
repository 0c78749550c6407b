// Every operation in the table gets valid requests, nearly valid ones, and corrupt bytes.
import * as fc from "fast-check";
import { expect, test } from "vitest";
import { operations } from "../../../src/protocol/operations.ts";
import type { OperationName } from "../../../src/protocol/operations.ts";
import { ADMIN } from "../../../src/protocol/subjects.ts";
import type { Caller } from "../../../src/protocol/subjects.ts";
import { createSeededRandom } from "../../support/seeded-random.ts";
import type { SeededRandom } from "../../support/seeded-random.ts";
import { FOREIGN_CURSOR, serializeValue, createRequestGenerator } from "./requests.ts";
import { startFuzzTarget } from "./fuzz-target.ts";
import type { FuzzTarget } from "./fuzz-target.ts";
import { FUZZ_OPTIONS } from "../../support/fuzz-options.ts";

const { seed, runs } = FUZZ_OPTIONS;
const OPERATION_NAMES = Object.keys(operations) as OperationName[];
/** After `delete`, the remaining requests would all be rejected. */
const INTERLEAVED_NAMES = OPERATION_NAMES.filter((name) => name !== "delete");
const TENANT: Caller = { kind: "tenant", id: "acme" };
const PROCESSES: Caller[] = ["member", "worker", "reclaimer"].map((id) => ({ kind: "member", id }));

/** Creates entities of every kind in `pool`. Returns their identifiers, by field name. */
async function populatePool({ send }: FuzzTarget, pool: string) {
  const sendValidRequest = async (caller: Caller, op: OperationName, fields: object) => {
    const { result, error } = await send(pool, caller, JSON.stringify({ correlationId: "setup", op, ...fields }));
    expect(error).toBeUndefined();
    return result;
  };
  await sendValidRequest(ADMIN, "configure", { memberTimeoutMs: 600_000 });
  for (const tenantId of ["acme", "zeta"]) {
    const work = { tenantId, pipeline: "p", instance: "shop" };
    for (const executionId of ["e1", "e2", "e3"]) await sendValidRequest(ADMIN, "submit", { ...work, executionId });
    await sendValidRequest(ADMIN, "cancel", { tenantId, executionId: "e3" });
    await sendValidRequest(ADMIN, "ensureContainer", { tenantId, containerId: "poller" });
    await sendValidRequest(ADMIN, "ensureSchedule", {
      tenantId,
      scheduleId: "daily",
      cron: "@daily",
      submit: { pipeline: "p" },
    });
  }
  const registrationFields = [{ slots: 2 }, { role: "worker" }, { role: "worker", cursor: FOREIGN_CURSOR }];
  const heartbeatResponses = [];
  for (const [index, caller] of PROCESSES.entries()) {
    await sendValidRequest(caller, "register", { incarnation: "i", ...registrationFields[index] });
    heartbeatResponses.push(await sendValidRequest(caller, "heartbeat", { incarnation: "i", leases: [] }));
  }
  if (pool === "erasure") await sendValidRequest(ADMIN, "eraseTenant", { tenantId: "zeta" });
  const { epoch, cursor } = heartbeatResponses[0];
  const token = heartbeatResponses.flatMap(({ grants }) => grants.map((grant: any) => grant.token));
  return {
    tenantId: ["acme", "acme", "zeta"],
    executionId: ["e1", "e2", "e3", "new", "newer"],
    pipeline: ["p"],
    instance: ["shop", "poller", "free"],
    containerId: ["poller", "other"],
    scheduleId: ["daily"],
    memberId: ["member#1", "worker"],
    incarnation: ["i"],
    timeZone: ["Europe/Berlin"],
    cron: ["*/5 * * * *"],
    epoch: [epoch],
    cursor: [cursor],
    after: [cursor, "1"],
    token,
    leases: token,
    previousToken: token,
    attempt: [1],
  };
}

function pickCaller(op: OperationName, random: SeededRandom) {
  const allCallers = [ADMIN, TENANT, ...PROCESSES];
  const allowed = allCallers.filter(({ kind }) => operations[op].callers.includes(kind));
  return random.pick(random.nextInteger(20) === 0 ? allCallers : allowed);
}

function corruptBytes(json: string, random: SeededRandom) {
  const bytes = Buffer.from(json);
  const offset = random.nextInteger(bytes.length);
  const inserted = Buffer.from(Array.from({ length: random.nextInteger(3) }, () => random.nextInteger(256)));
  return Buffer.concat([
    bytes.subarray(0, offset),
    inserted,
    bytes.subarray(offset + random.pick([0, 1, 1, 9, Infinity])),
  ]);
}

test(
  `any request gets a valid result or a rejection that writes nothing (seed ${seed})`,
  { timeout: runs * 3_000 },
  async () => {
    const target = await startFuzzTarget();
    const succeededOps = new Set<string>();
    // Each operation has its own pool, in which other operations are occasionally interleaved.
    const fuzzOperation = async (pool: OperationName) => {
      const random = createSeededRandom(`${seed} ${pool}`);
      const { generateValid, mutateField } = createRequestGenerator(random, await populatePool(target, pool));
      // Other operations can end the leases that it needs, so they wait until it has succeeded once.
      let hasSucceeded = false;
      for (let run = 0; run < (hasSucceeded ? runs : 10 * runs); run += 1) {
        const op =
          hasSucceeded && run > runs / 2 && random.nextInteger(2) === 0 ? random.pick(INTERLEAVED_NAMES) : pool;
        const caller = pickCaller(op, random);
        const request = { ...generateValid(operations[op].request), op, correlationId: `${pool}-${run}` };
        const choice = random.nextInteger(10);
        const json = serializeValue(choice < 3 ? mutateField(request) : request);
        const { ok, result } = await target.send(pool, caller, choice === 3 ? corruptBytes(json, random) : json);
        if (!ok) continue;
        succeededOps.add(op);
        hasSucceeded = true;
        const response = JSON.stringify(result);
        const context = `${json.slice(0, 1_000)} got ${response.slice(0, 1_000)}`;
        expect(operations[op].result.safeParse(result).error, context).toBeUndefined();
        if (caller === TENANT) expect(response, context).not.toMatch(/enantId":"zeta"/);
      }
    };
    await Promise.all(OPERATION_NAMES.map(fuzzOperation));
    await target.checkInvariants();
    // Each operation must succeed at least once, or only its first validation was tested.
    expect(OPERATION_NAMES.filter((op) => !succeededOps.has(op))).toEqual([]);
  },
);

test("arbitrary bytes and arbitrary JSON are rejected, and create no pool", async () => {
  const target = await startFuzzTarget();
  await populatePool(target, "etl");
  const message = fc.oneof(fc.uint8Array({ size: "medium" }), fc.json(), fc.string({ unit: "binary" }));
  const [pool, caller] = [fc.constantFrom("etl", "missing"), fc.constantFrom(ADMIN, TENANT, PROCESSES[0]!)];
  const rejectionProperty = fc.property(pool, caller, message, async (...args) => {
    for (const response of [await target.send(...args)].flat()) expect(response.error.code).toBe("invalid_request");
  });
  await fc.assert(rejectionProperty, { seed, numRuns: runs * 5 });
  const { error } = await target.send("missing", ADMIN, '{"correlationId":"c","op":"pool"}');
  expect(error.code).toBe("pool_not_found");
  await target.checkInvariants();
});
