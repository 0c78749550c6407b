// npm run bench -- [--json] [--rounds N] [case ...]. Results go to standard output, and each round to standard error.
import { existsSync, readFileSync } from "node:fs";
import { cpus, totalmem } from "node:os";
import { parseArgs } from "node:util";
import { runCommand } from "../scripts/shell.js";
import { children } from "./cases/children.js";
import * as controls from "./cases/controls.js";
import { dashboard } from "./cases/dashboard.js";
import { disk, postgresRemovals, removals, retention } from "./cases/disk.js";
import * as estimates from "./cases/estimates.js";
import { failover } from "./cases/failover.js";
import { exec } from "./cases/exec.js";
import * as features from "./cases/features.js";
import { history } from "./cases/history.js";
import * as largeContent from "./cases/large-content.js";
import * as loads from "./cases/loads.js";
import { filters, logs } from "./cases/logs.js";
import { neighbours } from "./cases/neighbours.js";
import * as peers from "./cases/peers.js";
import { postgres } from "./cases/postgres.js";
import * as scale from "./cases/scale.js";
import * as scheduling from "./cases/scheduling.js";
import { verify } from "./cases/verify.js";
import { resolveBenchPath } from "./harness/processes.js";
import { evaluateRow, formatTable } from "./harness/report.js";
import { getServerVersion } from "./harness/servers.js";

const { largeInputs, ...otherLargeContent } = largeContent;
const GROUPS = {
  targets: { ...peers, largeInputs, ...scale, history, verify, disk, postgres },
  wide: {
    ...loads,
    ...otherLargeContent,
    ...features,
    ...controls,
    ...scheduling,
    ...estimates,
    logs,
    filters,
    children,
    exec,
    neighbours,
    dashboard,
    failover,
    retention,
    removals,
    postgresRemovals,
  },
};
const CASES = { ...GROUPS.targets, ...GROUPS.wide };

function getPeerVersions() {
  if (!existsSync(resolveBenchPath("node_modules")))
    runCommand("npm", ["ci", "--ignore-scripts", "--no-audit", "--no-fund"], { cwd: resolveBenchPath(".") });
  const readVersion = (name) =>
    JSON.parse(readFileSync(resolveBenchPath(`node_modules/${name}/package.json`), "utf8")).version;
  return Object.fromEntries([
    ...["bullmq", "graphile-worker"].map((name) => [name, readVersion(name)]),
    ...["redis-server", "postgres"].map((name) => [name, getServerVersion(name)]),
  ]);
}

async function main() {
  const { values, positionals } = parseArgs({
    options: { json: { type: "boolean" }, rounds: { type: "string", default: "3" } },
    allowPositionals: true,
  });
  const rounds = Number(values.rounds);
  if (!Number.isInteger(rounds) || rounds < 1) throw new Error("--rounds takes a positive integer");
  const names = (positionals.length > 0 ? positionals : ["targets"]).flatMap((name) => {
    if (Object.hasOwn(GROUPS, name)) return Object.keys(GROUPS[name]);
    if (Object.hasOwn(CASES, name)) return [name];
    throw new Error(`there is no case ${name}; there are ${Object.keys({ ...GROUPS, ...CASES }).join(", ")}`);
  });
  const setting = {
    machine: `${cpus().length} × ${cpus()[0].model}, ${Math.round(totalmem() / 2 ** 30)} GiB`,
    node: process.versions.node,
    "nats-server": getServerVersion("nats-server"),
    ...(names.some((name) => name in peers || name in largeContent || name === "postgres") ? getPeerVersions() : {}),
    rounds,
  };
  const rows = [];
  for (const name of names) {
    console.error(name);
    rows.push(...(await CASES[name](rounds)).map(evaluateRow));
  }
  const heading = Object.entries(setting).map(([name, value]) => `${name}: ${value}`);
  console.log(
    values.json ? JSON.stringify({ ...setting, rows }, null, 2) : `${heading.join("; ")}\n\n${formatTable(rows)}`,
  );
}

try {
  await main();
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
