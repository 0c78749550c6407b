import { hash as computeHash } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { DatabaseSync } from "node:sqlite";
import { describe, expect, test } from "vitest";
import { ExportFile } from "../../../src/audit/export-file.ts";
import { readLedgerHistory } from "../../../src/audit/history.ts";
import { parseNotedHead } from "../../../src/audit/noted-head.ts";
import { withLedger } from "../../../src/audit/source.ts";
import { auditHistory } from "../../../src/audit/verify.ts";
import { decodeCommit, removePayloads } from "../../../src/storage/ledger/chain.ts";
import type { Commit } from "../../../src/storage/ledger/ledger.ts";
import { SERVER_STORES } from "../../support/server-stores.ts";
import {
  writeExportFile,
  appendForgedEvents,
  createLedgerFile,
  formatExportLines,
  createSmallPool,
  encodeFacts,
  writeCommits,
  readFormat1History,
  getCommitStart,
} from "../../support/audit-fixtures.ts";
import { assembleCommits, parseRecord } from "../../support/records.ts";
import { executeSql } from "../../support/sqlite.ts";
import { createTempDir } from "../../support/temp-dir.ts";

const { history, head } = createSmallPool();
const lines = formatExportLines(history);
const format1History = await readFormat1History();
const createChainFailure = (position: number) => ({ ok: false, rule: "chain", position });

const auditLedger = (ledger: string) =>
  withLedger({ data: "", ledger }, (opened) => auditHistory(readLedgerHistory(opened, "etl")));
const auditExport = (content: string[] | string | Buffer, notedHead?: string) =>
  auditHistory(
    new ExportFile(writeExportFile(content)).readHistory(),
    notedHead === undefined ? undefined : parseNotedHead(notedHead),
  );

function swapAdjacent<Item>(items: readonly Item[], index: number) {
  return items.toSpliced(index, 2, items[index + 1]!, items[index]!);
}

describe("in a SQLite ledger of format 1", () => {
  /** Returns a function that rewrites each row from `events`, omits the `isRemoved` positions, and audits the ledger. */
  async function createRewriter() {
    const path = await createLedgerFile(format1History);
    return (events: typeof history, isRemoved = (_position: number) => false) => {
      const database = new DatabaseSync(path, { timeout: 5_000 });
      database.exec("PRAGMA synchronous = OFF");
      for (const { first, last } of database.prepare<[], any>("SELECT first, last FROM commits").all()) {
        const remaining = events.slice(first - 1, last).filter((_, index) => !isRemoved(first + index));
        const rows = remaining.map(({ hash, body, salt, payload }) => `${[hash, body, salt, payload].join("\t")}\n`);
        database.prepare("UPDATE commits SET events = ? WHERE last = ?").run(rows.join(""), last);
      }
      database.close();
      return auditLedger(path);
    };
  }

  test("a changed byte of the file is detected at its event", async () => {
    const path = await createLedgerFile(format1History);
    const bytes = readFileSync(path);
    for (const { position, hash, body, salt, payload } of format1History) {
      // After a page split, the page's free space may also contain a stale copy.
      const starts = [bytes.indexOf(`${hash}\t${body}`), bytes.lastIndexOf(`${hash}\t${body}`)];
      const length = Buffer.byteLength([hash, body, salt, payload].join("\t"));
      for (const offset of [0, 64, 80, length >> 1, length - 3, length - 1]) {
        const changed = Buffer.from(bytes);
        for (const start of new Set(starts)) changed[start + offset]! ^= 1;
        writeFileSync(path, changed);
        expect(await auditLedger(path), `byte ${offset}`).toMatchObject(createChainFailure(position));
      }
    }
  });

  test("a removed event and two swapped ones are detected at their position", async () => {
    const auditRewritten = await createRewriter();
    expect(await auditRewritten(format1History)).toMatchObject({ ok: true });
    for (const { position } of format1History) {
      const failure = createChainFailure(position);
      expect(await auditRewritten(format1History, (candidate) => candidate === position)).toMatchObject(failure);
      if (position < format1History.length)
        expect(await auditRewritten(swapAdjacent(format1History, position - 1))).toMatchObject(failure);
    }
  });

  test("a removed payload is detected, although an export may omit it", async () => {
    const withoutPayloads = format1History.map((event) => ({ ...event, salt: undefined, payload: undefined }));
    expect(await (await createRewriter())(withoutPayloads)).toMatchObject({
      ...createChainFailure(4),
      problem: "its payload is missing",
    });
  });
});

