import { inspect } from "node:util";
import { expect, test, vi } from "vitest";
import { KurrentDbLedger } from "../../../src/storage/ledger/kurrentdb/kurrentdb-ledger.ts";
import { parseKurrentDbLocation } from "../../../src/storage/ledger/kurrentdb/kurrentdb-location.ts";
import { EMPTY_HEAD } from "../../../src/storage/ledger/ledger.ts";
import { openLedger } from "../../../src/storage/open-ledger.ts";
import { startFakeKurrentServer } from "../../support/kurrentdb-server.ts";
import { buildCommit } from "./conformance.ts";

test.each([
  ["esdb://db", "db:2113", "leasehold"],
  [" ESDB://db:1/?tls=false\n", "db:1", "leasehold"],
  ["esdb://u:p@a:1,b:2?streamPrefix=staging&nodePreference=follower", "a:1,b:2", "staging"],
  ["kurrentdb://db:2114", "db:2114", "leasehold"],
  ["esdb+discover://db/?tls=false&streamprefix=v1.2", "db:2113", "v1.2"],
])("%j names its hosts and prefix", (url, name, prefix) => {
  expect(parseKurrentDbLocation(url)).toMatchObject({ name, prefix });
});

test("credentials are sent with or without TLS", () => {
  const getAuthorization = (url: string) => parseKurrentDbLocation(url).createHeaders().get("authorization");
  expect(getAuthorization("esdb://ops:a%40b:c@db")).toEqual([`Basic ${btoa("ops:a@b:c")}`]);
  expect(getAuthorization("esdb://ops:a%40b:c@db?tls=false")).toEqual([`Basic ${btoa("ops:a@b:c")}`]);
});

test.each([
  ["mysql://ops:hunter2@db/ledger", /cannot be a mysql:\/\/ URL/],
  ["kurentdb://ops:hunter2@db", /kurrentdb:\/\/ or kurrentdb\+discover/],
  ["esdb:/ops:hunter2@db", /not of the form/],
  ["esdb://ops:hunter2", /not of the form/],
  ["esdb://ops:a@hunter2@db", /percent-encode/],
  ["esdb://ops:hunter2/a@db", /percent-encode/],
  ["esdb://ops:hunter2%@db", /percent-encode/],
  ["esdb://ops:hunter2@db?tls=maybe", /not of the form/],
  ["esdb://db?password=hunter2", /options among/],
  ["esdb://ops:hunter2@db?streamPrefx=a", /options among streamPrefix/],
  ["esdb://ops:hunter2@db?streamPrefix=a-b", /streamPrefix .* must be/],
  ["esdb://ops:hunter2@db?tlsCAFile=no-such-ca.pem", /no-such-ca.pem/],
])("%s is rejected without its password in the error", async (url, message) => {
  const error = await openLedger(url).catch((cause) => cause);
  expect(error).toMatchObject({ code: "ledger_unsupported", message: expect.stringMatching(message) });
  expect(inspect(error, { depth: null })).not.toContain("hunter2");
});

test("the error for a server without TLS names the required option", async () => {
  const url = (await startFakeKurrentServer()).url.replace("127.0.0.1", "localhost").replace("?tls=false", "");
  const ledger = new KurrentDbLedger(url, { retryTimeoutMs: 0 });
  await expect(ledger.listPools()).rejects.toThrow(/add \?tls=false/);
  await expect(ledger.append("p", buildCommit(EMPTY_HEAD, 1))).rejects.toThrow(/add \?tls=false/);
});

test("a server that is down is named without the password", async () => {
  const server = await startFakeKurrentServer();
  server.stop();
  const warn = vi.spyOn(console, "warn").mockImplementation(() => {});
  const url = `esdb://ops:hunter2@127.0.0.1:${server.port}?tlsVerifyCert=false`;
  const error = await new KurrentDbLedger(url, { retryTimeoutMs: 50 }).listPools().catch((cause) => cause);
  expect(error).toMatchObject({ code: "ledger_unavailable", message: expect.stringContaining(`:${server.port}`) });
  expect(inspect([error, warn.mock.calls], { depth: null })).not.toMatch(/hunter2|b3BzOmh1bnRlcjI/);
  warn.mockRestore();
});
