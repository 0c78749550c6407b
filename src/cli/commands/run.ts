import { readFileSync } from "node:fs";
import { parseEnv } from "node:util";
import type { Command } from "commander";
import { LeaseholdError } from "../../protocol/errors.ts";
import { parseExactly } from "../../protocol/json.ts";
import { detectEncoding } from "../common/line-reader.ts";
import { waitForStopSignal, UsageError } from "../common/exit.ts";
import { resolveConnection } from "../common/connection.ts";
import type { ConnectionFlags } from "../common/connection.ts";
import { createPoolOption, addExamples, addOptions } from "../common/options.ts";
import {
  parseDuration,
  parsePort,
  collectRepeated,
  createCollector,
  parseInteger,
  parseLabel,
} from "../common/values.ts";

interface RunFlags extends ConnectionFlags {
  readonly pool?: string;
  readonly exec?: string;
  readonly min?: number;
  readonly max?: number;
  readonly values?: string;
  readonly poolKey?: string;
  readonly env?: string[];
  readonly label?: [name: string, value: string][];
  readonly memberCredentials?: string;
  readonly shareCredentials?: boolean;
  readonly maxLeases?: number;
  readonly maxBatchSize?: number;
  readonly maxBatchTime?: number;
  readonly idle?: number;
  readonly maxMemoryMb?: number;
  readonly drainDeadline?: number;
  readonly shutdownDeadline?: number;
  readonly killGrace?: number;
  readonly startTimeout?: number;
  readonly healthPort?: number;
  readonly healthHost?: string;
}

const STANDARD_INPUT = 0;

/** The parser's message is discarded, because it would quote the secrets around the syntax error. */
function readSecretFile<Parsed>(file: string, flag: string, format: string, parse: (text: string) => Parsed): Parsed {
  const bytes = readFileSync(file === "-" ? STANDARD_INPUT : file);
  try {
    return parse(new TextDecoder(detectEncoding(bytes), { fatal: true }).decode(bytes));
  } catch {
    throw new LeaseholdError("invalid_request", `${flag}: ${file} is not ${format} in UTF-8`);
  }
}

async function runSupervisor(module: string | undefined, flags: RunFlags): Promise<void> {
  const { pool, exec, values, poolKey, min = 1, max = Math.max(min, 1), memberCredentials } = flags;
  if ((module === undefined) === (exec === undefined))
    throw new UsageError('specify either a module or --exec with its command in quotes: --exec "python3 worker.py"');
  if (pool === undefined)
    throw new UsageError("--pool: specify the pool to run in; it is created if it does not exist");
  if (max < Math.max(min, 1)) throw new UsageError("--max: must be at least 1, and no less than --min");
  if (flags.maxLeases === 0) throw new UsageError("--max-leases: must be at least 1");
  if (flags.maxBatchSize === 0) throw new UsageError("--max-batch-size: must be at least 1");
  const { healthPort: port, healthHost: host } = flags;
  if (host !== undefined && port === undefined) throw new UsageError("--health-host: needs --health-port");
  const startupValues =
    values === undefined ? undefined : readSecretFile(values, "--values", "valid JSON", parseExactly);
  const [{ startSupervisor }, { readEnvCredentials }, { createLog }, { serveProbes }] = await Promise.all([
    import("../../sdk/supervisor/index.ts"),
    import("../../platform/nats/connection-options.ts"),
    import("../common/log.ts"),
    import("../../sdk/member/health.ts"),
  ]);
  const log = createLog();
  let getReadinessProblem = (): string | undefined => "starting";
  let getMetrics = async (): Promise<string> => "";
  if (port !== undefined) {
    const { url } = await serveProbes(
      { port, host },
      {
        getLivenessProblem: () => undefined,
        getReadinessProblem: () => getReadinessProblem(),
        getMetrics: () => getMetrics(),
      },
    );
    log.info({ url }, "serving health checks");
  }
  const deleted = Promise.withResolvers<true>();
  const supervisor = await startSupervisor({
    ...resolveConnection(flags),
    memberConnection:
      memberCredentials === undefined
        ? undefined
        : readEnvCredentials(
            readSecretFile(memberCredentials, "--member-credentials", "text", (text) => parseEnv(`${text}\n`)),
          ),
    shareCredentials: flags.shareCredentials,
    min,
    max,
    maxLeases: flags.maxLeases,
    maxBatchSize: flags.maxBatchSize,
    maxBatchMs: flags.maxBatchTime,
    idleMs: flags.idle,
    maxMemoryMb: flags.maxMemoryMb,
    drainDeadlineMs: flags.drainDeadline,
    shutdownDeadlineMs: flags.shutdownDeadline,
    killGraceMs: flags.killGrace,
    startTimeoutMs: flags.startTimeout,
    env: Object.fromEntries((flags.env ?? []).map((name) => [name, process.env[name]])),
    labels: Object.fromEntries(flags.label ?? []),
    log,
    onPoolDeleted: () => deleted.resolve(true),
  });
  getMetrics = () => supervisor.metrics();
  const stopped = waitForStopSignal();
  try {
    const isKeyed = values !== undefined || poolKey !== undefined;
    const started = isKeyed
      ? supervisor.rent({ adapterId: pool, module, exec, startupValues, poolKey })
      : supervisor.run({ pool, module, exec });
    if (await Promise.race([started, stopped])) {
      // With `--min 0` it may have no process and still be ready, since it starts one when there is work.
      getReadinessProblem = () =>
        supervisor
          .status()
          .find(({ state, processes }) => state !== "running" && processes.every((each) => each.state !== "ready"))
          ?.state;
      log.info({ pool, poolKey: supervisor.status()[0]?.poolKey }, "ready");
    }
    if (await Promise.race([stopped, deleted.promise]))
      throw new LeaseholdError("pool_deleted", `pool "${pool}" was deleted`);
    getReadinessProblem = () => "draining";
    log.info("draining; a second signal requeues running work immediately");
  } finally {
    await supervisor.close();
  }
}

