// Controller processes and commands on PostgreSQL.
import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { jetstreamManager } from "@nats-io/jetstream";
import { connect as connectNats } from "@nats-io/transport-node";
import { connect } from "leasehold";
import { expect, onTestFinished, test } from "vitest";
import { startTestBroker } from "../../support/broker.ts";
import { findFilesContaining } from "../../support/markers.ts";
import {
  formatPostgresUrl,
  HAS_PGBOUNCER,
  PASSWORD,
  startPgBouncer,
  startPostgres,
} from "../../support/postgres-server.ts";
import { runCli, startNode, startServe } from "../../support/processes.ts";
import { createTempDir } from "../../support/temp-dir.ts";

test("the driver is not loaded for a SQLite ledger", async () => {
  const script = `
    const { openLedger } = await import("${new URL("../../../dist/src/storage/open-ledger.js", import.meta.url).href}");
    await (await openLedger(process.argv[1])).close();
    const { cache } = (await import("node:module")).createRequire(process.argv[1]);
    console.log(Object.keys(cache).filter((path) => path.includes("/pg")).length);`;
  const { exited, stdout } = startNode(["--input-type=module", "-e", script, join(createTempDir(), "ledger.db")]);
  expect([await exited, stdout]).toEqual([0, ["0"]]);
});

test.runIf(HAS_PGBOUNCER)("through a pooler, a controller relays, erases, and never shows its password", async () => {
  const [server, broker, dataDir] = [await startPostgres(), await startTestBroker(), createTempDir()];
  const url = formatPostgresUrl([await startPgBouncer(server)], "leasehold").replace("postgres:", "postgresql:");
  const controller = await startServe(broker.env, dataDir, "--ledger", url, "--relay");
  const [client, nats] = [await connect(broker.connection), await connectNats(broker.connection)];
  onTestFinished(() => Promise.all([client.close(), nats.close()]).then(() => {}));
  const pool = client.pool("etl");
  await pool.configure();
  for (const tenantId of ["acme", "bolt"]) await pool.submit({ tenantId, pipeline: "p", input: `${tenantId}-marker` });
  const [{ position }, { streams }] = [await pool.info(), await jetstreamManager(nats)];
  await expect.poll(async () => (await streams.info("LEASEHOLD_EVENTS_etl")).state.last_seq).toBe(position);

  const erasure = await pool.eraseTenant({ tenantId: "acme" });
  expect(erasure).toMatchObject({ status: "manual_step_due", manualStep: expect.stringMatching(/write-ahead log/) });
  const findDirectories = () =>
    findFilesContaining(server.dataDirectory, "acme-marker").map((path) => path.split("/")[0]);
  expect(new Set(findDirectories())).toEqual(new Set(["pg_wal"]));
  await server.query("GRANT pg_checkpoint, pg_monitor TO app");
  expect((await pool.compact()).manualStep).toBeFalsy();
  expect(findDirectories()).toEqual([]);
  expect(findFilesContaining(join(server.dataDirectory, "base"), "bolt-marker")).toHaveLength(1);
  expect(await runCli(["audit", "verify", "--ledger", url])).toMatchObject({ code: 0 });

  const title =
    process.platform === "linux"
      ? readFileSync(`/proc/${controller.pid}/cmdline`, "utf8")
      : execFileSync("ps", ["-ww", "-o", "args=", "-p", String(controller.pid)], { encoding: "utf8" });
  expect(title).toContain("--ledger postgresql://app:***@127.0.0.1");
  expect([title, ...controller.stdout, ...controller.stderr].join()).not.toContain(PASSWORD);
});