describe.each([["SQLite", async () => join(createTempDir(), "ledger.db")], ...SERVER_STORES])(
  "in %s",
  (_, createEmptyLedger) => {
    const commits = assembleCommits(history);
    // The registration of the first member, and its grant.
    const index = commits.findIndex(({ previous }) => previous.position === 4);
    const events = decodeCommit(commits[index]!);
    const auditChanged = async (changedIndex: number, change: Partial<Commit>) =>
      auditLedger(
        await writeCommits(
          await createEmptyLedger(),
          commits.with(changedIndex, { ...commits[changedIndex]!, ...change }),
        ),
      );

    test.each([
      ["a changed byte", { facts: commits[index]!.facts.replace("acme", "beta") }],
      ["an added payload", { payloads: ["", 'salt{"input":1}'] }],
      ["a replaced event", { facts: encodeFacts([events[0], events[0]]) }],
      ["a swap of two events", { facts: encodeFacts(events.toReversed()) }],
    ])("%s is detected at its commit", async (_case, change) => {
      expect(await auditChanged(index, change)).toMatchObject(createChainFailure(5));
    });

    test("a changed payload is detected at its commit", async () => {
      const payloads = [commits[3]!.payloads[0]!.replace("zeta", "beta")];
      expect(await auditChanged(3, { payloads })).toMatchObject(createChainFailure(4));
    });

    test("a removed payload is detected, although an export may omit it", async () => {
      expect(await auditChanged(3, { payloads: removePayloads(commits[3]!, () => true)! })).toMatchObject({
        ...createChainFailure(4),
        problem: "its payload is missing",
      });
    });
  },
);

test("a commit that was deleted from a SQLite ledger is detected at its first event", async () => {
  const path = await createLedgerFile(history);
  executeSql(path, "DELETE FROM commits WHERE first = 4");
  expect(await auditLedger(path)).toMatchObject(createChainFailure(4));
});

test.each(["'text'", "7"])("a SQLite row whose facts are %s instead of a blob is detected", async (value) => {
  const path = await createLedgerFile(history);
  // A flipped bit in a record's header changes a column's type, which STRICT checks only on a write.
  const database = new DatabaseSync(path, { defensive: false });
  database.exec(`
    PRAGMA writable_schema = ON;
    UPDATE sqlite_schema SET sql = replace(sql, 'STRICT', '') WHERE name = 'commits';
    PRAGMA writable_schema = RESET;
    UPDATE commits SET facts = ${value} WHERE first = 4`);
  database.close();
  expect(await auditLedger(path)).toMatchObject(createChainFailure(4));
});

test("a commit of format 1 cannot follow one of format 2", async () => {
  const body = format1History[1]!.body.replace('"position":2', `"position":${head.position + 1}`);
  const line = `${body.slice(0, -1)},"hash":"${computeHash("sha256", head.hash + body)}"}`;
  expect(await auditExport([...lines, line])).toMatchObject({
    ...createChainFailure(head.position + 1),
    problem: "it has format 1, and follows a later format",
  });
});

