import { describe } from "vitest";
import { openPostgresLedger } from "../../support/postgres-ledger.ts";
import {
  createPostgresUrl,
  formatPostgresUrl,
  getSchema,
  getSharedPostgres,
  HAS_PGBOUNCER,
  HAS_POSTGRES,
  startPgBouncer,
} from "../../support/postgres-server.ts";
import { defineConformanceTests } from "./conformance.ts";
import { defineRemovalConformanceTests } from "./removal-conformance.ts";

if (!HAS_PGBOUNCER) {
  const missing = HAS_POSTGRES ? "PgBouncer" : "PostgreSQL";
  process.stderr.write(
    `SKIPPED: the tests on ${missing}. Install it; on Debian: apt-get install postgresql pgbouncer\n`,
  );
}

describe.runIf(HAS_POSTGRES)("on PostgreSQL", () => {
  describe("conformance", () => {
    async function setUp() {
      const url = await createPostgresUrl();
      return () => openPostgresLedger(url);
    }
    defineConformanceTests(setUp);
    defineRemovalConformanceTests(setUp);
  });

  describe.runIf(HAS_PGBOUNCER)(
    "conformance through a transaction pooler, with a segment for every few commits",
    () => {
      async function setUp() {
        const url = formatPostgresUrl(
          [await startPgBouncer(await getSharedPostgres())],
          getSchema(await createPostgresUrl()),
        );
        return () => openPostgresLedger(url, { segmentBytes: 1 });
      }
      defineConformanceTests(setUp);
      defineRemovalConformanceTests(setUp);
    },
  );
});