export function addRun(program: Command): void {
  const command = program
    .command("run")
    .description("keep processes running for a module or a program: replace, restart and scale them")
    .argument("[module]", "a file whose default export is { participants?, work?, run? }, or a function returning it")
    .addOption(createPoolOption("the pool; it is created if it does not exist"))
    .option("--exec <command>", "in place of a module: a shell command that starts a program in any language")
    .option("--min <n>", "processes to keep when idle; 0 is allowed (default: 1)", parseInteger)
    .option("--max <n>", "the maximum number of processes (default: --min, and at least 1)", parseInteger)
    .option(
      "--idle <duration>",
      "drain a process above --min after this long without work (default: 60s)",
      parseDuration,
    )
    .option("--max-leases <n>", "replace a process after this many leases; with 1, no two share one", parseInteger)
    .option("--max-batch-size <n>", "executions of one tenant in one lease (default: the module's, or 1)", parseInteger)
    .option("--max-batch-time <duration>", "requeue what a batch has not started by then (default: 1s)", parseDuration)
    .option("--max-memory-mb <n>", "drain a process whose resident memory exceeds this", parseInteger)
    .option(
      "--drain-deadline <duration>",
      "requeue running work this long after a drain (default: let it finish)",
      parseDuration,
    )
    .option("--shutdown-deadline <duration>", "the same after SIGTERM or Ctrl-C (default: 20s)", parseDuration)
    .option("--kill-grace <duration>", "from a deadline or a lease's expiry to SIGKILL (default: 5s)", parseDuration)
    .option("--start-timeout <duration>", "the time for a process to start and register (default: 60s)", parseDuration)
    .option("--values <file>", "startup values as JSON, or - for standard input; work then needs their pool key")
    .option("--pool-key <key>", "take only work that has this key (default: derived from --values, or none)")
    .option("--env <name>", "with --values, pass this variable on too; repeatable", collectRepeated)
    .option(
      "--label <name=value>",
      "a label for each process, which `members` shows; repeatable",
      createCollector(parseLabel),
    )
    .option("--member-credentials <file>", "an env file with the processes' broker credentials")
    .option("--share-credentials", "without that file, give the processes our nkey, user or credentials file")
    .option("--health-port <n>", "serve /healthz, /readyz and /metrics on this port (default: not served)", parsePort)
    .option("--health-host <host>", "their address; a kubelet needs 0.0.0.0 (default: 127.0.0.1)")
    .action(runSupervisor);
  addExamples(
    addOptions(command, "nats", "data"),
    "run ./sync.js --pool etl --min 1 --max 8",
    "run ./sync.js --pool etl --values shop.json --pool-key shop",
    'run --exec "python3 worker.py" --pool etl',
  );
}
