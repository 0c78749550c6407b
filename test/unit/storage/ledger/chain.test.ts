import { expect, test } from "vitest";
import { systemRandom } from "../../../../src/platform/random.ts";
import { decodeCommit } from "../../../../src/storage/ledger/chain.ts";
import { CommitBuilder } from "../../../../src/storage/ledger/commit-builder.ts";
import { BrokenChainError, EMPTY_HEAD } from "../../../../src/storage/ledger/ledger.ts";

function buildCommit(...tenantIds: string[]) {
  const builder = new CommitBuilder(EMPTY_HEAD, 0, systemRandom);
  for (const tenantId of tenantIds)
    builder.add({ type: "LeasingPaused", data: { tenantId } }, "c", { subject: "test" });
  return builder.seal();
}

test("a commit continues a head inside it only if the head is its own", () => {
  const [discarded, restored] = [buildCommit("a"), buildCommit("b", "c")];
  expect(() => decodeCommit(restored, discarded)).toThrow(BrokenChainError);
  expect(decodeCommit(restored, { position: 1, hash: restored.hash })).toMatchObject([{ data: { tenantId: "c" } }]);
});
