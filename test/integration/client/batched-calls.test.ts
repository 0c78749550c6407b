import { connect } from "leasehold";
import { expect, onTestFinished, test } from "vitest";
import { startRig } from "../../support/rig.ts";

test("among calls that share a message, only the invalid ones are rejected", async () => {
  const { pool: operatorPool, connection, startMember } = await startRig();
  const foreignRef = await operatorPool.submit({ tenantId: "globex", pipeline: "p" });
  const client = await connect({ ...connection, tenantId: "acme" });
  onTestFinished(() => client.close());
  const pool = client.pool("etl");
  const getOutcomes = (calls) =>
    Promise.all(
      calls.map((call) =>
        call.then(
          (result) => result.status ?? result,
          (error) => error.code,
        ),
      ),
    );

  const submission = { tenantId: "acme", pipeline: "p" };
  const invalidSubmissions = [
    { ...submission, tenantId: "globex" },
    { ...submission, retries: -1 },
    { ...submission, input: 1n },
  ];
  const submitted = await getOutcomes(
    [...invalidSubmissions, ...Array(70).fill(submission)].map((item) => pool.submit(item)),
  );
  expect(submitted.splice(0, 3)).toEqual(["forbidden", "invalid_request", "invalid_request"]);

  const results = submitted
    .toSpliced(9, 0, foreignRef, { tenantId: "acme", executionId: "unknown" })
    .map((ref) => pool.result(ref));
  expect(await getOutcomes(results.splice(9, 2))).toEqual(["forbidden", "not_found"]);
  await startMember({ work: () => null });
  expect(await getOutcomes(results)).toEqual(Array(70).fill("completed"));
});
