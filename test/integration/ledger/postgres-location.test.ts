// PostgreSQL URLs, credentials and TLS.
import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { inspect } from "node:util";
import { describe, expect, test } from "vitest";
import { PostgresLedger } from "../../../src/storage/ledger/postgres/postgres-ledger.ts";
import { parsePostgresUrl } from "../../../src/storage/ledger/postgres/postgres-url.ts";
import { parseLedgerFilePath } from "../../../src/storage/open-ledger.ts";
import { getSharedPostgres, HAS_POSTGRES, PASSWORD, startPostgres } from "../../support/postgres-server.ts";
import { createTempDir } from "../../support/temp-dir.ts";

const createHost = (host: string, port = 5432) => ({ host, port });

test.for<[string, object]>([
  ["postgresql://u:p%40%2F%25:@db/my%20db", { user: "u", password: "p@/%:", dbname: "my db", schema: "leasehold" }],
  ["postgres://a:1,[::1]:2,c/d", { hosts: [createHost("a", 1), createHost("::1", 2), createHost("c")] }],
  ["postgres:///d?host=/run/postgresql&port=7", { hosts: [createHost("/run/postgresql", 7)], user: "from-env" }],
  ["postgres://%2Ftmp?ssl=true&schema=x_1", { hosts: [createHost("/tmp")], sslmode: "require", schema: "x_1" }],
  ["postgres://db?password=a+b@c", { password: "a+b@c", sslmode: "verify-full" }],
  ["postgres://u.ref:p#!$&=@db/d?supa=base-pooler.x&pgbouncer=true&keepalives_idle=30", { password: "p#!$&=" }],
])("%s is parsed as libpq does", ([url, expected]) => {
  expect(parsePostgresUrl(url, { PGUSER: "from-env", PGSSLMODE: "verify-full" })).toMatchObject(expected);
});

test.for<[string, RegExp]>([
  ["postgres://u:hunter2@@db/d", /percent-encode/],
  ["postgres://u:hunter2/x@db/d", /percent-encode/],
  ["postgres://u:hunter2%@db/d", /percent-encode/],
  ["postgres:/u:hunter2@db/d", /expected postgres:/],
  ["postgres://u:12?hunter2=x@db/d", /a parameter other than schema/],
  ["postgres://u:hunter2@db/d?sslmod=require", /a parameter other than schema/],
  ["postgres://u:hunter2@db/d?sslmode=hunter2", /sslmode: .*verify-full/],
  ['postgres://u:hunter2@db/d?schema=a";b', /schema: expected/],
  ["postgres://u:hunter2@db/d?gssencmode=require", /gssencmode: /],
  ["postgres://u:hunter2@db:70000/d", /port: expected/],
])("%s is rejected without quoting it", ([url, message]) => {
  expect(() => parsePostgresUrl(url, {})).toThrow(message);
  expect(() => parsePostgresUrl(url, {})).not.toThrow(/hunter2/);
});

test.for([
  "jdbc:postgresql://db/d?user=u&password=hunter2",
  '"postgres://u:hunter2@db/d"',
  "psql 'postgresql://u:hunter2@db/d'",
  "host=db dbname=d password=hunter2",
  "Server=db;Database=d;Password=hunter2",
])("%s is not taken for the path of a SQLite file", (location) => {
  expect(() => parseLedgerFilePath(location)).toThrow(/expected the path of a SQLite file, or only a postgres:/);
  expect(() => parseLedgerFilePath(location)).not.toThrow(/hunter2/);
});

/** Resolves with "ok", or with the whole error as a log would have it. */
async function tryOpen(url: string) {
  try {
    await (await PostgresLedger.open(url, { retryTimeoutMs: 0 })).close();
    return "ok";
  } catch (error) {
    return inspect(error, { depth: null });
  }
}

describe.runIf(HAS_POSTGRES)("on PostgreSQL", () => {
  test("a failed connection is explained without the password", async () => {
    const url = (await getSharedPostgres()).createUrl();
    for (const [changed, message] of [
      [url.replace(PASSWORD, `${PASSWORD}x`), "password authentication failed"],
      [url.replace(`:${PASSWORD}`, ""), "requires a password"],
      [url.replace("/app?", "/missing?"), 'database "missing" does not exist'],
      [`${url}&sslmode=require`, "does not support SSL"],
      [`${url}&channel_binding=require`, "does not offer the channel binding"],
      [`${url}&sslrootcert=${join(createTempDir(), "missing.crt")}`, "sslrootcert cannot be read"],
    ] as const) {
      const error = await tryOpen(changed);
      expect(error).toContain(message);
      expect(error).not.toContain(PASSWORD);
    }
  });

  test("sslmode and the certificate files have libpq's meanings", async () => {
    const [server, directory] = [await startPostgres(), createTempDir()];
    const [serverCert, clientCert] = ["localhost", "app"].map((name) => {
      const args = `req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=${name}`.split(" ");
      execFileSync("openssl", [...args, "-keyout", `${name}.key`, "-out", `${name}.crt`], {
        cwd: directory,
        stdio: "pipe",
      });
      return join(directory, name);
    });
    const copyFile = (name: string, path: string) => server.writeFile(name, readFileSync(path));
    await server.changeSetting("ssl_key_file", copyFile("server.key", `${serverCert}.key`));
    await server.changeSetting("ssl_cert_file", copyFile("server.crt", `${serverCert}.crt`));
    await server.changeSetting("ssl_ca_file", copyFile("client.crt", `${clientCert}.crt`));
    await server.query("GRANT CREATE ON DATABASE postgres TO app");
    const rules = [
      "host all admin all scram-sha-256",
      "hostssl app app all scram-sha-256",
      "hostssl postgres app all cert",
    ];
    server.writeFile("data/pg_hba.conf", rules.join("\n"));
    await server.changeSetting("ssl", "on");

    const byAddress = server.createUrl();
    const byName = byAddress.replace("127.0.0.1", "localhost");
    const byCertificate = byName.replace("/app?", "/postgres?").replace(`:${PASSWORD}`, "");
    for (const [url, expected] of [
      [byAddress, /^ok$/],
      [`${byAddress}&sslmode=allow`, /^ok$/],
      [`${byAddress}&sslmode=disable`, /no encryption/],
      [`${byAddress}&sslmode=require&channel_binding=require`, /^ok$/],
      [`${byAddress}&sslmode=require&sslrootcert=${clientCert}.crt`, /self-signed/],
      [`${byAddress}&sslmode=verify-ca`, /requires sslrootcert/],
      [`${byAddress}&sslmode=verify-ca&sslrootcert=${serverCert}.crt`, /^ok$/],
      [`${byAddress}&sslmode=verify-full&sslrootcert=${serverCert}.crt`, /does not match/],
      [`${byName}&sslmode=verify-full&sslrootcert=${serverCert}.crt`, /^ok$/],
      [`${byName}&sslrootcert=system`, /self-signed/],
      [byCertificate, /requires a valid client certificate/],
      [`${byCertificate}&sslcert=${clientCert}.crt&sslkey=${clientCert}.key`, /^ok$/],
    ] as const) {
      expect(await tryOpen(url), url).toMatch(expected);
    }
  });
});