describe("in an export", () => {
  test.each([
    [1, 4, formatExportLines(format1History)],
    [2, 3, lines],
  ])("of format %i, every changed byte of line %i is detected at its event", async (_, position, all) => {
    const [before, line, after] = [all.slice(0, position - 1), Buffer.from(all[position - 1]!), all.slice(position)];
    for (const offset of line.keys()) {
      const changed = Buffer.from(line);
      changed[offset]! ^= 1;
      const result = await auditExport([...before, changed.toString(), ...after]).catch((error) => error.message);
      // The changed digit of a version is indistinguishable from a newer release's.
      if (typeof result === "string") expect(result).toMatch(new RegExp(`^event ${position} .* newer release`));
      else expect(result, `byte ${offset}`).toMatchObject(createChainFailure(position));
    }
  });

  test("a removed event and two swapped ones are detected at their position", async () => {
    for (const { position } of history.slice(0, -1)) {
      expect(await auditExport(lines.toSpliced(position - 1, 1))).toMatchObject(createChainFailure(position));
      expect(await auditExport(swapAdjacent(lines, position - 1))).toMatchObject(createChainFailure(position));
    }
  });

  test.each<[string, number, string | RegExp, string]>([
    ["a field at the front", 3, "{", '{"approved":true,'],
    ["a field at the end", 3, /}$/, ',"approved":true}'],
    ["a field in the data", 3, '"data":{', '"data":{"approved":true,'],
    ["a field in the payload", 3, '"payload":{', '"payload":{"approved":true,'],
    ["a field called __proto__", 3, "{", '{"__proto__":{},'],
    ["a duplicate field", 3, '"data":{', '"data":{"tenantId":"other",'],
    ["a duplicate payload", 3, '"payload":', '"payload":{"input":0},"payload":'],
    ["a payload where there was none", 2, /}$/, ',"salt":"s","payload":{"input":1}}'],
    ["a null payload where there was none", 2, /}$/, ',"payload":null}'],
    ["a salt where there was none", 2, /}$/, ',"salt":"s"}'],
    ["a null salt where there was none", 2, /}$/, ',"salt":null}'],
    ["a salt without its payload", 3, /,"payload":.*/, "}"],
    ["digits that a double drops", 6, /"token":\d+/, "$&.01"],
    ["a type in an array", 3, '"ExecutionQueued"', "[$&]"],
    ["a digest in an array", 3, /("payloadDigest":)("\w+")(.*),"salt".*/, "$1[$2]$3}"],
    ["a null digest", 2, ',"format":2', ',"payloadDigest":null$&'],
    ["a null endsCommit", 5, ',"hash"', ',"endsCommit":null$&'],
    ["a header on a later line", 2, /}$/, `,"exportHead":"${head.position}:${head.hash}"}`],
  ])("%s fails verification", async (_, position, from, to) => {
    const changed = lines[position - 1]!.replace(from, to);
    const result: any = await auditExport(lines.with(position - 1, changed));
    expect(result).toMatchObject({ ok: false, rule: "chain" });
    expect([position, getCommitStart(history, position)]).toContain(result.position);
  });

  test("truncation inside a line or a commit is detected", async () => {
    expect(await auditExport(lines.join("\n").slice(0, -9))).toMatchObject(createChainFailure(head.position));
    expect(await auditExport(lines.slice(0, -1))).toMatchObject(createChainFailure(head.position));
    expect(await auditExport("")).toMatchObject(createChainFailure(1));
    expect(await auditExport("x".repeat(8_000_000))).toMatchObject(createChainFailure(1));
  });

  test.each([
    ["a byte order mark, CRLF and blank lines", `\ufeff\r\n${lines.join("\r\n\r\n")}\r\n \r\n`],
    ["no trailing newline", lines.join("\n")],
    ["other spacing and escapes", lines.map((line) => line.replaceAll('":', '": ').replace("é", "\\u00e9"))],
  ])("%s change nothing", async (_, content) => {
    expect(await auditExport(content)).toEqual(await auditExport(lines));
    expect(await auditExport(content)).toMatchObject({ ok: true, head: { hash: head.hash } });
  });

  test("UTF-16 is named as the cause", async () => {
    await expect(auditExport(Buffer.from(`\ufeff${lines.join("\r\n")}`, "utf16le"))).rejects.toThrow(
      /UTF-16.*PowerShell/,
    );
  });

  test("an event of a newer release is not reported as corruption", async () => {
    const newer = formatExportLines(appendForgedEvents(history, { type: "PoolTeleported", data: {} }));
    await expect(auditExport(newer)).rejects.toThrow(/newer release/);
  });
});

describe("a noted head", () => {
  const earlier = history.findLast((event) => event !== head && parseRecord(event).endsCommit)!;
  const truncated = history.slice(0, earlier.position);

  test("passes as the current head or as one of its ancestors", async () => {
    for (const { position, hash } of [head, earlier]) {
      for (const notedHead of [hash, hash.toUpperCase(), `${position}:${hash}`, `driven:${position}:${hash}`]) {
        expect(await auditExport(lines, notedHead)).toMatchObject({ ok: true });
      }
    }
  });

  test("detects a truncated tail, which the chain alone does not", async () => {
    expect(await auditExport(formatExportLines(truncated))).toMatchObject({ ok: true });
    for (const notedHead of [head.hash, `${head.position}:${head.hash}`]) {
      const result = await auditExport(formatExportLines(truncated), notedHead);
      expect(result).toMatchObject({ ok: false, rule: "head", position: earlier.position + 1 });
    }
  });

  test("detects a rewritten tail", async () => {
    const election = { type: "ControllerElected", data: { controllerId: "c", epoch: "e" } };
    const rewritten = formatExportLines(appendForgedEvents(truncated, election, election, election, election));
    expect(await auditExport(rewritten)).toMatchObject({ ok: true });
    expect(await auditExport(rewritten, head.hash)).toMatchObject({ ok: false, rule: "head" });
    const result = await auditExport(rewritten, `${head.position}:${head.hash}`);
    expect(result).toMatchObject({ ok: false, rule: "head", position: head.position });
  });
});
